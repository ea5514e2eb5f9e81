"""Puts a finished stress run through the common diagnosis, and shows it."""

import itertools
import time

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.stress.results import CHECKS, stress_findings
from stallwart.diagnosis import Diagnosis
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.stress import StressEvidence
from stallwart.findings import Finding, exit_status
from stallwart.history.stress import StressEntry
from stallwart.machine.snapshot import take_snapshot
from stallwart.storage import state_home, write_whole
from stallwart.terminal.console import show, to_json
from stallwart.terminal.diagnosis import show_diagnosis
from stallwart.terminal.findings import show_findings
from stallwart.terminal.text import printable


class Outcome(Struct, kw_only=True):
    schema: int = 1
    findings: list[Finding]
    diagnosis: Diagnosis
    evidence_file: str | None = None

    @property
    def exit_status(self) -> int:
        return _exit_status(self.findings)


def _exit_status(findings: list[Finding]) -> int:
    """Sensor readings can fail a run, but only a test can pass it."""
    return exit_status(f for f in findings if f.check in CHECKS or f.status == "fail")


def conclude(stress: StressEvidence, python: str, knowledge: Knowledge) -> Outcome:
    findings = stress_findings(stress, knowledge)
    failed = any(finding.status == "fail" for finding in findings)
    # An old BIOS or a clock offset may explain the failure.
    evidence = Evidence(stress=stress, machine=take_snapshot(python=python, knowledge=knowledge) if failed else None)
    entry = StressEntry(stress, evidence.machine, python, _exit_status(findings))
    evidence.history = entry.recall()
    outcome = Outcome(findings=findings, diagnosis=diagnose(evidence, knowledge))
    if failed:
        _save(evidence, stress, outcome)
    entry.record(outcome.diagnosis, findings, outcome.evidence_file)
    return outcome


def _save(evidence: Evidence, stress: StressEvidence, outcome: Outcome) -> None:
    stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(stress.started_at))
    path = state_home() / "stress" / f"{stamp}-{stress.host.name if stress.host else 'host'}.json"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, to_json(evidence))
        outcome.evidence_file = str(path)
    except OSError as error:
        outcome.diagnosis.notes.append(f"The evidence could not be saved in {path.parent}: {error.strerror}.")


def show_outcome(console: Console, outcome: Outcome) -> None:
    show_findings(console, _without_repeats(outcome.findings))
    show(console, "")
    show_diagnosis(console, outcome.diagnosis)
    if outcome.evidence_file:
        show(console, "", printable(f"Evidence, for `stallwart explain`: {outcome.evidence_file}"))


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Say once, after the last of them, what neighbouring findings have in common."""
    shown = list(findings)
    for position, (finding, following) in enumerate(itertools.pairwise(findings)):
        if (finding.why, finding.remedy) == (following.why, following.remedy):
            shown[position] = replace(finding, why=None, remedy=None)
    return shown
