"""Takes a directory for one run of a job."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from stallwart.checkpoint.connections import BEAT_SECONDS, LONGEST_WAIT_SECONDS, SupervisorConnection
from stallwart.checkpoint.errors import CheckpointError
from stallwart.checkpoint.ranks import RankGroup
from stallwart.checkpoint.store import directory, locks
from stallwart.checkpoint.store.locks import Lock
from stallwart.terminal.stderr import say

_DYING_SECONDS = 5.0
_QUIET_SECONDS = 3.0


def claim(
    path: Path, team: RankGroup, supervisor: SupervisorConnection, held: contextlib.ExitStack
) -> tuple[str, Lock]:
    """Return the run's name and the lock for its writers. Whatever the last run has left is on disk by then."""

    def lock(name: str) -> Lock:
        return held.enter_context(contextlib.closing(Lock(path / name)))

    def lead() -> tuple[str, bool]:
        path.mkdir(parents=True, exist_ok=True)
        _exclude_others(path, lock(locks.JOB), supervisor)
        _wait_for_writers(path, supervisor)
        with contextlib.suppress(OSError):  # a full disk must not keep the job from resuming
            for _, draft in directory.drafts_in(path):
                directory.commit(draft)
        directory.clear_drafts(path, before=math.inf)
        run = os.urandom(8).hex()
        with contextlib.suppress(OSError):
            _sign(path, run).mkdir()
        return run, _sign(path, run).exists()

    def join() -> Lock:
        if signed and not _appears(_sign(path, run)):
            raise CheckpointError(
                f"{path} is not the directory that rank 0 sees. All ranks need one directory, on a shared file system. "
                "To save each process by itself, give each its own directory and distributed=False."
            )
        writers = lock(locks.WRITERS)
        writers.take(shared=True, wait=True)
        return writers

    with _explaining(path):
        run, signed = team.led_by_first(lead)
        writers = team.each(join)
    if team.rank == 0:
        with contextlib.suppress(OSError):
            _sign(path, run).rmdir()
    return run, writers


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"checkpoints cannot be kept in {path}: {error.strerror or error}") from None


def _sign(path: Path, run: str) -> Path:
    """A draft that can never be complete, so that the next run clears it away if this one dies."""
    return directory.draft_of(path, 0, run, 0)


def _appears(path: Path) -> bool:
    for _ in range(30):  # a network file system may lag
        if path.exists():
            return True
        time.sleep(0.1)
    return False


def _exclude_others(path: Path, lock: Lock, supervisor: SupervisorConnection) -> None:
    if not _take(lock, _DYING_SECONDS, supervisor):
        raise CheckpointError(
            f"{path} is in use by another job, or by a Checkpointer that was not closed. Give each its own directory."
        )
    if not lock.works:
        say(f"warning: {path} cannot be locked, so a second job that uses it would not be noticed")


def _wait_for_writers(path: Path, supervisor: SupervisorConnection) -> None:
    with contextlib.closing(Lock(path / locks.WRITERS)) as lock:
        if _take(lock, _QUIET_SECONDS, supervisor):
            return
        say(f"waiting for the last run to finish writing to {path}")
        if not _take(lock, LONGEST_WAIT_SECONDS, supervisor):
            raise CheckpointError(f"a process of an earlier run still holds {path / locks.WRITERS}. End it.")


def _take(lock: Lock, seconds: float, supervisor: SupervisorConnection) -> bool:
    began = beat = time.monotonic()
    while not lock.take():
        if (now := time.monotonic()) > began + seconds:
            return False
        if now > beat + BEAT_SECONDS:
            beat = now
            supervisor.tell("waiting")
        time.sleep(0.02)
    return True
