"""Connects `stallwart stress` to the history."""

import os

from stallwart.diagnosis import Diagnosis
from stallwart.evidence.history import HistoryEvidence
from stallwart.evidence.machine import Machine
from stallwart.evidence.stress import StressEvidence
from stallwart.findings import Finding
from stallwart.history.drafts import Draft, stress_record
from stallwart.history.environment import ObservedEnvironment
from stallwart.history.recall import recall_in_time
from stallwart.history.records import this_host
from stallwart.history.store import save_if_possible


class StressEntry:
    """Looks up the earlier runs for the diagnosis of a stress run, and then records it."""

    def __init__(self, stress: StressEvidence, machine: Machine | None, python: str, exit_status: int) -> None:
        self._record = stress_record(stress, this_host(), exit_status)
        self._draft = Draft([python], None, os.environ)
        self._observed = ObservedEnvironment(gpus=[gpu.identity for gpu in stress.gpus], snapshot=machine)
        self._is_self_test = stress.self_test

    def recall(self) -> HistoryEvidence | None:
        if self._is_self_test:
            return None
        return recall_in_time(self._record, lambda: self._draft.finish(self._record, self._observed))

    def record(self, diagnosis: Diagnosis, findings: list[Finding], evidence_file: str | None) -> None:
        self._record.add_diagnosis(diagnosis)
        self._record.findings, self._record.incident_folders = findings, [evidence_file] if evidence_file else []
        save_if_possible(self._draft.finish(self._record, None))
