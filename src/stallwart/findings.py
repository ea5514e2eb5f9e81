"""The result of checking a machine: the JSON of `doctor` and `stress`."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from stallwart.diagnosis import Citation

Status = Literal["ok", "info", "warn", "fail", "unknown"]


class Finding(Struct, kw_only=True):
    """The result of one check."""

    check: str
    status: Status
    """`unknown` when the check did not run: that is never a pass."""
    cause: str | None = None
    summary: str
    why: str | None = None
    """Why it matters, or what a pass does not rule out."""
    evidence: list[Citation] = []
    remedy: str | None = None
    """The command or setting that fixes it or, for `unknown`, that allows the check."""
    details: dict[str, Any] = {}
    """The figures behind the summary, for programs."""


def unknown(check: str, summary: str, remedy: str | None = None) -> Finding:
    return Finding(check=check, status="unknown", summary=summary, remedy=remedy)


def ok(check: str, summary: str) -> Finding:
    return Finding(check=check, status="ok", summary=summary)


def exit_status(findings: Iterable[Finding]) -> int:
    """Return 1 on a failure, 3 when nothing could be checked, else 0."""
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return 1
    return 3 if statuses <= {"unknown"} else 0
