"""Keeps the record of a supervised run up to date. Whatever is wrong with the store costs only the history."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import structs

from stallwart.callbacks import Callback, Run
from stallwart.diagnosis import Incident, RunReport
from stallwart.evidence.history import Outcome, PastFailure
from stallwart.evidence.job import JobEvidence
from stallwart.history import store
from stallwart.history.drafts import Draft, gpus_of, how_far, working_directory
from stallwart.history.environment import ObservedEnvironment
from stallwart.history.records import RunRecord, own_mark
from stallwart.policy.settings import is_trial
from stallwart.util.background import BackgroundCall

if TYPE_CHECKING:
    from stallwart.collect.machine_check import MachineCheck
    from stallwart.evidence.bundle import Evidence
    from stallwart.supervisor.incidents import IncidentRecord
    from stallwart.supervisor.monitor import JobMonitor

_LONGEST_INTERVAL = 60.0
_DESCRIBE_SECONDS, _DEPOSIT_SECONDS, _DATABASE_SECONDS = 0.5, 1.5, 0.5
_LOCK_SECONDS = 0.05
_STALLED_SECONDS = 3.0
_MOST_INCIDENTS = 50
_MOST_TAKEN_IN = 30
"""When a thousand supervisors end at once, each that gets the lock does a share."""
_CANCELLED_STATUSES = (129, 130, 143)
_SUSPENDED_SECONDS = 60.0


def follow(run: Run) -> Callback:
    return HistoryCallback(run)


class HistoryCallback(Callback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_trial = is_trial(run.environment)
        self._draft = Draft(run.command, working_directory(), run.environment)
        self._record = self._draft.begin(run.id, "trial" if self._is_trial else "run", run.began_at)
        self._record.outcome, self._record.writer = "running", own_mark()
        self._tally = RunTotals()
        self._incidents: list[tuple[Incident, PastFailure]] = []
        self._writing: BackgroundCall[None] | None = None
        self._wrote_at = -_LONGEST_INTERVAL
        self._began = time.monotonic()

    def status_updated(self, monitor: "JobMonitor") -> None:
        """Write ever less often. If the supervisor is killed, all but the last fifth or minute of the run counts."""
        self._tally.tick()
        age = time.monotonic() - self._began
        if age - self._wrote_at >= min(age / 5, _LONGEST_INTERVAL):
            self._write_meanwhile(monitor)

    def _write_meanwhile(self, monitor: "JobMonitor") -> None:
        if self._writing and not self._writing.done:
            return
        earlier, self._wrote_at = self._writing, time.monotonic() - self._began
        self._tally.snapshot(monitor)
        record, sighting = self._snapshot(), self._tally.sighting
        self._writing = BackgroundCall(lambda: store.deposit(self._draft.finish(record, sighting)))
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

    def add_evidence(self, monitor: "JobMonitor", evidence: "Evidence") -> None:
        if self._is_trial:  # its verdict must not depend on the trials before it
            return
        from stallwart.history.recall import recall_in_time

        self._tally.snapshot(monitor)
        record, sighting = self._snapshot(), self._tally.sighting
        record.failures.append(self._tally.failure(monitor, evidence, self._only_host))
        evidence.history = recall_in_time(record, lambda: self._draft.finish(record, sighting), self._is_stalled)

    def incident_reported(self, monitor: "JobMonitor", case: "IncidentRecord") -> None:
        self._incidents.append((case.incident, self._failure_of(monitor, case)))
        del self._incidents[:-_MOST_INCIDENTS]
        self._record.incident_folders += [str(case.folder.absolute())] if case.folder else []
        self._write_meanwhile(monitor)

    def _failure_of(self, monitor: "JobMonitor", case: "IncidentRecord") -> PastFailure:
        history = case.evidence.history
        failure = self._tally.failure(monitor, case.evidence, self._only_host)
        if history and history.present.failures:
            failure.seconds = history.present.failures[-1].seconds  # ending the job has taken time since
        failure.time = case.incident.detected_at
        return failure

    def attempt_ended(self, monitor: "JobMonitor", status: int) -> None:
        self._tally.end_attempt(monitor)

    def run_ended(self, report: RunReport) -> None:
        record = self._snapshot(report)
        record.outcome, record.writer = _outcome(report), None
        record.ended_at, record.exit_status, record.attempts = time.time(), report.exit_status, report.attempts
        record.seconds = record.seconds or record.ended_at - record.began_at
        timeout = 0.1 if self._is_stalled else 1.0

        def do(work: Callable[[], None], seconds: float) -> None:
            BackgroundCall(work).result_unless_stalled(timeout * seconds)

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


class RunTotals:
    def __init__(self) -> None:
        self.seconds, self.steps, self.attempts = 0.0, 0, 1
        self.uses_gpu = False
        self.gpus: set[str] = set()
        self.sighting = ObservedEnvironment()
        self._ended_attempts, self._seconds_before, self._steps_before = 0, 0.0, 0
        self._began: float | None = None
        """Of the attempt. Monotonic, so that a laptop's sleep does not count; moved on after Ctrl-Z."""
        self._ticked_at: float | None = None
        self._survey: MachineCheck | None = None

    def tick(self) -> None:
        now = time.monotonic()
        if self._began and self._ticked_at and now - self._ticked_at > _SUSPENDED_SECONDS:
            self._began += now - self._ticked_at
        self._ticked_at = now

    def snapshot(self, monitor: "JobMonitor") -> None:
        job = monitor.job
        processes = job.observer.quick_snapshot().processes
        self.attempts = self._ended_attempts + 1
        self.seconds = self._seconds_before + self._worked(monitor)
        self.steps = max(self.steps, self._steps_before + max((process.steps for process in processes), default=0))
        self.uses_gpu |= any(process.uses_gpu for process in processes)
        self.gpus.update(gpus_of(processes, job.telemetry.gpus))
        self._look_around(monitor)

    def _look_around(self, monitor: "JobMonitor") -> None:
        """The first snapshot and settings stand: later ones show the effects of a fault, and workarounds."""
        job, survey, known = monitor.job, monitor.memory.survey, self.sighting
        self.sighting = dataclasses.replace(known, gpus=known.gpus or job.telemetry.gpus)
        if survey and survey is not self._survey and not (known.snapshot and known.snapshot.gpus):
            self._survey = survey
            self.sighting = dataclasses.replace(self.sighting, snapshot=survey.machine())
        pythons = [member for member in job.tree.everyone() if member.python and member.command]
        trainers = [member for member in pythons if member.report and member.report.notable]
        if pythons and not self._ended_attempts and (trainers or not self.steps):
            main = min(trainers or pythons, key=lambda member: member.started_at)
            variables = job.observer.rank_environment()
            self.sighting = dataclasses.replace(self.sighting, python=(main.pid, main.command[0]), variables=variables)

    def _worked(self, monitor: "JobMonitor", *, hangs: bool = False) -> float:
        """A job that shows no steps may still be at work, unless it was found to hang."""
        job, now = monitor.job, time.monotonic()
        self._began = self._began or now - (time.time() - job.child.began_at)
        hangs = hangs or any(incident.symptom == "hang" for incident in monitor.reporter.incidents[-1:])
        if hangs or job.progress.trains:
            return max(0.0, job.progress.last_progress - self._began)
        endings = (member.ending for member in job.tree.everyone() if member.pid == job.child.pid)
        over_for = next((time.time() - ending.time for ending in endings if ending), 0)
        return max(0.0, now - over_for - self._began)

    def failure(self, monitor: "JobMonitor", evidence: "Evidence", host: str | None) -> PastFailure:
        if evidence.job is None:  # another node has made the diagnosis, so only our own ranks tell how far it got
            snapshot, progress = monitor.job.observer.quick_snapshot(), monitor.job.progress
            own = JobEvidence(
                host="", occasion="failure", failed=True, look=snapshot, step_seconds=progress.step_seconds
            )
            evidence = structs.replace(evidence, job=own)
        failure = how_far(evidence, time.time(), host)
        failure.seconds = self._worked(monitor, hangs=evidence.job is not None and not evidence.job.failed)
        return failure

    def end_attempt(self, monitor: "JobMonitor") -> None:
        self.snapshot(monitor)
        self._ended_attempts += 1
        self._seconds_before, self._steps_before, self._began, self._ticked_at = self.seconds, self.steps, None, None
