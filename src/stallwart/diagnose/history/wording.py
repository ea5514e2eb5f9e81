"""Puts dates, changes and trends into words."""

import math
import time
from collections.abc import Iterable

from stallwart.diagnose.history.aspects import describe, importance
from stallwart.diagnose.history.rates import WANTED_CONFIDENCE, Period, Trend
from stallwart.evidence.history import HostChange
from stallwart.util.text import count, duration

_MONTHS = "January February March April May June July August September October November December"
_MOST_LISTED = 3


class Calendar:
    """Words dates in the run's time zone, with only as much detail as is needed."""

    def __init__(self, now: float, utc_offset: int) -> None:
        self._offset = utc_offset
        self._today = self._local(now)

    def _local(self, moment: float) -> time.struct_time:
        return time.gmtime(min(max(moment + self._offset, 0), 1 << 34))

    def day(self, moment: float) -> str:
        then = self._local(moment)
        day = f"{then.tm_mday} {_MONTHS.split()[then.tm_mon - 1]}"
        if then.tm_year != self._today.tm_year:
            return f"{day} {then.tm_year}"
        return f"{day} at {then.tm_hour:02}:{then.tm_min:02}" if then.tm_yday == self._today.tm_yday else day


def listed(clauses: Iterable[str], most: int = _MOST_LISTED) -> str:
    distinct = list(dict.fromkeys(clauses))
    shown = distinct if len(distinct) <= most + 1 else [*distinct[:most], f"{len(distinct) - most} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def program_name(program: str) -> str:
    return program.rpartition(" ")[0] or "a job"


def percent(share: float) -> str:
    """Round down: 94.6% is not yet 95%."""
    return "over 99%" if share > 0.995 else f"{math.floor(100 * share + 1e-6)}%"


def describe_changes(changes: list[HostChange]) -> str:
    differences = sorted((each for change in changes for each in change.differences), key=importance, reverse=True)
    return listed([f'"{change.note}"' for change in changes if change.note] + list(map(describe, differences)))


def describe_period(period: Period, trend: Trend) -> str:
    failures = count(period.failures, trend.family) if period.failures else f"no {trend.family}"
    if trend.unit == "starts":
        return f"{failures} in {count(period.exposure, 'start')}"
    if not period.exposure and not period.failures:
        return "no such job has run"
    rate = f", one every {duration(3600 * period.exposure / period.failures)}" if period.failures > 1 else ""
    return f"{failures} in {duration(3600 * period.exposure)} of work{rate}"


def verdict(trend: Trend) -> str:
    if trend.needed is None:
        if trend.confidence >= WANTED_CONFIDENCE:
            return f"It has failed again, but it is {percent(trend.confidence)} sure that this has become rarer."
        return "It is not fixed, nor shown to be rarer."
    if not trend.needed:
        return f"It is {percent(trend.confidence)} sure that this is fixed."
    caution = " One failure says little of the rate, hence so much." if trend.before.failures == 1 else ""
    if trend.since is None or not trend.since.exposure:
        opening = "From here" if trend.since else "After a fix"
        return f"{opening}, {_clean(trend, '')} would make it 95% sure that this is fixed.{caution}"
    return (
        f"Too early to tell: it is {percent(trend.confidence)} sure that this is fixed, "
        f"and {_clean(trend, 'more ')} would make it 95%.{caution}"
    )


def _clean(trend: Trend, more: str) -> str:
    needed = trend.needed or 0
    if trend.unit == "starts":
        return count(needed, f"{more}clean start")
    scale, unit = (1, "hour") if needed > 2 else (60, "minute") if needed > 2 / 60 else (3600, "second")
    return count(math.ceil(needed * scale), f"{more}clean {unit}")
