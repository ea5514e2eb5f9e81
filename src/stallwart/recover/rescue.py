"""After an attempt, sees to it that each rank's newest snapshot is on disk, and says which step that is.

A rank's keeper usually writes it. The supervisor holds the same memory, and writes it if the keeper was killed too.
"""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stallwart.watch.followers import Follower, Run

if TYPE_CHECKING:
    from stallwart.recover.holdings import Holding
    from stallwart.watch.watcher import Watcher

_QUIET_SECONDS = 3.0


def follow(run: Run) -> Follower | None:
    return _Rescue()


class _Rescue(Follower):
    def attempt_ended(self, watcher: "Watcher", status: int) -> None:
        job = watcher.job
        job.listener.catch_up()
        with job.tree.lock:
            runs = job.listener.holdings.latest_runs()
        if not runs:
            return
        job.tree.refresh()
        running = {member.pid for member in job.tree.alive()}
        runs = [ranks for ranks in runs if not any(each.connected and each.pid in running for each in ranks)]
        ranks = [holding for run in runs for holding in run]
        if not _wait(watcher, lambda: all(each.outcome or not each.connected for each in ranks)):
            return
        # In threads, so that a disk that hangs does not make us deaf to Ctrl-C.
        threads = [threading.Thread(target=_write, args=(each, watcher), daemon=True) for each in ranks if each.memory]
        for thread in threads:
            thread.start()
        if _wait(watcher, lambda: not any(thread.is_alive() for thread in threads)):
            for line in filter(None, map(_tell, runs)):
                job.voice.say(line)


def _wait(watcher: "Watcher", done: Callable[[], bool]) -> bool:
    """Say whether it came about before someone lost patience."""
    notice_at: float | None = time.monotonic() + _QUIET_SECONDS
    while not done():
        if notice_at and time.monotonic() > notice_at:
            notice_at = None
            watcher.job.voice.say("writing the newest snapshot to disk")
        if not notice_at and watcher.job.child.note_pending_signals():
            return False
        time.sleep(0.002)
    return True


def _write(holding: "Holding", watcher: "Watcher") -> None:
    from stallwart.checkpoint.notices import CheckpointError
    from stallwart.checkpoint.store import locks
    from stallwart.checkpoint.store.writer import Outcome, Writer

    lock, say = Path(holding.seat.folder, locks.WRITERS), watcher.job.voice.say
    try:
        lock.stat()  # a job in a container may mean another folder by that path
        with locks.holding(lock, shared=True):
            holding.outcome = Writer(holding.seat, say).write_last(holding.memory.values())
    except (OSError, CheckpointError) as error:
        holding.outcome = Outcome(error=f"the newest snapshot could not be written: {error}")
    if holding.outcome.error:
        say(f"warning: {holding.outcome.error}")
    holding.release()


def _tell(ranks: "list[Holding]") -> str | None:
    from stallwart.checkpoint.store import folder

    steps = [holding.outcome.step if holding.outcome else None for holding in ranks]
    if all(holding.orderly for holding in ranks) or not any(steps):
        return None
    seat, step = ranks[0].seat, min(step or 0 for step in steps)
    try:
        whole = max(folder.steps_in(Path(seat.folder)), default=0)
    except OSError:
        return None
    if step > whole and len(ranks) < seat.ranks:
        return f"saved this node's part of step {step} in {seat.folder}; it counts once every rank's part is there"
    return f"saved step {whole} in {seat.folder}" if whole > (ranks[0].restored or 0) else None
