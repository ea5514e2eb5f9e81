"""The record of `stallwart attach`."""

import contextlib
import time

import psutil

from stallwart.diagnosis import Diagnosis
from stallwart.evidence.bundle import Evidence
from stallwart.history.drafts import Draft
from stallwart.history.failures import gpus_of, how_far
from stallwart.history.recall import recall_in_time
from stallwart.history.store import save_if_possible
from stallwart.history.surroundings import Sighting
from stallwart.privacy import gate
from stallwart.watch.launch import PROBE_VARIABLE
from stallwart.watch.observer import Observer
from stallwart.watch.tree import Member

_MOST_ASKED_FOR_SECRETS = 16


class Visit:
    def __init__(self, members: list[Member], observer: Observer) -> None:
        root, self._observer = members[0], observer
        command, directory, environment = root.command, None, {}
        with contextlib.suppress(psutil.Error):
            if root.handle:
                command, directory, environment = root.handle.cmdline(), root.handle.cwd(), root.handle.environ()
        for member in members[1:_MOST_ASKED_FOR_SECRETS]:  # a job's script may export more than it was given
            with contextlib.suppress(psutil.Error):
                gate.learn_job(member.command, member.handle.environ() if member.handle else {})
        self._python = next(((each.pid, each.command[0]) for each in members if each.python and each.command), None)
        self._is_supervised = PROBE_VARIABLE in environment
        self._draft = Draft(command, directory, environment)
        # To attach twice to one job is not to see two failures.
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(root.started_at))
        self._record = self._draft.begin(f"{stamp}-attach-{root.pid}", "attach", root.started_at)

    def add_evidence(self, evidence: Evidence) -> None:
        record, job = self._record, evidence.job
        assert job
        record.ended_at, record.failures = time.time(), [how_far(evidence, time.time(), record.host)]
        record.failures[0].seconds = time.time() - record.began_at  # at the most
        record.uses_gpu = any(process.uses_gpu for process in job.look.processes)
        record.gpus = gpus_of(job.look.processes, job.gpus)
        variables = self._observer.rank_environment()
        sighting = Sighting(variables=variables, python=self._python, gpus=job.gpus, snapshot=evidence.machine)
        evidence.history = recall_in_time(record, lambda: self._draft.finish(record, sighting))

    def record(self, diagnosis: Diagnosis) -> None:
        """The failure of a job under `stallwart run` is counted in that run's record."""
        self._record.add_diagnosis(diagnosis)
        self._record.outcome = "failed" if self._record.failures and not self._is_supervised else "unknown"
        save_if_possible(self._draft.finish(self._record, None))
