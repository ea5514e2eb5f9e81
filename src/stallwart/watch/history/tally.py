"""Adds up, over the attempts of a run, how long it has worked and with what. It touches no file."""

import dataclasses
import time
from typing import TYPE_CHECKING

from msgspec import structs

from stallwart.evidence.history import Failure
from stallwart.evidence.job import JobEvidence
from stallwart.history.failures import gpus_of, how_far
from stallwart.history.surroundings import Sighting

if TYPE_CHECKING:
    from stallwart.evidence.bundle import Evidence
    from stallwart.watch.survey import Survey
    from stallwart.watch.watcher import Watcher

_SUSPENDED_SECONDS = 60.0


class Tally:
    def __init__(self) -> None:
        self.seconds, self.steps, self.attempts = 0.0, 0, 1
        self.uses_gpu = False
        self.gpus: set[str] = set()
        self.sighting = Sighting()
        self._ended_attempts, self._seconds_before, self._steps_before = 0, 0.0, 0
        self._began: float | None = None
        """Of the attempt. Monotonic, so that a laptop's sleep does not count; moved on after Ctrl-Z."""
        self._ticked_at: float | None = None
        self._survey: Survey | None = None

    def tick(self) -> None:
        now = time.monotonic()
        if self._began and self._ticked_at and now - self._ticked_at > _SUSPENDED_SECONDS:
            self._began += now - self._ticked_at
        self._ticked_at = now

    def look(self, watcher: "Watcher") -> None:
        job = watcher.job
        processes = job.observer.glance().processes
        self.attempts = self._ended_attempts + 1
        self.seconds = self._seconds_before + self._worked(watcher)
        self.steps = max(self.steps, self._steps_before + max((process.steps for process in processes), default=0))
        self.uses_gpu |= any(process.uses_gpu for process in processes)
        self.gpus.update(gpus_of(processes, job.telemetry.gpus))
        self._look_around(watcher)

    def _look_around(self, watcher: "Watcher") -> None:
        """The first snapshot and settings stand: later ones show the effects of a fault, and workarounds."""
        job, survey, known = watcher.job, watcher.memory.survey, self.sighting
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

    def _worked(self, watcher: "Watcher", *, hangs: bool = False) -> float:
        """A job that shows no steps may still be at work, unless it was found to hang."""
        job, now = watcher.job, time.monotonic()
        self._began = self._began or now - (time.time() - job.child.began_at)
        hangs = hangs or any(incident.symptom == "hang" for incident in watcher.scribe.incidents[-1:])
        if hangs or job.pace.trains:
            return max(0.0, job.pace.last_progress - self._began)
        endings = (member.ending for member in job.tree.everyone() if member.pid == job.child.pid)
        over_for = next((time.time() - ending.time for ending in endings if ending), 0)
        return max(0.0, now - over_for - self._began)

    def failure(self, watcher: "Watcher", evidence: "Evidence", host: str | None) -> Failure:
        if evidence.job is None:  # another node has made the diagnosis, so only our own ranks tell how far it got
            look, pace = watcher.job.observer.glance(), watcher.job.pace
            own = JobEvidence(host="", occasion="failure", failed=True, look=look, step_seconds=pace.step_seconds)
            evidence = structs.replace(evidence, job=own)
        failure = how_far(evidence, time.time(), host)
        failure.seconds = self._worked(watcher, hangs=evidence.job is not None and not evidence.job.failed)
        return failure

    def end_attempt(self, watcher: "Watcher") -> None:
        self.look(watcher)
        self._ended_attempts += 1
        self._seconds_before, self._steps_before, self._began, self._ticked_at = self.seconds, self.steps, None, None
