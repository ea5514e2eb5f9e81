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


class Check(Struct, frozen=True):
    """Makes the findings of one check. Keywords are the other fields of `Finding`."""

    name: str
    cause: str | None = None
    """What its findings point to, but for a pass or `unknown`."""

    def finding(self, status: Status, summary: str, **fields: Any) -> Finding:
        fields.setdefault("cause", None if status in ("ok", "unknown") else self.cause)
        return Finding(check=self.name, status=status, summary=summary, **fields)

    def unknown(self, summary: str, remedy: str | None = None, **fields: Any) -> Finding:
        return self.finding("unknown", summary, remedy=remedy, **fields)

    def ok(self, summary: str, **fields: Any) -> Finding:
        return self.finding("ok", summary, **fields)

    def info(self, summary: str, **fields: Any) -> Finding:
        return self.finding("info", summary, **fields)

    def warn(self, summary: str, **fields: Any) -> Finding:
        return self.finding("warn", summary, **fields)

    def fail(self, summary: str, **fields: Any) -> Finding:
        return self.finding("fail", summary, **fields)


def exit_status(findings: Iterable[Finding]) -> int:
    """Return 1 on a failure, 3 when nothing could be checked, else 0."""
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return 1
    return 3 if statuses <= {"unknown"} else 0
