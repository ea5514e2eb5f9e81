"""Takes one rank's snapshots into two alternating buffers, and refuses those of a state that has diverged."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from stallwart.checkpoint.capture import Piece, StateCapture, is_ordinary, non_finite
from stallwart.checkpoint.connections import WriterConnection
from stallwart.checkpoint.errors import Warnings, size
from stallwart.checkpoint.holders import Holder
from stallwart.checkpoint.memory import Buffer, has_room_for
from stallwart.checkpoint.ranks import RankGroup
from stallwart.checkpoint.store.snapshot import Mark, set_mark
from stallwart.util.garbage import gc_paused

_SPARE_SHARE = 1 / 64
_SPARE_BYTES = 64 << 10
_GROWTH_SHARE = 1 / 4


class Snapshotter:
    """Takes snapshots. Each ends with a collective, so no rank overwrites one that another rank depends on."""

    def __init__(
        self,
        holders: Mapping[str, Holder],
        group: RankGroup,
        writer: WriterConnection,
        path: Path,
        *,
        check_finite: bool,
    ) -> None:
        self.newest_step: int | None = None
        self.seconds = 0.0
        """What the last one cost, without the making of buffers, which does not recur."""
        self._holders, self._group, self._writer, self._path = holders, group, writer, path
        self._buffers: dict[int, Buffer] = {}
        self._newest = 1
        self._ordered = True
        self._warnings = Warnings()
        self._finite_check = FiniteCheck(holders) if check_finite else None

    def take(self, step: int, *, sync: bool = True) -> bool:
        """Say whether it was taken. Without `sync` there is no collective, and there must be no later snapshot."""
        self.seconds = -time.monotonic()
        with torch.inference_mode(False), torch.no_grad(), gc_paused():
            taken = self._take(step, sync)
        self.seconds += time.monotonic()
        return taken

    def _take(self, step: int, sync: bool) -> bool:
        capture = StateCapture(self._holders, self._group)
        with self._not_counted():  # the job's own kernels
            capture.synchronize()
        finite = self._finite_check is None or self._finite_check.allows(capture.pieces, step)
        if sync and self._group.size > 1:
            capture.share_copies()
        capture.lay_out()
        slot = self._free_slot(capture.length)
        with self._not_counted():
            larger = self._larger_buffers(slot, capture) if finite else None
            fit = self._all(larger is not None) if sync else larger is not None
            self._adopt(larger or {}, keep=fit)
        if fit:
            capture.copy_to(self._buffers[slot], step)
            if sync and self._all(True):
                set_mark(self._buffers[slot].descriptor, Mark.AGREED)
            self._newest, self.newest_step, self._ordered = slot, step, False
        return fit

    @contextlib.contextmanager
    def _not_counted(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds -= time.monotonic() - began

    def _free_slot(self, length: int) -> int:
        """Choose a buffer. While an older snapshot is being written, only a third buffer preserves the newest."""
        self._writer.poll()
        slot = min({0, 1, 2} - {self._newest, self._writer.writing})
        if slot == 2 and slot not in self._buffers and not has_room_for(2 * length):
            return self._newest
        return slot

    def _all(self, true: bool) -> bool:
        return not self._group.all_max([int(not true)])[0]

    def _larger_buffers(self, slot: int, capture: StateCapture) -> dict[int, Buffer] | None:
        """Make the buffers that are missing or too small. The first snapshot makes both, so that only it is slow."""
        made: dict[int, Buffer] = {}
        old = self._buffers.get(slot)
        if old and old.length >= capture.length:
            return made
        length = int(capture.length * (1 + (_GROWTH_SHARE if old else _SPARE_SHARE))) + _SPARE_BYTES
        try:
            for each in [slot] if self._buffers else [0, 1]:
                made[each] = Buffer(length, self._path, next(iter(capture.gpus), None), self._warnings)
        except OSError as error:
            self._adopt(made, keep=False)
            self._warnings.warn("room", f"no room for a snapshot of {size(length)} ({error.strerror}); none is taken")
            return None
        self._warnings.clear("room", "there is room for snapshots again")
        return made

    def _adopt(self, buffers: dict[int, Buffer], *, keep: bool) -> None:
        for slot, buffer in buffers.items():
            unwanted: Buffer | None = buffer
            if keep:
                unwanted, self._buffers[slot] = self._buffers.get(slot), buffer
                self._writer.share_buffer(slot, buffer.descriptor)
            if unwanted:
                unwanted.close()

    @property
    def unwritten(self) -> bool:
        return self.newest_step is not None and (not self._ordered or self._writer.failed)

    def write(self) -> None:
        """Have the newest snapshot written. The writer must be idle."""
        set_mark(self._buffers[self._newest].descriptor, Mark.ORDERED)
        self._ordered = True
        self._writer.write(self._newest)

    def close(self, *, forked: bool = False) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close(forked=forked)


class FiniteCheck:
    """Refuses a state with NaN or infinity. Tensors that had them before training, such as masks, are exempt."""

    def __init__(self, holders: Mapping[str, Holder]) -> None:
        live = {(name, *path): t for name, holder in holders.items() for path, t in holder.live_tensors().items()}
        paths = [path for path, tensor in live.items() if is_ordinary(tensor)]
        with torch.no_grad():
            self._exempt = {paths[at] for at in non_finite([live[path] for path in paths])}
        self._were_finite = set(paths) - self._exempt
        self._warnings = Warnings()

    def allows(self, pieces: list[Piece], step: int) -> bool:
        pieces = [piece for piece in pieces if piece.path not in self._exempt]
        found = non_finite([piece.local for piece in pieces])
        for at, kind in found.items():
            piece = pieces[at]
            # Outside the model and the optimizer, one infinite number is more likely the best loss so far.
            if kind == "NaN" or piece.trained or (piece.path in self._were_finite and piece.local.numel() > 1):
                self._warnings.warn(
                    "finite",
                    f"{piece.name} holds {kind} at step {step}. Nothing is saved while that lasts, so the last "
                    "good checkpoint stays. If such values are intended, pass check_finite=False",
                )
                return False
        self._were_finite = {piece.path for at, piece in enumerate(pieces) if not (piece.trained or at in found)}
        self._warnings.clear("finite", f"the state is finite again at step {step}")
        return True
