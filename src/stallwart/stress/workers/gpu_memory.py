"""Patterns over nearly all of a GPU's free memory."""

from __future__ import annotations

from typing import Any

from .card import Card
from .checker import Checker, flip, is_out_of_memory
from .patterns import BLANK, FIRST, Sweep, march
from .task import MIB, WORD, Task, Unable

LARGEST_PIECE = 1024 * MIB
"""One launch: short enough for a display's watchdog."""
SMALLEST_PIECE = 2 * MIB


class GpuMemory:
    """The `gpu-memory` test on one GPU."""

    def __init__(self, task: Task, card: Card) -> None:
        self.task = task
        self.checker = Checker(card, task)
        self.pieces: list[tuple[int, Any]] = []
        free = task.tally["free_bytes"] = card.free_bytes()
        # A desktop on the same card, and the other tests of a combined run, need some room to grow.
        spare = free // 5 if task.orders["together"] else min(max(free // 25, 192 * MIB), free // 14)
        wanted = min(free - spare, task.orders["shared_bytes"]) if card.shares_host_memory else free - spare
        self.size = task.tally["buffer_bytes"] = self._allocate(card, wanted)
        if not self.pieces:
            raise Unable(f"the GPU has only {free // MIB} MiB free")

    def _allocate(self, card: Card, wanted: int) -> int:
        taken, size = 0, LARGEST_PIECE
        while size >= SMALLEST_PIECE:
            try:
                while taken + size <= wanted:
                    self.pieces.append((taken, card.allocate(size)))
                    taken += size
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            size //= 2
        return taken

    def run(self) -> None:
        task = self.task
        with self.checker.card.using(self.checker.stream):
            task.begin(BLANK.step)
            self.sweep(Sweep(BLANK, FIRST))
            task.credit(bytes_moved=self.size)
            if task.must_plant:
                index, bit = task.choose_bit(self.size)
                start, words = self._piece_at(index * WORD)
                flip(words, index - start // WORD, bit)
            for sweep in march(task):
                self.sweep(sweep)
                task.credit(bytes_verified=self.size, bytes_moved=2 * self.size)

    def sweep(self, sweep: Sweep) -> None:
        for offset, words in reversed(self.pieces) if sweep.descending else self.pieces:
            self.checker.sweeper(words, sweep, offset)()
        self.checker.collect(self._locate)

    def _piece_at(self, offset: int) -> tuple[int, Any]:
        return next((start, words) for start, words in reversed(self.pieces) if start <= offset)

    def _locate(self, offset: int) -> dict[str, Any]:
        start, words = self._piece_at(offset)
        return {"address": words.data_ptr() + offset - start}
