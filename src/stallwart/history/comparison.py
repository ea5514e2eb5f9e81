"""`stallwart diff`: compares two of a run, a saved file and this machine now. The result is also its JSON."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from stallwart.diagnose.history.aspects import MAJOR, NOTABLE, aspect_of, importance
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine import judge_machine
from stallwart.errors import UserError
from stallwart.evidence.history import Difference, Fingerprint, Outcome
from stallwart.evidence.machine import Machine
from stallwart.findings import Finding
from stallwart.history import store
from stallwart.history.fingerprint import SEEN, differences, fingerprint_of, is_known
from stallwart.history.recall import last_worked
from stallwart.history.records import SCHEMA, RunRecord, this_host
from stallwart.logs.documents import LARGEST_DOCUMENT, parse_json, read_saved_evidence
from stallwart.machine.reports import read_saved

NOW = "now"
_RUN_NAME = re.compile(r"last|#?\d+|\d{8}-[\w.-]*", re.ASCII)
Level = Literal["high", "medium", "low"]


class ComparedItem(Struct, kw_only=True):
    """One of the two things that are compared."""

    name: str
    host: str | None = None
    time: float | None = None
    fingerprint: Fingerprint = {}
    machine: Machine | None = None
    run: RunRecord | None = None


class Side(Struct, kw_only=True):
    """What a comparison says about one of its two sides."""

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


class ComparisonRow(Struct, kw_only=True):
    """One difference, with how much it matters."""

    name: str
    first: str | None
    second: str | None
    importance: Level
    why: str | None = None


class Comparison(Struct, kw_only=True):
    """The result of `stallwart diff`."""

    schema: int = 1
    first: Side
    second: Side
    differences: list[ComparisonRow]
    """Those that matter most first."""
    same: list[str]


def choose(names: list[str], python: str | None) -> tuple[ComparedItem, ComparedItem]:
    """Fill in what is not named: the last run that failed, and for a run the one in which its command last worked."""
    if len(names) > 2:
        raise UserError(f"diff compares two things, not {len(names)}")
    items = [None if name == NOW else _named(name) for name in names] or [_of_run(_last_failed())]
    if len(items) == 1:
        only = items[0]
        earlier = _earlier(only.run) if only and only.run else None
        items = [_of_run(earlier), only] if earlier else [only or _of_run(store.find_run(None)), None]
    first, second = items
    return first or _now(second, python), second or _now(first, python)


def _last_failed() -> RunRecord:
    runs = [record for record in store.list_runs(in_full=False) if record.kind in ("run", "attach")]
    if not runs:
        raise UserError("no run has been recorded yet; name two snapshots from `stallwart doctor --save FILE`")
    return next((run for run in runs if run.failures or run.outcome == "failed"), runs[0])


def _earlier(run: RunRecord) -> RunRecord | None:
    """Return the command's last good run, or its previous run if this one worked or none has."""
    records = [each for each in store.list_runs(in_full=False) if each.began_at < run.began_at and each.job != run.job]
    same = [each for each in records if each.kind in ("run", "attach") and each.command_key == run.command_key != ""]
    previous = max(same, key=lambda each: (each.host == run.host, each.began_at), default=None)
    return previous if run.outcome == "worked" else last_worked(run, records) or previous


def _named(name: str) -> ComparedItem:
    if _RUN_NAME.fullmatch(name) and (name.isdecimal() or not os.path.exists(name)):
        return _of_run(store.find_run(name))
    path = Path(name)
    try:
        if path.is_dir():
            saved = [*path.glob("incident-*/evidence.json"), *path.glob("evidence.json")]
            if not saved:
                raise UserError(f"{name} holds no evidence.json, so it is no directory of an incident or a run")
            path = max(saved, key=lambda file: (len(str(file)), file))
        with path.open("rb") as file:
            return _of_file(name, file.read(LARGEST_DOCUMENT))
    except FileNotFoundError:
        raise UserError(f"{name} is neither a file, nor a run of `stallwart history`, nor `{NOW}`") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}") from None


def _of_run(record: RunRecord) -> ComparedItem:
    if not record.fingerprint:
        raise UserError(f"record {record.name} ({record.kind}) says nothing of a machine, so it cannot be compared")
    record = record if record.machine else store.find_run(record.id)
    return _of_record(f"run {record.name}", record)


def _of_record(name: str, run: RunRecord) -> ComparedItem:
    return ComparedItem(
        name=name, host=run.host, time=run.began_at, fingerprint=run.fingerprint, machine=run.machine, run=run
    )


def _of_machine(name: str, machine: Machine) -> ComparedItem:
    fingerprint = fingerprint_of(machine)
    return ComparedItem(name=name, host=machine.host, time=machine.taken_at, fingerprint=fingerprint, machine=machine)


def _of_file(name: str, data: bytes) -> ComparedItem:
    # PowerShell's `>` writes UTF-16, and Notepad adds a mark to UTF-8.
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    if machine := read_saved(name, text):
        return _of_machine(name, machine)
    document = parse_json(data := text.encode()) or {}
    if evidence := read_saved_evidence(name, data, document):
        item = _of_machine(name, evidence.machine) if evidence.machine else ComparedItem(name=name)
        if history := evidence.history:
            item.fingerprint = history.fingerprint or item.fingerprint
            item.host, item.time = history.present.host or item.host, history.present.began_at
        if not item.fingerprint:
            raise UserError(f"{name} says nothing of its machine; save a snapshot there with `stallwart doctor --save`")
        return item
    if {"schema", "fingerprint", "began_at"} <= document.keys():
        if bytes(document["schema"]) != str(SCHEMA).encode():
            raise UserError(f"{name} is a record of another format than {SCHEMA}; upgrade Stallwart")
        try:
            return _of_record(name, msgspec.json.decode(data, type=RunRecord))
        except msgspec.MsgspecError as error:
            raise UserError(f"{name} is a damaged record: {error}") from None
    raise UserError(
        f"{name} is not a whole snapshot of `stallwart doctor --save FILE`, an incident's evidence.json, "
        "or the output of `stallwart history RUN --json`"
    )


def _now(other: ComparedItem | None, python: str | None) -> ComparedItem:
    """Take a snapshot. If the other side is a run of this host, use that run's Python and script."""
    if sys.platform != "linux":
        raise UserError("this machine can be read only on Linux or WSL; name two runs or files")
    from stallwart.history.drafts import Draft
    from stallwart.history.environment import ObservedEnvironment
    from stallwart.machine.interpreter import find_python
    from stallwart.machine.snapshot import take_snapshot

    run = other.run if other and other.run and other.host == this_host() else None
    theirs = [each.path for each in run.machine.pythons] if run and run.machine else []
    python = find_python(python or next((path for path in theirs if os.path.isfile(path)), None))
    machine = take_snapshot(python=python)
    item = _of_machine("this machine now", machine)
    if run:
        item.host = run.host
        described = Draft(run.command, run.directory, os.environ).finish(run, ObservedEnvironment())
        item.fingerprint = described.fingerprint | item.fingerprint
    return item


def compare_items(first: ComparedItem, second: ComparedItem, knowledge: Knowledge) -> Comparison:
    found = differences(first.fingerprint, second.fingerprint, same_host=first.host == second.host)
    findings = [judge_machine(each.machine, knowledge) if each.machine else [] for each in (first, second)]
    return Comparison(
        first=_side(first, second, findings[0], findings[1]),
        second=_side(second, first, findings[1], findings[0]),
        differences=[_row(difference) for difference in found],
        same=_by_weight(name for name, value in first.fingerprint.items() if second.fingerprint.get(name) == value),
    )


def _side(item: ComparedItem, other: ComparedItem, findings: list[Finding], other_findings: list[Finding]) -> Side:
    passed = {each.check for each in other_findings if each.status in ("ok", "info")}
    passed -= {each.check for each in other_findings if each.status in ("warn", "fail")}
    side = Side(name=item.name, host=item.host, time=item.time)
    side.findings = [each for each in findings if each.status in ("warn", "fail") and each.check in passed]
    groups = {name.partition(".")[0] for name in item.fingerprint}
    unseen = (name for name in other.fingerprint if not is_known(name, item.fingerprint))
    side.unknown = _by_weight(name for name in unseen if name.partition(".")[0] not in groups)
    if run := item.run:
        side.command, side.outcome, side.summary = run.command, run.outcome, run.summary
    return side


def _by_weight(names: Iterable[str]) -> list[str]:
    return sorted(set(names) - {SEEN}, key=lambda name: (-aspect_of(name).weight, name))


def _row(difference: Difference) -> ComparisonRow:
    weight = importance(difference)
    return ComparisonRow(
        name=difference.name,
        first=difference.before,
        second=difference.after,
        importance="high" if weight >= MAJOR else "medium" if weight >= NOTABLE else "low",
        why=aspect_of(difference.name).why or None,
    )
