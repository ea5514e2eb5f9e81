"""Rules for the all-reduces in pairs: a bad node, a bad link, or two that cannot be told apart."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stallwart.diagnose.fleet.links import FAULTS, Fault, LinkResults, how_to_exclude, pair_of, rate
from stallwart.diagnose.machine.active_checks import VERBS
from stallwart.diagnose.machine.facts import listed
from stallwart.diagnosis import Citation
from stallwart.evidence.fleet import Fleet, Pair, can_test
from stallwart.findings import Check, Finding
from stallwart.util.hostlist import brief_hosts, host_order
from stallwart.util.text import shorten

_MOST_LINKS = 6
_PATH = "Check the routes, firewall rules and switch ports between them."


def check_all_reduces(fleet: Fleet) -> Iterator[Finding]:
    if fleet.backend is None:
        return
    links = LinkResults(fleet)
    yield from _left_out(fleet)
    if links.good:
        yield _passed(fleet, links)
    bad = [host for host in sorted(links.failed, key=host_order) if links.is_bad(host)]
    yield from (_bad_node(host, links) for host in bad)
    unexplained = [pair for pair in links.faults if not any(map(links.is_bad, pair))]
    yield from _bad_links([pair for pair in unexplained if links.good.issuperset(pair)], links)
    if undecided := [pair for pair in unexplained if not links.good.issuperset(pair)]:
        yield _undecided(undecided, links)
    yield from _untested(fleet, links)


def _named(pair: Pair) -> str:
    return " and ".join(sorted(pair, key=host_order))


def _left_out(fleet: Fleet) -> Iterator[Finding]:
    groups: dict[tuple[str, bool, bool], list[str]] = {}
    for node in fleet.nodes:
        usable = can_test(node, fleet.backend)
        if node.readiness and (node.readiness.reason or not usable):
            reason = node.readiness.reason or "PyTorch has no GPU there"
            groups.setdefault((reason, node.readiness.broken, usable), []).append(node.host)
    for (reason, broken, usable), hosts in groups.items():
        remedy = "Name the job's Python with `--python`."
        if broken or "in use" in reason:
            remedy = "Run `stallwart doctor --active` there." if broken else "Wait until it is idle, or pass `--force`."
        yield Check("active.nodes").finding(
            "fail" if broken else "unknown",
            f"The tests left out {'GPUs of ' * usable}{brief_hosts(hosts)}: {reason}.",
            remedy=remedy,
            details={"hosts": hosts},
        )


def _passed(fleet: Fleet, links: LinkResults) -> Finding:
    rates = [value for pair, value in links.rates.items() if pair not in links.faults]
    span = " to ".join(dict.fromkeys(map(rate, (min(rates), max(rates)))))
    limits = ["Gloo used the CPUs and TCP, so NCCL and RDMA were not tested."] if fleet.backend == "gloo" else []
    limits += ["With no other link to compare it with, a slow one would not show."] if len(links.rates) == 1 else []
    return Check("active.nodes").ok(
        f"The all-reduce is right on {len(rates)} link{'s' * (len(rates) > 1)} of {brief_hosts(links.good)}, "
        f"at {span} GB/s with {'NCCL' if fleet.backend == 'nccl' else 'Gloo'}.",
        why=" ".join(limits) or None,
        details={"hosts": sorted(links.good, key=host_order), "backend": fleet.backend, "tests": fleet.tests},
    )


def _worst(pairs: list[Pair], links: LinkResults) -> Fault:
    return min((links.faults[pair] for pair in pairs), key=FAULTS.index)


def _symptom(pairs: list[Pair], links: LinkResults) -> str:
    """Return what the all-reduce does on these links, such as "hangs"."""
    outcomes = {test.outcome for pair in pairs for test in links.tests[pair]}
    faults = {links.faults[pair] for pair in pairs}
    words = [verb for outcome, verb in VERBS.items() if outcome in outcomes]
    words = [f"sometimes {' or '.join(words)}"] if _worst(pairs, links) == "flaky" else words
    if "slow" in faults:
        best = max(links.rates[pair] for pair in pairs if links.faults[pair] == "slow")
        words.append(f"is slow ({rate(best)} GB/s at best, where {rate(links.usual_rate)} is usual)")
    return " or ".join(words)


def _finding(check: Check, pairs: list[Pair], links: LinkResults, summary: str, **words: Any) -> Finding:
    tests = [test for pair in pairs for test in links.tests[pair]]
    fault = _worst(pairs, links)
    failed = fault == "broken" or any(test.outcome == "wrong" for test in tests)
    notes = (
        (_named(test.hosts), shorten(test.detail or f"right, at {rate(test.gigabytes_per_second or 0)} GB/s", 400))
        for test in tests
    )
    evidence = [Citation(source=source, text=text) for source, text in dict.fromkeys(notes)]
    details = {"hosts": [], "links": pairs, "fault": fault, "tests": tests} | words.pop("details", {})
    return check.finding("fail" if failed else "warn", summary, evidence=evidence, details=details, **words)


def _bad_node(host: str, links: LinkResults) -> Finding:
    partners = links.failed_partners(host)
    pairs = [pair_of(host, other) for other in sorted(partners, key=host_order)]
    only_network = all(test.outcome in ("ok", "hung") for pair in pairs for test in links.tests[pair])
    return _finding(
        Check("active.bad_node", "network.fabric" if only_network else None),
        pairs,
        links,
        f"{host} is at fault: its all-reduce {_symptom(pairs, links)} with {brief_hosts(partners)}, "
        "which pass with other nodes.",
        why="The fault is in the node, its settings, its cable or its switch port.",
        remedy=f"Run `stallwart doctor --active` on {host} to test its own GPUs. If they pass and it does not differ "
        f"from the rest, check its network. {how_to_exclude([host])}",
        details={"hosts": [host]},
    )


def _bad_links(pairs: list[Pair], links: LinkResults) -> Iterator[Finding]:
    """Both ends of each are good nodes."""
    check = Check("active.bad_link", "network.fabric")
    groups = links.groups()
    home = {host: number for number, group in enumerate(groups) for host in group}
    across = [pair for pair in pairs if home[pair[0]] != home[pair[1]]]
    if len(across) > 1:
        names = listed(
            f"({brief_hosts(groups[number])})" for number in sorted({home[host] for pair in across for host in pair})
        )
        symptom = _symptom(across, links)
        summary = f"The nodes fall into groups: {names}. The all-reduce passes within each, and {symptom} between."
        remedy = "Check the links between the groups' switches, and their subnets and routes."
        yield _finding(check, across, links, summary, remedy=remedy)
        pairs = [pair for pair in pairs if home[pair[0]] == home[pair[1]]]
    for fault in FAULTS:
        alike = [pair for pair in pairs if links.faults[pair] == fault]
        if len(alike) > _MOST_LINKS:
            host, count = Counter(host for pair in alike for host in pair).most_common(1)[0]
            summary = f"The all-reduce {_symptom(alike, links)} on {len(alike)} links between nodes that pass with "
            summary += f"others; {count} of them end at {host}." if count > 2 else "others."
            yield _finding(check, alike, links, summary, remedy=_PATH)
            continue
        for pair in alike:
            summary = f"The link between {_named(pair)} is at fault: their all-reduce {_symptom([pair], links)}"
            yield _finding(check, [pair], links, f"{summary}, and each passes with another node.", remedy=_PATH)


def _undecided(pairs: list[Pair], links: LinkResults) -> Finding:
    hosts = sorted({host for pair in pairs for host in pair} - links.good, key=host_order)
    symptom, remedy = _symptom(pairs, links), "Run it again with two more nodes that are known to work."
    if len(pairs) == 1:
        summary = f"The all-reduce between {_named(pairs[0])} {symptom}."
        why = f"These tests cannot tell whether {', '.join(hosts)} or the link between the two is at fault."
    elif links.good:
        summary = f"The all-reduce {symptom} in every pair with {brief_hosts(hosts)}."
        why = "Too few of these pairs had a good node to tell the nodes from their links."
    else:
        summary = f"The all-reduce {symptom} in every pair that was tested."
        why = "With no good node to compare with, none can be blamed. The cause is probably one that they share."
        remedy = "Check NCCL_SOCKET_IFNAME, and that no firewall closes the ports between the nodes."
    details = {"suspects": hosts}
    return _finding(Check("active.undecided"), pairs, links, summary, why=why, remedy=remedy, details=details)


def _untested(fleet: Fleet, links: LinkResults) -> Iterator[Finding]:
    check = Check("active.untested")
    hosts = [node.host for node in fleet.nodes]
    total = len(hosts) * (len(hosts) - 1) // 2
    left = total - len(links.tests)
    if total == 0:
        yield check.unknown("There is no second node to test with.")
    if left <= 0:
        return
    pairs = (pair for pair in itertools.combinations(hosts, 2) if pair_of(*pair) not in links.tests)
    which = f": {'; '.join(map(_named, pairs))}" if left <= _MOST_LINKS else ""
    testable = [node for node in fleet.nodes if can_test(node, fleet.backend)]
    usable = sum(not node.lost and not links.is_bad(node.host) for node in testable)
    among_good = sum(links.good.issuperset(pair) for pair in links.tests)
    more = links.good and among_good < usable * (usable - 1) // 2
    yield check.unknown(
        f"{left:,} of {total:,} links {'was' if left == 1 else 'were'} not tested{which}.",
        f"`--rounds {len(hosts)}` tests every link between nodes that work." if more else None,
        why=listed((test.detail for test in fleet.tests if test.outcome == "skipped" and test.detail), 3) or None,
        details={"untested": left, "tested": list(links.tests)},
    )
