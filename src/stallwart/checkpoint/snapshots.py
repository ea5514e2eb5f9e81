"""Takes one rank's snapshots into two buffers in turn, and has its keeper write them."""

import contextlib
import gc
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from stallwart.checkpoint import capture
from stallwart.checkpoint.capture import Piece, StateCapture, is_ordinary
from stallwart.checkpoint.connections import WriterConnection
from stallwart.checkpoint.errors import Warnings, size
from stallwart.checkpoint.holders import Holder
from stallwart.checkpoint.memory import Buffer, has_room_for
from stallwart.checkpoint.ranks import RankGroup
from stallwart.checkpoint.store.snapshot import Mark, set_mark

_SPARE_SHARE = 1 / 64
_SPARE_BYTES = 64 << 10
_GROWTH_SHARE = 1 / 4


class Snapshots:
    """A snapshot ends with a collective, so no rank overwrites one that another rank still depends on."""

    def __init__(
        self,
        holders: Mapping[str, Holder],
        team: RankGroup,
        keeper: WriterConnection,
        folder: Path,
        *,
        check_finite: bool,
    ) -> None:
        self.newest_step: int | None = None
        self.seconds = 0.0
        """What the last one cost, without the making of buffers, which does not recur."""
        self._holders, self._team, self._keeper, self._folder = holders, team, keeper, folder
        self._buffers: dict[int, Buffer] = {}
        self._newest = 1
        self._ordered = True
        self._warnings = Warnings()
        self._divergence = Divergence(holders) if check_finite else None

    def take(self, step: int, *, confer: bool = True) -> bool:
        """Say whether it was taken. Without `confer` there is no collective, and there must be no later snapshot."""
        self.seconds = -time.monotonic()
        with torch.inference_mode(False), torch.no_grad(), _without_collecting():
            taken = self._take(step, confer)
        self.seconds += time.monotonic()
        return taken

    def _take(self, step: int, confer: bool) -> bool:
        capture = StateCapture(self._holders, self._team)
        with self._not_counted():  # the job's own kernels
            capture.synchronize()
        finite = self._divergence is None or self._divergence.allows(capture.pieces, step)
        if confer and self._team.size > 1:
            capture.share_copies()
        capture.lay_out()
        slot = self._free_slot(capture.length)
        with self._not_counted():
            larger = self._larger_buffers(slot, capture) if finite else None
            fit = self._all(larger is not None) if confer else larger is not None
            self._adopt(larger or {}, keep=fit)
        if fit:
            capture.copy_to(self._buffers[slot], step)
            if confer and self._all(True):
                set_mark(self._buffers[slot].descriptor, Mark.AGREED)
            self._newest, self.newest_step, self._ordered = slot, step, False
        return fit

    @contextlib.contextmanager
    def _not_counted(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds -= time.monotonic() - began

    def _free_slot(self, length: int) -> int:
        """While the disk is still at an older snapshot, only a third buffer spares the newest without a wait."""
        self._keeper.catch_up()
        slot = min({0, 1, 2} - {self._newest, self._keeper.writing})
        if slot == 2 and slot not in self._buffers and not has_room_for(2 * length):
            return self._newest
        return slot

    def _all(self, true: bool) -> bool:
        return not self._team.most([int(not true)])[0]

    def _larger_buffers(self, slot: int, capture: StateCapture) -> dict[int, Buffer] | None:
        """Make the buffers that are missing or too small. The first snapshot makes both, so that only it is slow."""
        made: dict[int, Buffer] = {}
        old = self._buffers.get(slot)
        if old and old.length >= capture.length:
            return made
        length = int(capture.length * (1 + (_GROWTH_SHARE if old else _SPARE_SHARE))) + _SPARE_BYTES
        try:
            for each in [slot] if self._buffers else [0, 1]:
                made[each] = Buffer(length, self._folder, next(iter(capture.gpus), None), self._warnings)
        except OSError as error:
            self._adopt(made, keep=False)
            self._warnings.give("room", f"no room for a snapshot of {size(length)} ({error.strerror}); none is taken")
            return None
        self._warnings.withdraw("room", "there is room for snapshots again")
        return made

    def _adopt(self, buffers: dict[int, Buffer], *, keep: bool) -> None:
        for slot, buffer in buffers.items():
            unwanted: Buffer | None = buffer
            if keep:
                unwanted, self._buffers[slot] = self._buffers.get(slot), buffer
                self._keeper.hold(slot, buffer.descriptor)
            if unwanted:
                unwanted.close()

    @property
    def unwritten(self) -> bool:
        return self.newest_step is not None and (not self._ordered or self._keeper.failed)

    def write(self) -> None:
        """The keeper must be idle."""
        set_mark(self._buffers[self._newest].descriptor, Mark.ORDERED)
        self._ordered = True
        self._keeper.write(self._newest)

    def close(self, *, forked: bool = False) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close(forked=forked)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A snapshot's many short-lived objects would set off a full collection, which takes longer than the copy."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Divergence:
    """What is not finite before any training, such as an attention mask, is excused for good."""

    def __init__(self, holders: Mapping[str, Holder]) -> None:
        live = {(name, *path): t for name, holder in holders.items() for path, t in holder.live_tensors().items()}
        paths = [path for path, tensor in live.items() if is_ordinary(tensor)]
        with torch.no_grad():
            self._excused = {paths[at] for at in capture.non_finite([live[path] for path in paths])}
        self._were_finite = set(paths) - self._excused
        self._warnings = Warnings()

    def allows(self, pieces: list[Piece], step: int) -> bool:
        pieces = [piece for piece in pieces if piece.path not in self._excused]
        found = capture.non_finite([piece.local for piece in pieces])
        for at, kind in found.items():
            piece = pieces[at]
            # Outside the model and the optimizer, one infinite number is more likely the best loss so far.
            if kind == "NaN" or piece.trained or (piece.path in self._were_finite and piece.local.numel() > 1):
                self._warnings.give(
                    "finite",
                    f"{piece.name} holds {kind} at step {step}. Nothing is saved while that lasts, so the last "
                    "good checkpoint stays. If such values are intended, pass check_finite=False",
                )
                return False
        self._were_finite = {piece.path for at, piece in enumerate(pieces) if not (piece.trained or at in found)}
        self._warnings.withdraw("finite", f"the state is finite again at step {step}")
        return True
