"""Round trips from the GPU through the host's memory and back, written and checked on the GPU."""

from __future__ import annotations

from typing import Any

from .card import Card
from .checker import Checker, flip, is_out_of_memory
from .patterns import BLANK, ONES, Sweep, random_pattern
from .task import MIB, WORD, Task, Unable

LARGEST_SLOT = 64 * MIB
SLOTS = {"pinned": 16, "pageable": 4}
PINNED_SHARE = 0.7
WORDS_READ_BY_CPU = 16


class _Half:
    """Half of the host's buffer, and the pattern that was last sent to it."""

    def __init__(self, slots: list[Any], start: int) -> None:
        self.slots, self.start = slots, start
        self.slot_bytes = len(slots[0]) * WORD
        self.offsets = range(start, start + len(slots) * self.slot_bytes, self.slot_bytes)
        self.size = len(slots) * self.slot_bytes
        self.pattern = BLANK

    def word_at(self, offset: int) -> Any:
        number, within = divmod(offset - self.start, self.slot_bytes)
        return self.slots[number][within // WORD :][:1]

    def read(self, offset: int) -> int:
        return int(self.word_at(offset)) & ONES

    def locate(self, offset: int) -> dict[str, Any]:
        if not 0 <= offset - self.start < self.size:  # the log is in the memory of a GPU that may be failing
            return {}
        arrived = self.read(offset) == self.pattern.word(offset // WORD)
        place = "on the way back to the GPU" if arrived else "on the way to the host or in its memory"
        return {"address": self.word_at(offset).data_ptr(), "place": place}


class Transfer:
    """The `transfer` test on one GPU. While one half of the buffer is filled, the other is fetched back.

    That loads the link both ways, and leaves the data on the host long enough to pass from the CPU's cache into RAM.
    """

    def __init__(self, task: Task, card: Card) -> None:
        self.task, self.card = task, card
        room = min(LARGEST_SLOT, task.orders["host_bytes"] // sum(SLOTS.values()), card.free_bytes() // 16)
        if room < 4096:
            raise Unable("too little memory is free on the host or the GPU")
        self.slot_bytes = 1 << (room.bit_length() - 1)  # PyTorch rounds pinned memory up to a power of two
        self.sender, self.receiver = Checker(card, task), Checker(card, task)
        self.sent, self.returned = card.allocate(self.slot_bytes), card.allocate(self.slot_bytes)
        self.halves = {kind: self._allocate(kind) for kind in SLOTS}
        task.tally["buffer_bytes"] = sum(half.size for halves in self.halves.values() for half in halves)

    def _allocate(self, kind: str) -> list[_Half]:
        slots: list[Any] = []
        try:
            while len(slots) < SLOTS[kind]:
                slots.append(self.card.allocate_on_host(self.slot_bytes, pinned=kind == "pinned"))
        except RuntimeError as error:  # WSL, for one, limits pinned memory
            if not is_out_of_memory(error):
                raise
            self.task.tally["notes"].append(f"Only {len(slots) * self.slot_bytes // MIB} MiB could be {kind}.")
        each = len(slots) // 2
        return [_Half(slots[first : first + each], first * self.slot_bytes) for first in (0, each) if each]

    def run(self) -> None:
        task = self.task
        for kind, until in (("pinned", PINNED_SHARE * task.seconds), ("pageable", task.seconds)):
            if self.halves[kind] and not task.stop.is_set():
                task.begin(kind)
                task.report()
                full, empty = self.halves[kind]
                self.lap(full, None, kind)
                if task.must_plant:
                    index, bit = task.choose_bit(full.size)
                    flip(full.word_at(index * WORD), 0, bit)
                while task.elapsed < until and not task.is_over:
                    self.lap(empty, full, kind)
                    full, empty = empty, full
                self.lap(None, full, kind)

    def lap(self, to_fill: _Half | None, to_fetch: _Half | None, kind: str) -> None:
        overlap = kind == "pinned"
        if to_fill:
            to_fill.pattern = random_pattern(self.task)  # data left over from an earlier lap must never pass
        for number in range(len(self.halves[kind][0].slots)):
            if to_fill:
                with self.card.using(self.sender.stream):
                    self.sender.sweeper(self.sent, Sweep(BLANK, to_fill.pattern), to_fill.offsets[number])()
                    to_fill.slots[number].copy_(self.sent, non_blocking=overlap)
            if to_fetch:
                with self.card.using(self.receiver.stream):
                    self.returned.copy_(to_fetch.slots[number], non_blocking=overlap)
                    self.receiver.sweeper(self.returned, Sweep(to_fetch.pattern, BLANK), to_fetch.offsets[number])()
        if to_fetch and not self.receiver.collect(to_fetch.locate):
            self._check_on_cpu(to_fetch)
        self.sender.stream.synchronize()
        verified, sent = (half.size if half else 0 for half in (to_fetch, to_fill))
        self.task.credit(bytes_verified=verified, bytes_moved=verified + sent)

    def _check_on_cpu(self, half: _Half) -> None:
        """A mapping that is wrong in both directions returns the data intact, though the CPU never sees it."""
        for _ in range(WORDS_READ_BY_CPU):
            offset = half.start + self.task.random.randrange(0, half.size, WORD)
            expected, actual = half.pattern.word(offset // WORD), half.read(offset)
            if actual != expected:
                place = "seen by the CPU, though it returned to the GPU intact"
                self.task.found(1, [{"offset": offset, "expected": expected, "actual": actual, "place": place}])
