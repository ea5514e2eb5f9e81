"""Decides which trial comes next, and when to stop. That follows from the trials so far and a seed, so it can resume.

Screening only picks a candidate. The proof comes from fresh trials, for each of which a coin decides whether the
switch is on. The priors decide only how many trials are needed: the bound on false verdicts rests on the coin alone.
docs/bisect.md gives the argument.
"""

import functools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stallwart.bisect.records import Conclusion, Phase

DEFAULT_BUDGET = 4 * 3600.0
DEFAULT_MIN_RATE = 0.3
FALSE_VERDICTS = 0.009
"""The most that the chance of naming a useless switch can be, over a whole search."""
_RATES = {0.03: 0.04, 0.1: 0.08, 0.2: 0.1, 0.3: 0.12, 0.5: 0.16, 0.7: 0.12, 0.9: 0.1, 0.995: 0.28}
"""How often the unchanged job may fail, each with its prior weight."""
_REMAINDERS = {0.0: 0.85, 0.1: 0.08, 0.3: 0.07}
"""The share of those failures that a helpful switch may leave."""
_BASELINE_FAILURES = 2
_SCREENED_BETWEEN_BASELINES = 5
_PROMISING, _HOPELESS = 10.0, 0.1
_LOST_STAKE = 0.01
_LEAST_OF_EACH = 3
_NEVER_SEEN_CHANCE, _GONE_CHANCE = 0.015, 0.001

Standing = Literal["open", "promising", "dismissed", "confirmed"]


@dataclass(frozen=True, kw_only=True)
class BisectSettings:
    """The options of a search."""

    command: list[str]
    hang_timeout: float | None = None
    hard_timeout: float | None = None
    """Both as for `run`."""
    budget: float = DEFAULT_BUDGET
    """Seconds that this call may take."""
    min_rate: float = DEFAULT_MIN_RATE
    """The rarest failure to wait for, as a share of the runs."""
    reset: str | None = None
    """A shell command that puts the job back to its start."""


class TrialCounts(NamedTuple):
    """How many trials have failed, and how many have passed."""

    failed: int = 0
    passed: int = 0

    def plus(self, *, failed: bool) -> "TrialCounts":
        return TrialCounts(self.failed + failed, self.passed + (not failed))

    @property
    def trials(self) -> int:
        return self.failed + self.passed


class Belief(NamedTuple):
    """What the trials so far suggest about one switch."""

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


def _log_chance(counts: TrialCounts, rate: float) -> float:
    if rate == 0:
        return -math.inf if counts.failed else 0.0
    return counts.failed * math.log(rate) + counts.passed * math.log1p(-rate)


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


class Move(NamedTuple):
    """The next trial to run."""

    phase: Phase
    switch: str | None = None
    """None runs the command unchanged."""
    candidate: str | None = None
    """The switch that is being confirmed."""


@dataclass
class Confirmation:
    """The sequential test of one candidate. It succeeds when the stake has grown to what is needed."""

    needed: float
    stake: float = 1.0
    switched: TrialCounts = field(default_factory=TrialCounts)
    unchanged: TrialCounts = field(default_factory=TrialCounts)

    @property
    def succeeded(self) -> bool:
        return self.stake >= self.needed and min(self.switched.passed, self.unchanged.failed) >= _LEAST_OF_EACH


class Search:
    """Chooses each trial from the outcomes of the earlier ones."""

    def __init__(
        self,
        seed: int,
        min_rate: float = DEFAULT_MIN_RATE,
        is_narrower: Callable[[str, str], bool] = lambda _one, _other: False,
        are_alike: Callable[[str, str], bool] = lambda _one, _other: False,
    ) -> None:
        self.order: list[str] = []
        """The switches that can apply, the most probable first. It may change between trials."""
        self.baseline = TrialCounts()
        self.passes_in_a_row = 0
        self.counts: dict[str, TrialCounts] = {}
        self.confirmations: dict[str, Confirmation] = {}
        self.passes_needed = passes_to_rule_out(min_rate, _NEVER_SEEN_CHANCE)
        """How often the command must pass before the failure counts as not reproduced."""
        self._passes_needed_once_seen = passes_to_rule_out(min_rate, _GONE_CHANCE)
        self._seed, self._is_narrower, self._are_alike = seed, is_narrower, are_alike
        self._standings: dict[str, Standing] = {}
        self._trials = self._since_baseline = 0

    def standing(self, switch: str) -> Standing:
        return self._standings.get(switch, "open")

    def having(self, standing: Standing) -> list[str]:
        return [switch for switch in self.order if self.standing(switch) == standing]

    def next(self) -> Move | Conclusion:
        if self.having("confirmed"):
            return "cured"
        if not self.baseline.failed and self.baseline.passed >= self.passes_needed:
            return "not_reproduced"
        if self.passes_in_a_row >= self._passes_needed_once_seen:
            return "stopped_failing"
        if self.baseline.failed < _BASELINE_FAILURES:
            return Move("baseline")
        waiting = self.having("open")
        if candidate := self._narrowest(self.having("promising")):
            # First try a narrower cure, which says more, and one of the same family, which changes the meaning.
            waiting = [one for one in waiting if self._is_narrower(one, candidate) or self._are_alike(one, candidate)]
            if candidate in self.confirmations or not waiting:
                heads = random.Random(f"{self._seed}:{self._trials}").random() < 0.5
                return Move("confirm", candidate if heads else None, candidate)
        if not waiting:
            return "nothing_helped"
        return Move("screen", None if self._since_baseline >= _SCREENED_BETWEEN_BASELINES else waiting[0])

    def _narrowest(self, switches: list[str]) -> str | None:
        begun = (switch for switch in switches if switch in self.confirmations)
        narrow = (switch for switch in switches if not any(self._is_narrower(other, switch) for other in switches))
        return next(begun, None) or next(narrow, None)

    def record(self, move: Move, *, failed: bool) -> None:
        self._trials += 1
        if move.candidate:
            self._bet(move.candidate, switched=move.switch is not None, failed=failed)
        if move.switch is None:
            self.baseline = self.baseline.plus(failed=failed)
            self.passes_in_a_row = 0 if failed else self.passes_in_a_row + 1
            self._since_baseline = 0
        else:
            self.counts[move.switch] = self.counts.get(move.switch, TrialCounts()).plus(failed=failed)
            self._since_baseline += 1
        if switch := move.candidate or move.switch:
            self._standings[switch] = self._judge(switch)

    def _bet(self, candidate: str, *, switched: bool, failed: bool) -> None:
        if candidate not in self.confirmations:
            self.confirmations[candidate] = Confirmation(stake_needed(len(self.confirmations) + 1))
        confirmation = self.confirmations[candidate]
        before = belief(self.baseline, self.counts.get(candidate, TrialCounts()))
        confirmation.stake *= payoff(before, switched=switched, failed=failed)
        if switched:
            confirmation.switched = confirmation.switched.plus(failed=failed)
        else:
            confirmation.unchanged = confirmation.unchanged.plus(failed=failed)

    def _judge(self, switch: str) -> Standing:
        counts, confirmation = self.counts.get(switch, TrialCounts()), self.confirmations.get(switch)
        support = belief(self.baseline, counts).support
        if confirmation and confirmation.succeeded:
            return "confirmed"
        if support <= _HOPELESS or (confirmation and confirmation.stake < _LOST_STAKE):
            return "dismissed"
        return "promising" if confirmation or support >= _PROMISING else "open"
