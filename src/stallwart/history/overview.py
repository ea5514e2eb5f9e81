"""What `stallwart history` lists: the runs, the changes between them, and whether those have helped."""

import time

from msgspec import Struct

from stallwart.diagnose.history.events import FAMILIES
from stallwart.diagnose.history.rates import Trend, trend_of
from stallwart.errors import UserError
from stallwart.evidence.history import Change
from stallwart.history.changes import changes_on
from stallwart.history.hosts import this_host
from stallwart.history.recall import RECENT_SECONDS, is_past_run, past_run
from stallwart.history.records import RunRecord
from stallwart.history.store import Reading


class Overview(Struct, kw_only=True):
    schema: int = 1
    runs: list[RunRecord]
    """The oldest first."""
    left_out: int
    """How many more jobs there are."""
    changes: dict[str, list[Change]]
    """By host, since the first of these runs."""
    trends: list[Trend]
    """This host's first, and then those that failed last."""
    trouble: str | None


def overview(reading: Reading, *, last: int | None, host: str | None) -> Overview:
    """`last` counts jobs, of which some have a record on each host. None: all, with the trials of `bisect`."""
    records = [record for record in reading.records if host in (None, record.host)]
    if reading.records and not records:
        raise UserError(f"--host {host}: the history knows no host of that name")
    listed = [record for record in records if last is None or record.kind != "trial"]
    jobs = list(dict.fromkeys(record.job for record in listed))
    shown = set(jobs[-last:] if last else jobs)
    runs = [record.outline() for record in listed if record.job in shown]
    by_host: dict[str, list[RunRecord]] = {}
    for record in records:
        by_host.setdefault(record.host or "", []).append(record)
    changes = {name: changes_on(name, own) for name, own in by_host.items()}
    trends = [trend for name, own in by_host.items() for trend in _trends(name, own, changes[name])]
    recent = {name: [each for each in own if each.time >= runs[0].began_at] for name, own in changes.items() if runs}
    return Overview(
        runs=runs,
        left_out=len(jobs) - len(shown),
        changes={name: own for name, own in recent.items() if own},
        trends=sorted(trends, key=lambda trend: (trend.host != this_host(), -trend.last_failed_at)),
        trouble=reading.trouble,
    )


def _trends(host: str, records: list[RunRecord], changes: list[Change]) -> list[Trend]:
    """Look as far back from the last failure as its diagnosis did, so that the rate stays what it was."""
    last_failed_at = max((failure.time for record in records for failure in record.failures), default=0)
    if max([last_failed_at, *(change.time for change in changes)]) < time.time() - RECENT_SECONDS:
        return []
    runs = [past_run(each) for each in records if is_past_run(each) and each.began_at > last_failed_at - RECENT_SECONDS]
    return [trend for family in FAMILIES if (trend := trend_of(host, family, runs, changes))]
