"""Shows the outcome of `doctor`, with what needs attention last, where the eye rests."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace
from rich.console import Console
from rich.text import Text

from stallwart.evidence.machine import Machine
from stallwart.findings import Finding
from stallwart.terminal.console import show
from stallwart.terminal.findings import show_findings
from stallwart.terminal.pairs import show_pairs

_ORDER = ("ok", "unknown", "info", "warn", "fail")


def show_checkup(console: Console, machine: Machine, findings: list[Finding]) -> None:
    show_outcome(console, findings, lambda: show_pairs(console, machine))
    statuses = {finding.status for finding in findings}
    if not machine.gpus and statuses.isdisjoint(("warn", "fail")) and "ok" in statuses and not machine.trials:
        show(console, "No GPU was checked.")
    if machine.trials and all(trial.outcome == "skipped" for trial in machine.trials):
        show(console, "No GPU could be tested.")
    if machine.origin == "live" and machine.gpus and not machine.trials:
        show(console, "No work was run on the GPUs. `stallwart doctor --active` tests each GPU and each pair.")


def show_outcome(console: Console, findings: list[Finding], show_matrices: Callable[[], None]) -> None:
    ordered = sorted(findings, key=lambda finding: _ORDER.index(finding.status))
    problems = [finding for finding in ordered if finding.status in ("warn", "fail")]
    show_findings(console, [replace(finding, evidence=[]) for finding in ordered if finding not in problems])
    show_matrices()
    for finding in problems:
        show(console, "")
        show_findings(console, [finding])
    counts: Counter[str] = Counter(finding.status for finding in findings)
    named = [
        f"{counts[status]} {noun}{'s' * (counts[status] > 1)}"
        for status, noun in (("fail", "failure"), ("warn", "warning"))
        if counts[status]
    ]
    verdict = " and ".join(named) or ("No problem found" if counts["ok"] else "Nothing could be checked")
    show(console, "", Text.assemble((f"{verdict}.", "bold"), f" {counts['ok']} passed, {counts['unknown']} unknown."))
