"""After an attempt, sees to it that each rank's newest snapshot is on disk, and says which step that is.

A rank's writer process usually does that. The supervisor holds the same memory, in case that was killed too.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from stallwart.collect.checkpoint_buffers import RankCheckpoint
from stallwart.supervisor.job import Job

_QUIET_SECONDS = 3.0


def rescue_snapshots(job: Job) -> None:
    job.listener.catch_up()
    with job.tree.lock:
        runs = job.listener.checkpoints.latest_runs()
    if not runs:
        return
    job.tree.refresh()
    running = {member.pid for member in job.tree.alive()}
    runs = [ranks for ranks in runs if not any(each.connected and each.pid in running for each in ranks)]
    ranks = [checkpoint for run in runs for checkpoint in run]
    if not _wait(job, lambda: all(each.outcome or not each.connected for each in ranks)):
        return
    # In threads, so that a disk that hangs does not make us deaf to Ctrl-C.
    threads = [threading.Thread(target=_write, args=(each, job), daemon=True) for each in ranks if each.memory]
    for thread in threads:
        thread.start()
    if _wait(job, lambda: not any(thread.is_alive() for thread in threads)):
        for line in filter(None, map(_describe, runs)):
            job.console.say(line)


def _wait(job: Job, done: Callable[[], bool]) -> bool:
    """Say whether it came about before another signal to end."""
    notice_at: float | None = time.monotonic() + _QUIET_SECONDS
    while not done():
        if notice_at and time.monotonic() > notice_at:
            notice_at = None
            job.console.say("writing the newest snapshot to disk")
        if not notice_at and job.child.note_pending_signals():
            return False
        time.sleep(0.002)
    return True


def _write(checkpoint: RankCheckpoint, job: Job) -> None:
    from stallwart.checkpoint.errors import CheckpointError
    from stallwart.checkpoint.store import locks
    from stallwart.checkpoint.store.writer import SnapshotWriter, WriteResult

    lock, say = Path(checkpoint.identity.folder, locks.WRITERS), job.console.say
    try:
        lock.stat()  # a job in a container may mean another directory by that path
        with locks.holding(lock, shared=True):
            checkpoint.outcome = SnapshotWriter(checkpoint.identity, say).write_last(checkpoint.memory.values())
    except (OSError, CheckpointError) as error:
        checkpoint.outcome = WriteResult(error=f"the newest snapshot could not be written: {error}")
    if checkpoint.outcome.error:
        say(f"warning: {checkpoint.outcome.error}")
    checkpoint.release()


def _describe(ranks: list[RankCheckpoint]) -> str | None:
    from stallwart.checkpoint.store import directory

    steps = [checkpoint.outcome.step if checkpoint.outcome else None for checkpoint in ranks]
    if all(checkpoint.orderly for checkpoint in ranks) or not any(steps):
        return None
    identity, step = ranks[0].identity, min(step or 0 for step in steps)
    try:
        whole = max(directory.steps_in(Path(identity.folder)), default=0)
    except OSError:
        return None
    if step > whole and len(ranks) < identity.ranks:
        return f"saved this node's part of step {step} in {identity.folder}; it counts once every rank's part is there"
    return f"saved step {whole} in {identity.folder}" if whole > (ranks[0].restored or 0) else None
