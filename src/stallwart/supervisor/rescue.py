"""After an attempt, sees to it that each rank's newest snapshot is on disk, and says which step that is.

A rank's keeper usually writes it. The supervisor holds the same memory, and writes it if the keeper was killed too.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stallwart.callbacks import Callback, Run

if TYPE_CHECKING:
    from stallwart.collect.checkpoint_buffers import RankCheckpoint
    from stallwart.supervisor.monitor import JobMonitor

_QUIET_SECONDS = 3.0


def follow(run: Run) -> Callback | None:
    return _Rescue()


class _Rescue(Callback):
    def attempt_ended(self, monitor: "JobMonitor", status: int) -> None:
        job = monitor.job
        job.listener.catch_up()
        with job.tree.lock:
            runs = job.listener.checkpoints.latest_runs()
        if not runs:
            return
        job.tree.refresh()
        running = {member.pid for member in job.tree.alive()}
        runs = [ranks for ranks in runs if not any(each.connected and each.pid in running for each in ranks)]
        ranks = [checkpoint for run in runs for checkpoint in run]
        if not _wait(monitor, lambda: all(each.outcome or not each.connected for each in ranks)):
            return
        # In threads, so that a disk that hangs does not make us deaf to Ctrl-C.
        threads = [threading.Thread(target=_write, args=(each, monitor), daemon=True) for each in ranks if each.memory]
        for thread in threads:
            thread.start()
        if _wait(monitor, lambda: not any(thread.is_alive() for thread in threads)):
            for line in filter(None, map(_tell, runs)):
                job.console.say(line)


def _wait(monitor: "JobMonitor", done: Callable[[], bool]) -> bool:
    """Say whether it came about before someone lost patience."""
    notice_at: float | None = time.monotonic() + _QUIET_SECONDS
    while not done():
        if notice_at and time.monotonic() > notice_at:
            notice_at = None
            monitor.job.console.say("writing the newest snapshot to disk")
        if not notice_at and monitor.job.child.note_pending_signals():
            return False
        time.sleep(0.002)
    return True


def _write(checkpoint: "RankCheckpoint", monitor: "JobMonitor") -> None:
    from stallwart.checkpoint.errors import CheckpointError
    from stallwart.checkpoint.store import locks
    from stallwart.checkpoint.store.writer import SnapshotWriter, WriteResult

    lock, say = Path(checkpoint.seat.folder, locks.WRITERS), monitor.job.console.say
    try:
        lock.stat()  # a job in a container may mean another directory by that path
        with locks.holding(lock, shared=True):
            checkpoint.outcome = SnapshotWriter(checkpoint.seat, say).write_last(checkpoint.memory.values())
    except (OSError, CheckpointError) as error:
        checkpoint.outcome = WriteResult(error=f"the newest snapshot could not be written: {error}")
    if checkpoint.outcome.error:
        say(f"warning: {checkpoint.outcome.error}")
    checkpoint.release()


def _tell(ranks: "list[RankCheckpoint]") -> str | None:
    from stallwart.checkpoint.store import directory

    steps = [checkpoint.outcome.step if checkpoint.outcome else None for checkpoint in ranks]
    if all(checkpoint.orderly for checkpoint in ranks) or not any(steps):
        return None
    seat, step = ranks[0].seat, min(step or 0 for step in steps)
    try:
        whole = max(directory.steps_in(Path(seat.folder)), default=0)
    except OSError:
        return None
    if step > whole and len(ranks) < seat.ranks:
        return f"saved this node's part of step {step} in {seat.folder}; it counts once every rank's part is there"
    return f"saved step {whole} in {seat.folder}" if whole > (ranks[0].restored or 0) else None
