"""Keeps the record of a supervised run up to date. Whatever is wrong with the store costs only the history."""

import contextlib
import copy
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from stallwart.diagnosis import Incident, RunReport
from stallwart.evidence.history import Failure, Outcome
from stallwart.history import store
from stallwart.history.drafts import Draft, working_directory
from stallwart.history.liveness import own_mark
from stallwart.history.records import RunRecord
from stallwart.storage import Errand
from stallwart.watch.followers import Follower, Run
from stallwart.watch.history.tally import Tally
from stallwart.watch.settings import is_trial

if TYPE_CHECKING:
    from stallwart.evidence.bundle import Evidence
    from stallwart.watch.scribe import Case
    from stallwart.watch.watcher import Watcher

_LONGEST_INTERVAL = 60.0
_DESCRIBE_SECONDS, _DEPOSIT_SECONDS, _DATABASE_SECONDS = 0.5, 1.5, 0.5
_LOCK_SECONDS = 0.05
_STALLED_SECONDS = 3.0
_MOST_INCIDENTS = 50
_MOST_TAKEN_IN = 30
"""When a thousand supervisors end at once, each that gets the lock does a share."""
_CANCELLED_STATUSES = (129, 130, 143)


def follow(run: Run) -> Follower:
    return Recorder(run)


class Recorder(Follower):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_trial = is_trial(run.environment)
        self._draft = Draft(run.command, working_directory(), run.environment)
        self._record = self._draft.begin(run.id, "trial" if self._is_trial else "run", run.began_at)
        self._record.outcome, self._record.writer = "running", own_mark()
        self._tally = Tally()
        self._incidents: list[tuple[Incident, Failure]] = []
        self._writing: Errand[None] | None = None
        self._wrote_at = -_LONGEST_INTERVAL
        self._began = time.monotonic()

    def keep_up(self, watcher: "Watcher") -> None:
        """Write ever less often. If the supervisor is killed, all but the last fifth or minute of the run counts."""
        self._tally.tick()
        age = time.monotonic() - self._began
        if age - self._wrote_at >= min(age / 5, _LONGEST_INTERVAL):
            self._write_meanwhile(watcher)

    def _write_meanwhile(self, watcher: "Watcher") -> None:
        if self._writing and not self._writing.done:
            return
        earlier, self._wrote_at = self._writing, time.monotonic() - self._began
        self._tally.look(watcher)
        record, sighting = self._snapshot(), self._tally.sighting
        self._writing = Errand(lambda: store.deposit(self._draft.finish(record, sighting)))
        if earlier:
            with contextlib.suppress(OSError):
                earlier.result()  # an error of ours is raised here, where it is told to the user

    @property
    def _is_stalled(self) -> bool:
        waited = time.monotonic() - self._began - self._wrote_at
        return self._writing is not None and not self._writing.done and waited > _STALLED_SECONDS

    @property
    def _only_host(self) -> str | None:
        return None if self._run.shared_folder else self._record.host

    def add_evidence(self, watcher: "Watcher", evidence: "Evidence") -> None:
        if self._is_trial:  # its verdict must not depend on the trials before it
            return
        from stallwart.history.recall import recall_in_time

        self._tally.look(watcher)
        record, sighting = self._snapshot(), self._tally.sighting
        record.failures.append(self._tally.failure(watcher, evidence, self._only_host))
        evidence.history = recall_in_time(record, lambda: self._draft.finish(record, sighting), self._is_stalled)

    def incident_told(self, watcher: "Watcher", case: "Case") -> None:
        self._incidents.append((case.incident, self._failure_of(watcher, case)))
        del self._incidents[:-_MOST_INCIDENTS]
        self._record.incident_folders += [str(case.folder.absolute())] if case.folder else []
        self._write_meanwhile(watcher)

    def _failure_of(self, watcher: "Watcher", case: "Case") -> Failure:
        history = case.evidence.history
        failure = self._tally.failure(watcher, case.evidence, self._only_host)
        if history and history.present.failures:
            failure.seconds = history.present.failures[-1].seconds  # ending the job has taken time since
        failure.time = case.incident.detected_at
        return failure

    def attempt_ended(self, watcher: "Watcher", status: int) -> None:
        self._tally.end_attempt(watcher)

    def run_ended(self, report: RunReport) -> None:
        record = self._snapshot(report)
        record.outcome, record.writer = _outcome(report), None
        record.ended_at, record.exit_status, record.attempts = time.time(), report.exit_status, report.attempts
        record.seconds = record.seconds or record.ended_at - record.began_at
        patience = 0.1 if self._is_stalled else 1.0

        def do(work: Callable[[], None], seconds: float) -> None:
            Errand(work).result_unless_stalled(patience * seconds)

        with contextlib.suppress(OSError):
            do(lambda: self._draft.describe(self._tally.sighting), _DESCRIBE_SECONDS)
        record = self._draft.finish(record, None)
        with contextlib.suppress(OSError):
            do(lambda: store.deposit(record), _DEPOSIT_SECONDS)
            do(lambda: store.take_in(_LOCK_SECONDS, most=_MOST_TAKEN_IN), _DATABASE_SECONDS)

    def _snapshot(self, report: RunReport | None = None) -> RunRecord:
        self._record.written_at = max(time.time(), self._record.written_at + 0.001)
        record, tally, shared = copy.copy(self._record), self._tally, self._run.shared_folder
        record.shared_folder = str(shared) if shared else None
        record.incident_folders = record.incident_folders[-_MOST_INCIDENTS:]
        record.seconds, record.steps, record.attempts = tally.seconds, tally.steps, tally.attempts
        record.uses_gpu, record.gpus = tally.uses_gpu, sorted(tally.gpus)
        record.failures = [failure.diagnosed_as(incident) for incident, failure in self._incidents]
        if report is None and self._incidents:
            report = RunReport(exit_status=0, attempts=tally.attempts, incidents=[each for each, _ in self._incidents])
        if report:
            record.report = structs.replace(report, incidents=report.incidents[-_MOST_INCIDENTS:])
            record.summary = report.incidents[-1].headline if report.incidents else None
        return record


def _outcome(report: RunReport) -> Outcome:
    if report.cancelled_by or report.exit_status in _CANCELLED_STATUSES:
        return "cancelled"
    return "failed" if report.exit_status else "worked"
