"""The result of `stallwart diff`, which is also its JSON."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from stallwart.diagnose.history.aspects import MAJOR, NOTABLE, aspect_of, importance
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine import judge_machine
from stallwart.evidence.history import Difference, Outcome
from stallwart.findings import Finding
from stallwart.history.differences import differences, is_known
from stallwart.history.fingerprint import SEEN
from stallwart.history.subjects import Subject

Level = Literal["high", "medium", "low"]


class Side(Struct, kw_only=True):
    name: str
    host: str | None
    time: float | None
    command: list[str] | None = None
    outcome: Outcome | None = None
    summary: str | None = None
    unknown: list[str] = []
    """What only the other side has seen."""
    findings: list[Finding] = []
    """What `doctor` objects to on this side, and has found in order on the other."""


class Row(Struct, kw_only=True):
    name: str
    first: str | None
    second: str | None
    importance: Level
    why: str | None = None


class Comparison(Struct, kw_only=True):
    schema: int = 1
    first: Side
    second: Side
    differences: list[Row]
    """Those that matter most first."""
    same: list[str]


def compare_subjects(first: Subject, second: Subject, knowledge: Knowledge) -> Comparison:
    found = differences(first.fingerprint, second.fingerprint, same_host=first.host == second.host)
    findings = [judge_machine(each.machine, knowledge) if each.machine else [] for each in (first, second)]
    return Comparison(
        first=_side(first, second, findings[0], findings[1]),
        second=_side(second, first, findings[1], findings[0]),
        differences=[_row(difference) for difference in found],
        same=_by_weight(name for name, value in first.fingerprint.items() if second.fingerprint.get(name) == value),
    )


def _side(subject: Subject, other: Subject, findings: list[Finding], other_findings: list[Finding]) -> Side:
    passed = {each.check for each in other_findings if each.status in ("ok", "info")}
    passed -= {each.check for each in other_findings if each.status in ("warn", "fail")}
    side = Side(name=subject.name, host=subject.host, time=subject.time)
    side.findings = [each for each in findings if each.status in ("warn", "fail") and each.check in passed]
    groups = {name.partition(".")[0] for name in subject.fingerprint}
    unseen = (name for name in other.fingerprint if not is_known(name, subject.fingerprint))
    side.unknown = _by_weight(name for name in unseen if name.partition(".")[0] not in groups)
    if run := subject.run:
        side.command, side.outcome, side.summary = run.command, run.outcome, run.summary
    return side


def _by_weight(names: Iterable[str]) -> list[str]:
    return sorted(set(names) - {SEEN}, key=lambda name: (-aspect_of(name).weight, name))


def _row(difference: Difference) -> Row:
    weight = importance(difference)
    return Row(
        name=difference.name,
        first=difference.before,
        second=difference.after,
        importance="high" if weight >= MAJOR else "medium" if weight >= NOTABLE else "low",
        why=aspect_of(difference.name).why or None,
    )
