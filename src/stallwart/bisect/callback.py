"""The supervisor's side of a trial: tells `bisect` how far the job is, and ends all of it when the trial is over."""

import os
import signal
from pathlib import Path

import msgspec

from stallwart.bisect.records import TrialHeartbeat
from stallwart.callbacks import Callback, Run
from stallwart.evidence.status import AttemptEnded, JobStatus
from stallwart.util.files import write_whole

PARENT_VARIABLE = "STALLWART_BISECT_PARENT"
PULSE_FILE = "pulse.json"


class TrialCallback(Callback):
    """Writes a trial's heartbeat into its directory."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._file, self._parent = run, folder / PULSE_FILE, int(run.environment[PARENT_VARIABLE])
        self._steps = 0

    def status_updated(self, status: JobStatus) -> None:
        orphaned = os.getppid() != self._parent
        if orphaned:
            os.kill(os.getpid(), signal.SIGTERM)  # so that what follows is a cancellation, and no incident
        if orphaned or status.cancelled:
            self._run.stop_requested = True  # it may ignore SIGTERM, or be too stuck to act on it
        else:
            self._write_heartbeat(status)

    def attempt_ended(self, status: JobStatus, event: AttemptEnded) -> None:
        self._run.stop_requested = os.getppid() != self._parent
        self._write_heartbeat(status)

    def _write_heartbeat(self, status: JobStatus) -> None:
        self._steps = max(self._steps, status.steps)
        heartbeat = TrialHeartbeat(self._steps, status.last_progress, status.step_seconds)
        write_whole(self._file, msgspec.json.encode(heartbeat))
