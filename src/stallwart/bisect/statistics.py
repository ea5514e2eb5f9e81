"""The statistics of a search. docs/bisect.md gives the argument.

The priors here decide only how many trials are needed. The bound on false verdicts rests on the coin alone.
"""

import functools
import math
from typing import NamedTuple

FALSE_VERDICTS = 0.009
"""The most that the chance of naming a useless switch can be, over a whole search."""
_RATES = {0.03: 0.04, 0.1: 0.08, 0.2: 0.1, 0.3: 0.12, 0.5: 0.16, 0.7: 0.12, 0.9: 0.1, 0.995: 0.28}
"""How often the unchanged job may fail, each with its prior weight."""
_REMAINDERS = {0.0: 0.85, 0.1: 0.08, 0.3: 0.07}
"""The share of those failures that a helpful switch may leave."""


class TrialCounts(NamedTuple):
    failed: int = 0
    passed: int = 0

    def plus(self, *, failed: bool) -> "TrialCounts":
        return TrialCounts(self.failed + failed, self.passed + (not failed))

    @property
    def trials(self) -> int:
        return self.failed + self.passed


class Belief(NamedTuple):
    support: float
    """How much better "the switch helps" explains the trials than "it changes nothing" does."""
    baseline_rate: float
    switch_rate: float
    """The failure rates to expect if it helps."""


@functools.lru_cache(maxsize=1 << 16)
def belief(baseline: TrialCounts, switch: TrialCounts) -> Belief:
    useless, helpful = [], []
    for rate, weight in _RATES.items():
        fit = math.log(weight) + _log_chance(baseline, rate)
        useless.append(fit + _log_chance(switch, rate))
        for remainder, share in _REMAINDERS.items():
            helpful.append((fit + math.log(share) + _log_chance(switch, rate * remainder), rate, rate * remainder))
    best = max(fit for fit, _, _ in helpful)
    weights = [(math.exp(fit - best), rate, reduced) for fit, rate, reduced in helpful]
    total = sum(weight for weight, _, _ in weights)
    return Belief(
        support=total / max(sum(math.exp(min(fit - best, 700)) for fit in useless), 1e-300),
        baseline_rate=sum(weight * rate for weight, rate, _ in weights) / total,
        switch_rate=sum(weight * reduced for weight, _, reduced in weights) / total,
    )


def _log_chance(tally: TrialCounts, rate: float) -> float:
    if rate == 0:
        return -math.inf if tally.failed else 0.0
    return tally.failed * math.log(rate) + tally.passed * math.log1p(-rate)


def payoff(before: Belief, *, switched: bool, failed: bool) -> float:
    """Bet, from a trial's outcome, on which way its coin fell. Return what becomes of a stake of 1.

    For either outcome, the payoffs of the two sides average 1. So if the switch changes nothing the bet is fair,
    however the failure rate drifts, and a stake grows N-fold with a chance of at most 1/N, whenever one stops.
    """
    without, within = (rate if failed else 1 - rate for rate in (before.baseline_rate, before.switch_rate))
    return 2 * (within if switched else without) / (within + without)


def stake_needed(attempt: int) -> float:
    """The first confirmation may use half of the allowance, the second a sixth, and so on: they add up to all of it."""
    return attempt * (attempt + 1) / FALSE_VERDICTS


def passes_to_rule_out(rate: float, chance: float) -> int:
    """Return how many passes in a row a job that fails at this rate shows with no more than this chance."""
    return math.ceil(math.log(chance) / math.log1p(-rate))


def highest_rate(passes: int) -> float:
    """Return the highest failure rate that so many passes in a row leave open, at 95% confidence."""
    return 1 - math.pow(0.05, 1 / passes)
