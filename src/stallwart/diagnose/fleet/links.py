"""What the tests so far say of each link and each node, and which pairs to test next."""

import shlex
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from stallwart.evidence.fleet import Backend, Fleet, FleetNode, Pair, PairTest, can_test
from stallwart.util.hostlist import host_list

Fault = Literal["broken", "flaky", "slow"]
FAULTS: tuple[Fault, ...] = ("broken", "flaky", "slow")
"""The worst first. A flaky link failed one test and passed another."""
SLOW_SHARE = {"nccl": 0.6, "gloo": 1 / 3}
"""Gloo's rate also swings with the load on the CPU."""
_FOLLOW_UPS = 4
_ENOUGH = 3
"""Failures with good nodes, or rounds without any pass. Each further one would cost a deadline and show nothing new."""


def pair_of(first: str, second: str) -> Pair:
    return (first, second) if first < second else (second, first)


class LinkResults:
    """The tests so far by link, and which links and nodes they show to be good or bad."""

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
        self.passed: dict[str, set[str]] = defaultdict(set)
        """The partners with which a node passed at the usual rate."""
        self.failed: dict[str, set[str]] = defaultdict(set)
        for pair, tests in self.tests.items():
            if any(test.outcome != "ok" for test in tests):
                self.faults[pair] = "flaky" if pair in self.rates else "broken"
            elif self.rates[pair] < least:
                self.faults[pair] = "slow"
            for host, partner in (pair, pair[::-1]):
                (self.failed if pair in self.faults else self.passed)[host].add(partner)
        self.good = set(self.passed)

    def failed_partners(self, host: str) -> set[str]:
        """Return the good nodes with which this one failed, unless it is good itself."""
        return set() if host in self.good else self.failed.get(host, set()) & self.good

    def is_bad(self, host: str) -> bool:
        """With only one such partner, the link between the two would explain it as well."""
        return len(self.failed_partners(host)) > 1

    def groups(self) -> list[set[str]]:
        """Return the groups of good nodes that working links connect."""
        groups, unseen = [], set(self.good)
        for start in sorted(self.good):
            group, reached = set(), {start} & unseen
            while reached:
                group |= reached
                unseen -= reached
                reached = {partner for host in reached for partner in self.passed[host]} & unseen
            groups += [group] if group else []
        return groups


def choose_backend(nodes: list[FleetNode]) -> Backend:
    return "nccl" if sum(can_test(node, "nccl") for node in nodes) > 1 else "gloo"


def most_rounds(fleet: Fleet, rounds: int) -> int:
    return min(rounds, len(fleet.nodes)) + _FOLLOW_UPS


def pairs_for(number: int, fleet: Fleet, rounds: int) -> list[Pair]:
    """Return the pairs of this round, from 0, given the tests so far. No node is in two of them."""
    nodes = [node for node in fleet.nodes if can_test(node, fleet.backend)]
    hosts, links = [node.host for node in nodes], LinkResults(fleet)
    if len(hosts) < 2 or (number >= _ENOUGH and links.faults and not links.good):
        return []
    out = {node.host for node in nodes if node.lost or len(links.failed_partners(node.host)) >= _ENOUGH}
    if number < min(rounds, len(hosts) - 1 + len(hosts) % 2):
        return [pair for pair in _round_robin(hosts, number) if out.isdisjoint(pair)]
    return _follow_up([host for host in hosts if host not in out], links)


def _round_robin(hosts: list[str], number: int) -> list[Pair]:
    """The first two rounds pair neighbours, as a job's ring does. The others mix near and far nodes."""
    slots = len(hosts) - 1 + len(hosts) % 2
    total = [0, 1, *sorted(range(2, slots), key=lambda total: total * 0.618 % 1)][number]
    spare = hosts[: len(hosts) - slots]
    # Slots 0, 1, -1, 2, -2... make the sum of two neighbours 1 and 0 in turn.
    placed = {
        (place + 1) // 2 * (1 if place % 2 else -1) % slots: host for place, host in enumerate(hosts[len(spare) :])
    }
    pairs = []
    for slot, host in placed.items():
        if slot < (facing := (total - slot) % slots):
            pairs.append(pair_of(host, placed[facing]))
        elif slot == facing and spare:
            pairs.append(pair_of(host, spare[0]))
    return pairs


def _follow_up(hosts: list[str], links: LinkResults) -> list[Pair]:
    pairs, free = [], dict.fromkeys(hosts)
    partners = [host for host in hosts if host in links.good]
    for suspect in (host for host in hosts if host not in links.good):
        if partner := next((host for host in partners if pair_of(suspect, host) not in links.tests), None):
            pairs.append(pair_of(suspect, partner))
            partners.remove(partner)
            del free[suspect], free[partner]
    for pair, fault in links.faults.items():  # once more, with less beside it, to see whether it lasts
        explained = fault != "slow" and any(map(links.is_bad, pair))
        if len(links.tests[pair]) == 1 and not explained and all(host in free for host in pair):
            pairs.append(pair)
            del free[pair[0]], free[pair[1]]
    return pairs


def how_to_exclude(hosts: Iterable[str]) -> str:
    return f"Meanwhile, under Slurm, submit with `--exclude={shlex.quote(host_list(hosts))}`."


def rate(gigabytes_per_second: float) -> str:
    return f"{gigabytes_per_second:.2g}" if gigabytes_per_second < 10 else f"{gigabytes_per_second:.0f}"
