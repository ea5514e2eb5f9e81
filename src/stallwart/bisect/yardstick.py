"""Measures a trial against those of the unchanged command: has it run long enough, and did it do its work?"""

import re
import statistics
from collections.abc import Sequence

from stallwart.bisect.records import Failure, Outcome, Reach, Trial

_UNITS = {"steps": 1, "printed_steps": 2, "repeated_lines": 3}
"""The measures of work, the best first, each with the least count that means anything."""
_MARGINS = (10, 5, 3)
"""How many times the usual failure point a trial must reach, after one failure, two, and more."""
_BEYOND_LATEST, _LEAST_MORE_STEPS, _LEAST_SECONDS = 1.5, 20, 3.0
_MOST_SLOWDOWN = 20
_VARYING = re.compile(r"0x[0-9a-f]+|/\S+|\d+")


class Yardstick:
    def __init__(self, baselines: list[Trial], hang_timeout: float) -> None:
        self._failed = [trial for trial in baselines if trial.failure]
        self._passed = [trial for trial in baselines if trial.outcome == "passed"]
        self._hang_shows_after = 2 * hang_timeout + 10

    def has_outlasted(self, reach: Reach, elapsed: float) -> bool:
        """Say whether a running trial is well beyond the usual failure point."""
        if not self._failed or elapsed < _LEAST_SECONDS:
            return False
        unit = _unit(reach, self._failed)
        if unit is None or (unit == "repeated_lines" and elapsed - reach.seconds > self._hang_shows_after):
            # Only the supervisor's silence says that it does not hang.
            return elapsed >= self._time_goal() + self._hang_shows_after
        points = _counts(self._failed, unit)
        if getattr(reach, unit) < max(self._goal(points), max(points) + _LEAST_MORE_STEPS):
            return False
        # Some failures come with time, not with steps.
        if unit == "repeated_lines":
            return reach.seconds >= self._goal([trial.reach.seconds for trial in self._failed])
        return reach.seconds_in_steps >= 2 * statistics.median(trial.reach.seconds_in_steps for trial in self._failed)

    def is_too_slow(self, elapsed: float) -> bool:
        return bool(self._failed) and elapsed > _MOST_SLOWDOWN * self._time_goal() + self._hang_shows_after

    def _time_goal(self) -> float:
        return self._goal([trial.seconds for trial in self._failed])

    def _goal(self, points: Sequence[float]) -> float:
        margin = _MARGINS[min(len(points), len(_MARGINS)) - 1]
        return max(margin * statistics.median(points), _BEYOND_LATEST * max(points))

    def judge_finished(self, reach: Reach) -> Outcome:
        """A job that exits with 0 before the failure point, or with under half of its work done, has shown nothing."""
        for trials, share in ((self._failed, 1.0), (self._passed, 0.5)):
            if trials and (unit := _unit(reach, trials)):
                usual = statistics.median_low(_counts(trials, unit))
                least = usual * (0.5 if unit == "repeated_lines" else share)
                if usual >= _UNITS[unit] and getattr(reach, unit) < least:
                    return "ended_early"
        return "passed"

    def judge_failure(self, failure: Failure) -> Outcome:
        known = {_kind(trial.failure) for trial in self._failed if trial.failure}
        return "failed" if _kind(failure) in known else "failed_otherwise"


def _counts(trials: list[Trial], unit: str) -> list[int]:
    return [getattr(trial.reach, unit) for trial in trials]


def _unit(reach: Reach, trials: list[Trial]) -> str | None:
    shown = (unit for unit, least in _UNITS.items() if max(getattr(reach, unit), *_counts(trials, unit)) >= least)
    return next(shown, None)


def _kind(failure: Failure) -> tuple[str | None, str]:
    """The place is no part of it: random failures move, and so do CUDA errors under blocking launches."""
    if failure.symptom is None:
        return None, failure.headline
    return failure.symptom, _VARYING.sub("", failure.headline) if failure.symptom == "exception" else ""
