"""Decides which of a rank's snapshots go to disk, and writes them."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from stallwart.checkpoint.store import directory as folder
from stallwart.checkpoint.store import files, locks, part, snapshot
from stallwart.checkpoint.store.snapshot import Mark, Snapshot


class RankIdentity(NamedTuple):
    """A rank's place in a run of a job."""

    folder: str
    run: str
    rank: int
    ranks: int
    keep: int


class WriteResult(NamedTuple):
    step: int | None = None
    """Of the newest snapshot whose part is on disk."""
    time: float | None = None
    error: str | None = None


class SnapshotWriter:
    def __init__(self, seat: RankIdentity, warn: Callable[[str], None]) -> None:
        self._seat, self._folder = seat, Path(seat.folder)
        self._warn = warn

    def write_in_turn(self, taken: Snapshot) -> None:
        """Every rank has finished its last write, so an older draft that is not complete now never will be."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            for step, draft in folder.drafts_in(self._folder):
                if step < taken.step:
                    folder.commit(draft)
        folder.clear_drafts(self._folder, before=taken.step)
        self._write(taken)

    def write_last(self, descriptors: Iterable[int]) -> WriteResult:
        """Write the newest snapshot, and the one before if the other ranks may lack the newest."""
        outcome, shared = WriteResult(), False
        for taken in sorted(filter(None, map(snapshot.read, descriptors)), key=lambda each: -each.step):
            if shared and taken.mark != Mark.ORDERED:
                continue
            try:
                self._write(taken)
                if outcome.step is None:
                    outcome = outcome._replace(step=taken.step, time=taken.time)
                if self._is_superseded(taken.step):
                    break
                shared = taken.mark >= Mark.AGREED
            except OSError as error:
                outcome = outcome._replace(error=outcome.error or self.describe(taken, error))
        return outcome

    def describe(self, taken: Snapshot, error: OSError) -> str:
        text = f"step {taken.step} could not be written to {self._folder}: {error.strerror or error}"
        with contextlib.suppress(OSError):
            if steps := folder.steps_in(self._folder):
                return f"{text}. The checkpoint of step {steps[0]} is intact"
        return text

    def _is_superseded(self, step: int) -> bool:
        """Say whether this run has a checkpoint of this step or a later one."""
        for found in folder.steps_in(self._folder):
            with contextlib.suppress(files.Damaged):
                manifest = folder.path_of(self._folder, found) / folder.MANIFEST
                if found >= step and files.read_record(manifest)["run"] == self._seat.run:
                    return True
        return False

    def _write(self, taken: Snapshot) -> None:
        while True:
            try:
                self._try_to_write(taken)
                break
            except OSError as error:
                if self._is_superseded(taken.step):  # and another rank has cleared the draft away
                    break
                if error.errno not in locks.NO_ROOM or (gone := folder.make_room(self._folder)) is None:
                    raise
                self._warn(f"the disk of {self._folder} is full, so fewer checkpoints are kept; step {gone} made room")
        folder.prune(self._folder, self._seat.keep)

    def _try_to_write(self, taken: Snapshot) -> None:
        seat = self._seat
        draft = folder.draft_of(self._folder, taken.step, seat.run, seat.ranks)
        # In this order, since another rank may turn the draft into a checkpoint between the two looks.
        if not (draft / part.record_name(seat.rank)).exists():
            if self._is_superseded(taken.step):
                return
            draft.mkdir(exist_ok=True)
            part.write(taken, draft, seat.rank)
        folder.commit(draft)
