"""The supervisor's side of a trial: tells `bisect` how far the job is, and ends all of it when the trial is over."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from stallwart.watch.followers import Follower, Run
from stallwart.watch.settings import TRIAL_VARIABLE

if TYPE_CHECKING:
    from stallwart.watch.watcher import Watcher

PARENT_VARIABLE = "STALLWART_BISECT_PARENT"
PULSE_FILE = "pulse.json"


def follow(run: Run) -> Follower | None:
    folder = run.environment.get(TRIAL_VARIABLE)
    # The job inherits the variable, and may call `stallwart run` itself.
    if not folder or run.settings.job_dir != Path(folder):
        return None
    return _TrialFollower(Path(folder), int(run.environment[PARENT_VARIABLE]))


class _TrialFollower(Follower):
    def __init__(self, folder: Path, parent: int) -> None:
        self._file, self._parent = folder / PULSE_FILE, parent
        self._steps = 0

    def keep_up(self, watcher: "Watcher") -> None:
        orphaned = os.getppid() != self._parent
        if orphaned:
            os.kill(os.getpid(), signal.SIGTERM)  # so that what follows is a cancellation, and no incident
        if orphaned or watcher.job.child.cancellation:
            _end_job(watcher)  # it may ignore SIGTERM, or be too stuck to act on it
        else:
            self._write_pulse(watcher)

    def attempt_ended(self, watcher: "Watcher", status: int) -> None:
        if os.getppid() != self._parent:
            _end_job(watcher)
        self._write_pulse(watcher)

    def _write_pulse(self, watcher: "Watcher") -> None:
        import msgspec

        from stallwart.bisect.records import Pulse
        from stallwart.storage import write_whole

        pace, members = watcher.job.pace, watcher.job.tree.everyone()
        self._steps = max([self._steps, *(member.report.progress.steps for member in members if member.report)])
        write_whole(self._file, msgspec.json.encode(Pulse(self._steps, pace.last_progress, pace.step_seconds)))


def _end_job(watcher: "Watcher") -> None:
    from stallwart.recover.teardown import end_processes

    end_processes(watcher.job.tree, watcher.job.tree.alive)
