"""Chooses the pairs of each round: first a survey, and then whatever tells a bad node from a bad link."""

from stallwart.diagnose.fleet.links import Links, pair_of
from stallwart.evidence.fleet import Backend, Fleet, Node, Pair, can_test

_FOLLOW_UPS = 4
_ENOUGH = 3
"""Failures with good nodes, or rounds without any pass. Each further one would cost a deadline and show nothing new."""


def choose_backend(nodes: list[Node]) -> Backend:
    return "nccl" if sum(can_test(node, "nccl") for node in nodes) > 1 else "gloo"


def most_rounds(fleet: Fleet, survey: int) -> int:
    return min(survey, len(fleet.nodes)) + _FOLLOW_UPS


def pairs_for(number: int, fleet: Fleet, survey: int) -> list[Pair]:
    """Return the pairs of this round, from 0, given the tests so far. No node is in two of them."""
    nodes = [node for node in fleet.nodes if can_test(node, fleet.backend)]
    hosts, links = [node.host for node in nodes], Links(fleet)
    if len(hosts) < 2 or (number >= _ENOUGH and links.faults and not links.good):
        return []
    out = {node.host for node in nodes if node.lost or len(links.witnesses(node.host)) >= _ENOUGH}
    if number < min(survey, len(hosts) - 1 + len(hosts) % 2):
        return [pair for pair in _survey(hosts, number) if out.isdisjoint(pair)]
    return _follow_up([host for host in hosts if host not in out], links)


def _survey(hosts: list[str], number: int) -> list[Pair]:
    """A tournament whose first two rounds pair neighbours, as a job's ring does. The others reach far and near."""
    seats = len(hosts) - 1 + len(hosts) % 2
    total = [0, 1, *sorted(range(2, seats), key=lambda total: total * 0.618 % 1)][number]
    spare = hosts[: len(hosts) - seats]
    # Seats 0, 1, -1, 2, -2... make the sum of two neighbours 1 and 0 in turn.
    seated = {
        (place + 1) // 2 * (1 if place % 2 else -1) % seats: host for place, host in enumerate(hosts[len(spare) :])
    }
    pairs = []
    for seat, host in seated.items():
        if seat < (facing := (total - seat) % seats):
            pairs.append(pair_of(host, seated[facing]))
        elif seat == facing and spare:
            pairs.append(pair_of(host, spare[0]))
    return pairs


def _follow_up(hosts: list[str], links: Links) -> list[Pair]:
    pairs, free = [], dict.fromkeys(hosts)
    helpers = [host for host in hosts if host in links.good]
    for suspect in (host for host in hosts if host not in links.good):
        if helper := next((host for host in helpers if pair_of(suspect, host) not in links.tests), None):
            pairs.append(pair_of(suspect, helper))
            helpers.remove(helper)
            del free[suspect], free[helper]
    for pair, fault in links.faults.items():  # once more, with less beside it, to see whether it lasts
        explained = fault != "slow" and any(map(links.is_bad, pair))
        if len(links.tests[pair]) == 1 and not explained and all(host in free for host in pair):
            pairs.append(pair)
            del free[pair[0]], free[pair[1]]
    return pairs
