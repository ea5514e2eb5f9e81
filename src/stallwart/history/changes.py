"""Finds when a host changed, from one fingerprint to the next and from the user's notes."""

from stallwart.diagnose.history.aspects import NOTABLE, aspect_of, importance
from stallwart.evidence.history import Change, Fingerprint
from stallwart.history.differences import differences, is_known
from stallwart.history.records import RunRecord


def changes_on(host: str | None, records: list[RunRecord]) -> list[Change]:
    """Packages and settings are compared within each program: to alternate between two projects changes nothing."""
    changes = []
    latest: dict[str | None, Fingerprint] = {}
    for record in sorted((each for each in records if each.host == host), key=lambda each: each.began_at):
        if record.kind == "note":
            changes.append(Change(time=record.began_at, note=record.summary))
        if record.kind not in ("run", "attach", "stress"):
            continue
        for program, part in _parts(record).items():
            known = latest.get(program, {})
            if part == known:
                continue
            found = [each for each in differences(known, part, same_host=True) if importance(each) >= NOTABLE]
            changes += [Change(time=record.began_at, differences=found, program=program)] if found else []
            latest[program] = {name: value for name, value in known.items() if not is_known(name, part)} | part
    return changes


def _parts(record: RunRecord) -> dict[str | None, Fingerprint]:
    machine: Fingerprint = {}
    own: Fingerprint = {}
    for name, value in record.fingerprint.items():
        scope = aspect_of(name).scope
        if scope in ("machine", "program"):
            (machine if scope == "machine" else own)[name] = value
    return {None: machine, record.program: own} if record.program else {None: machine}
