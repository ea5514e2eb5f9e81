"""What the tests so far say of each link and each node."""

from collections import defaultdict
from typing import Literal

from stallwart.evidence.fleet import Fleet, Pair, PairTest

Fault = Literal["broken", "flaky", "slow"]
FAULTS: tuple[Fault, ...] = ("broken", "flaky", "slow")
"""The worst first. A flaky link failed one test and passed another."""
SLOW_SHARE = {"nccl": 0.6, "gloo": 1 / 3}
"""Gloo's rate also swings with the load on the CPU."""


def pair_of(first: str, second: str) -> Pair:
    return (first, second) if first < second else (second, first)


class Links:
    def __init__(self, fleet: Fleet) -> None:
        self.tests: dict[Pair, list[PairTest]] = {}
        self.rates: dict[Pair, float] = {}
        """The best of each link, since other traffic can only slow a test."""
        for test in fleet.tests:
            pair = pair_of(*test.hosts)
            if test.outcome != "skipped":
                self.tests.setdefault(pair, []).append(test)
            if test.outcome == "ok":
                self.rates[pair] = max(self.rates.get(pair, 0), test.gigabytes_per_second or 0)
        # Not the median: one slow node of three has two of the three links.
        self.usual_rate = sorted(self.rates.values())[len(self.rates) * 3 // 4] if self.rates else 0
        least = self.usual_rate * SLOW_SHARE[fleet.backend or "gloo"]
        self.faults: dict[Pair, Fault] = {}
        self.sound: dict[str, set[str]] = defaultdict(set)
        """The partners with which a node passed at the usual rate."""
        self.failed: dict[str, set[str]] = defaultdict(set)
        for pair, tests in self.tests.items():
            if any(test.outcome != "ok" for test in tests):
                self.faults[pair] = "flaky" if pair in self.rates else "broken"
            elif self.rates[pair] < least:
                self.faults[pair] = "slow"
            for host, partner in (pair, pair[::-1]):
                (self.failed if pair in self.faults else self.sound)[host].add(partner)
        self.good = set(self.sound)

    def witnesses(self, host: str) -> set[str]:
        """Return the good nodes with which this one failed, unless it is good itself."""
        return set() if host in self.good else self.failed.get(host, set()) & self.good

    def is_bad(self, host: str) -> bool:
        """With one witness, the link between the two would explain it as well."""
        return len(self.witnesses(host)) > 1

    def islands(self) -> list[set[str]]:
        """Return the groups of good nodes that sound links hold together."""
        islands, unseen = [], set(self.good)
        for start in sorted(self.good):
            island, reached = set(), {start} & unseen
            while reached:
                island |= reached
                unseen -= reached
                reached = {partner for host in reached for partner in self.sound[host]} & unseen
            islands += [island] if island else []
        return islands
