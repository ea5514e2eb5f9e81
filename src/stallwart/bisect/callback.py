"""The supervisor's side of a trial: tells `bisect` how far the job is, and ends all of it when the trial is over."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

from stallwart.callbacks import Callback, Run
from stallwart.policy.settings import TRIAL_VARIABLE

if TYPE_CHECKING:
    from stallwart.supervisor.monitor import JobMonitor

PARENT_VARIABLE = "STALLWART_BISECT_PARENT"
PULSE_FILE = "pulse.json"


def follow(run: Run) -> Callback | None:
    folder = run.environment.get(TRIAL_VARIABLE)
    # The job inherits the variable, and may call `stallwart run` itself.
    if not folder or run.settings.job_dir != Path(folder):
        return None
    return _TrialFollower(Path(folder), int(run.environment[PARENT_VARIABLE]))


class _TrialFollower(Callback):
    def __init__(self, folder: Path, parent: int) -> None:
        self._file, self._parent = folder / PULSE_FILE, parent
        self._steps = 0

    def status_updated(self, monitor: "JobMonitor") -> None:
        orphaned = os.getppid() != self._parent
        if orphaned:
            os.kill(os.getpid(), signal.SIGTERM)  # so that what follows is a cancellation, and no incident
        if orphaned or monitor.job.child.cancellation:
            _end_job(monitor)  # it may ignore SIGTERM, or be too stuck to act on it
        else:
            self._write_pulse(monitor)

    def attempt_ended(self, monitor: "JobMonitor", status: int) -> None:
        if os.getppid() != self._parent:
            _end_job(monitor)
        self._write_pulse(monitor)

    def _write_pulse(self, monitor: "JobMonitor") -> None:
        import msgspec

        from stallwart.bisect.records import TrialHeartbeat
        from stallwart.util.files import write_whole

        progress, members = monitor.job.progress, monitor.job.tree.everyone()
        self._steps = max([self._steps, *(member.report.progress.steps for member in members if member.report)])
        write_whole(
            self._file, msgspec.json.encode(TrialHeartbeat(self._steps, progress.last_progress, progress.step_seconds))
        )


def _end_job(monitor: "JobMonitor") -> None:
    from stallwart.supervisor.teardown import end_processes

    end_processes(monitor.job.tree, monitor.job.tree.alive)
