"""Decides which of a rank's snapshots go to disk, and writes them."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from stallwart.checkpoint.store import directory, files, locks, part, snapshot
from stallwart.checkpoint.store.snapshot import Mark, Snapshot


class RankIdentity(NamedTuple):
    """Identifies a rank: its checkpoint directory, its run and its number."""

    folder: str
    run: str
    rank: int
    ranks: int
    keep: int


class WriteResult(NamedTuple):
    """What came of writing a rank's last snapshots."""

    step: int | None = None
    """The step of the newest snapshot whose part is on disk."""
    time: float | None = None
    error: str | None = None


class SnapshotWriter:
    """Writes one rank's parts, commits complete checkpoints and removes old ones."""

    def __init__(self, identity: RankIdentity, warn: Callable[[str], None]) -> None:
        self._identity, self._path = identity, Path(identity.folder)
        self._warn = warn

    def write_next(self, taken: Snapshot) -> None:
        """Write in a running job. All ranks have finished their last write, so an older draft cannot grow any more."""
        self._path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            for step, draft in directory.drafts_in(self._path):
                if step < taken.step:
                    directory.commit(draft)
        directory.clear_drafts(self._path, before=taken.step)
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
        text = f"step {taken.step} could not be written to {self._path}: {error.strerror or error}"
        with contextlib.suppress(OSError):
            if steps := directory.steps_in(self._path):
                return f"{text}. The checkpoint of step {steps[0]} is intact"
        return text

    def _is_superseded(self, step: int) -> bool:
        """Say whether this run has a checkpoint of this step or a later one."""
        for found in directory.steps_in(self._path):
            with contextlib.suppress(files.Damaged):
                manifest = directory.path_of(self._path, found) / directory.MANIFEST
                if found >= step and files.read_record(manifest)["run"] == self._identity.run:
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
                if error.errno not in locks.NO_ROOM or (gone := directory.make_room(self._path)) is None:
                    raise
                self._warn(f"the disk of {self._path} is full, so fewer checkpoints are kept; step {gone} made room")
        directory.prune(self._path, self._identity.keep)

    def _try_to_write(self, taken: Snapshot) -> None:
        identity = self._identity
        draft = directory.draft_of(self._path, taken.step, identity.run, identity.ranks)
        # In this order, since another rank may turn the draft into a checkpoint between the two checks.
        if not (draft / part.record_name(identity.rank)).exists():
            if self._is_superseded(taken.step):
                return
            draft.mkdir(exist_ok=True)
            part.write(taken, draft, identity.rank)
        directory.commit(draft)
