"""Exact tests. None takes the earlier rate as known, so a few failures give little certainty."""

import math

WANTED_CONFIDENCE = 0.95


def at_most(successes: int, trials: int, probability: float) -> float:
    """Return the binomial distribution's lower tail."""
    if successes >= trials or probability <= 0:
        return 1.0 if successes >= 0 else 0.0
    if probability >= 1:
        return 0.0
    logarithms = (
        _log_choose(trials, count) + count * math.log(probability) + (trials - count) * math.log1p(-probability)
        for count in range(successes + 1)
    )
    return min(1.0, sum(map(math.exp, logarithms)))


def so_few_in_time(failures: int, hours: float, later_failures: int, later_hours: float) -> float:
    """Return the chance of no more later failures than these, if they come at random and at an unchanged rate.

    Each of them then falls into the later period in proportion to its length, whatever the rate is.
    """
    share = later_hours / (hours + later_hours) if later_hours > 0 else 0.0
    return at_most(later_failures, failures + later_failures, share)


def so_few_in_starts(failures: int, starts: int, later_failures: int, later_starts: int) -> float:
    """The same for a fault that strikes as a job starts or not at all: Fisher's exact test."""
    all_failures = failures + later_failures
    logarithms = (
        _log_choose(later_starts, count)
        + _log_choose(starts, all_failures - count)
        - _log_choose(starts + later_starts, all_failures)
        for count in range(max(0, all_failures - starts), later_failures + 1)
    )
    return min(1.0, sum(map(math.exp, logarithms)))


def clean_hours_needed(failures: int, hours: float) -> float:
    return hours * (math.pow(1 - WANTED_CONFIDENCE, -1 / failures) - 1)


def clean_starts_needed(failures: int, starts: int) -> int:
    chance, clean = 1.0, 0
    while chance > 1 - WANTED_CONFIDENCE:
        clean += 1
        chance *= 1 - failures / (starts + clean)
    return clean


def _log_choose(total: int, chosen: int) -> float:
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
