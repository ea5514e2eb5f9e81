"""Simulates `stallwart bisect` on jobs with known failure rates: its errors, and the trials that it needs.

python -m benchmarks.bisect_trials [--searches N] [--switches K]
"""

import argparse
import math
import random
import statistics

from stallwart.bisect.search import Move, Search

USELESS = {
    **{f"fails {rate:.0%}": (lambda trial, rate=rate: rate) for rate in (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)},
    "heals: 100% falling to 10%": lambda trial: max(0.1, 1 - trial / 20),
    "stops failing after trial 6": lambda trial: float(trial < 6),
    "bursts of 5 trials": lambda trial: float(trial // 5 % 2 == 0),
    "every other trial": lambda trial: float(trial % 2 == 0),
    "swings slowly": lambda trial: 0.5 + 0.45 * math.cos(trial / 8),
}
"""Failure rates, by the number of the trial, that no switch changes."""


def simulate(seed, rate_at, switches=9, remainder=None):
    """Return the switch that the search names, the true cure, and the trials used. `remainder` None: no cure."""
    chance = random.Random(seed)
    search = Search(seed)
    search.order = [f"switch {number}" for number in range(switches)]
    cure = None if remainder is None else chance.choice(search.order)
    trials = 0
    while isinstance(move := search.next(), Move):
        rate = rate_at(trials) * (remainder if cure and move.switch == cure else 1)
        search.record(move, failed=chance.random() < rate)
        trials += 1
    return next(iter(search.having("confirmed")), None), cure, trials


def row(name, results):
    found = statistics.mean(cure is not None and named == cure for named, cure, _ in results)
    false = statistics.mean(named not in (None, cure) for named, cure, _ in results)
    trials = sorted(count for _, _, count in results)
    median, most = trials[len(trials) // 2], trials[len(trials) * 95 // 100]
    print(f"{name:32} found {found:6.1%}   false {false:5.2%}   trials: median {median:3}, 95% within {most:3}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=10_000)
    parser.add_argument("--switches", type=int, default=9)
    options = parser.parse_args()
    seeds = range(options.searches)
    print("No switch helps")
    for name, rate_at in USELESS.items():
        row(name, [simulate(seed, rate_at, options.switches) for seed in seeds])
    print("One switch, at a random place in the order, helps")
    for rate, remainder in [*((rate, 0) for rate in (1, 0.9, 0.7, 0.5, 0.3, 0.2, 0.1)), (1, 0.1), (0.5, 0.2)]:
        results = [simulate(seed, lambda _, rate=rate: rate, options.switches, remainder) for seed in seeds]
        row(f"fails {rate:.0%}, with it {rate * remainder:.0%}", results)


if __name__ == "__main__":
    main()
