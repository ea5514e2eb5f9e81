"""Blames a whole node: one that was lost, cut off, ended from outside or never there."""

from stallwart.diagnose.assessment import DECISIVE, HINT, STRONG, Assessment, Clue
from stallwart.diagnose.job.standstill import RENDEZVOUS, Standstill
from stallwart.diagnosis import Citation, Culprit, Party
from stallwart.evidence.job import JobEvidence
from stallwart.evidence.nodes import Node, Nodes
from stallwart.terminal.hosts import brief_hosts
from stallwart.terminal.text import duration, name_ranks, shorten


def blame_a_node(result: Assessment, standstill: Standstill, job: JobEvidence) -> Assessment:
    """`result` is what the ranks in sight show, none of which has failed by itself."""
    nodes = job.nodes
    assert nodes
    if cancelled := [node for node in nodes.members if node.cancelled_by]:
        return _cancelled(cancelled, result)
    if standstill.mismatch and standstill.mismatch.proven:
        return result
    if lost := [node for node in nodes.members if node.standing == "lost"]:
        return _lost(lost, result, standstill)
    if never_joined(standstill) or (nodes.absent and result.symptom != "hang" and not _has_trained(standstill)):
        return _absent(nodes, result, standstill)
    if not standstill.awaited and (cut := _cut_off(nodes, result)):
        return cut
    return result


def never_joined(standstill: Standstill) -> bool:
    """Say whether all who are there wait to begin, and the rest have not been heard of."""
    calls = standstill.calls.values()
    waits = bool(calls) and all(own[0].operation in (RENDEZVOUS, "init_process_group") for own in calls)
    lacks = bool(standstill.nodes and (standstill.nodes.absent or standstill.unseen_ranks))
    return waits and lacks and not standstill.awaited


def describe_missing(standstill: Standstill, nodes: Nodes) -> str | None:
    if lost := [node for node in nodes.members if node.standing == "lost"]:
        return f"nothing has been heard from {brief_hosts([node.host for node in lost])} since"
    if never_joined(standstill):
        return f"{name_absent(nodes, standstill.unseen_ranks)} has not joined"
    hosts = [] if standstill.awaited else cut_off_hosts(nodes)[0]
    return f"the network does not reach {brief_hosts(hosts)}" if len(hosts) == 1 else None


def name_absent(nodes: Nodes, unseen_ranks: list[int]) -> str:
    if nodes.absent_names:
        return brief_hosts(nodes.absent_names)
    if unseen_ranks:
        return f"the node of {shorten(name_ranks(unseen_ranks), 80)}"
    return f"{nodes.absent} of {nodes.absent + len(nodes.members)} nodes"


def _has_trained(standstill: Standstill) -> bool:
    return any(process.groups for process in standstill.look.processes)


def _blame(nodes: list[Node], state: str, clues: list[Clue], result: Assessment) -> Assessment:
    """Of a node with several ranks, no one rank is to blame."""
    hosts, ranks = sorted({node.host for node in nodes}), sorted(rank for node in nodes for rank in node.ranks)
    blamed = set(ranks)
    for party in result.parties:
        party.role = "other" if party.role == "culprit" else party.role
        if blamed.intersection(party.ranks):
            party.ranks, party.pids, party.place = [rank for rank in party.ranks if rank not in blamed], [], None
    party = Party(role="culprit", ranks=ranks, name=None if ranks else "node", place=brief_hosts(hosts), state=state)
    return Assessment(
        symptom=result.symptom or "comm_error",
        headline=result.headline,
        culprit=Culprit(rank=ranks[0] if len(ranks) == 1 else None, host=hosts[0]),
        clues=clues,
        parties=[party, *(each for each in result.parties if each.ranks or each.name)],
    )


def _cancelled(nodes: list[Node], result: Assessment) -> Assessment:
    hosts, number = brief_hosts([node.host for node in nodes]), nodes[0].cancelled_by
    clue = Clue(
        cause="scheduler.stopped",
        weight=DECISIVE,
        proof=True,
        evidence=[Citation(source=hosts, text=f"its supervisor received {number}")],
        summary=f"The job was ended from outside on {hosts} alone: by a person, an eviction or a shutdown.",
    )
    result.symptom, result.headline = "killed", f"The job was ended on {hosts} with {number}"
    return _blame(nodes, f"ended with {number}", [clue], result)


def _lost(lost: list[Node], result: Assessment, standstill: Standstill) -> Assessment:
    assert standstill.nodes
    members, hosts = standstill.nodes.members, brief_hosts([node.host for node in lost])
    silence = f"silent for {duration(min(node.silent_for for node in lost))}"
    evidence = [Citation(source=hosts, text=f"{silence} in the job's folder, where the others go on reporting")]
    if alive := {node.host for node in members if node.standing == "heard"} & {node.host for node in lost}:
        # Other tasks there still report, so the host is not the trouble.
        tasks = [node for node in lost if node.host in alive]
        summary = f"A task on {brief_hosts(sorted(alive))} was killed or frozen together with its supervisor."
        remedy = "Find what ended it: `sacct -j JOB`, or `dmesg` on that host for the OOM killer."
        clues = [
            Clue(cause="scheduler.stopped", weight=2.5 * HINT, evidence=evidence, summary=summary, remedy=remedy),
            Clue(cause="resource.host_memory", weight=2 * HINT, evidence=evidence),
        ]
        if len(tasks) == len(lost):
            return _blame(tasks, silence, clues, result)
    summary = f"{hosts} {'has' if hosts == lost[0].host else 'have'} died, frozen or lost all connections."
    if result.symptom == "comm_error":
        summary = f"{hosts} went down, or all of the job's processes there were killed: their connections closed."
    result.headline = f"Node lost: {hosts}, {silence}"
    clue = Clue(cause="platform.node_lost", weight=DECISIVE, evidence=evidence, summary=summary)
    return _blame(lost, silence, [clue], result)


def _absent(nodes: Nodes, result: Assessment, standstill: Standstill) -> Assessment:
    name = name_absent(nodes, standstill.unseen_ranks)
    present = brief_hosts([node.host for node in nodes.members])
    clue = Clue(
        cause="config.rendezvous",
        weight=STRONG + HINT,
        evidence=[Citation(source="the job's folder", text=f"only {present} reported")],
        summary=f"{name} never joined the job: no supervisor has reported from there.",
        remedy="See whether the command was started there, and with the same job folder on a shared file system.",
        next_test="Run `hostname` in place of the command, with the same launcher, and count the lines.",
    )
    hosts = [each for each in nodes.absent_names if " " not in each]
    unseen = standstill.unseen_ranks
    party = Party(role="culprit", ranks=unseen, name=None if unseen else name, state="never joined")
    return Assessment(
        symptom=result.symptom or "comm_timeout",
        headline=f"Never joined: {name}",
        culprit=Culprit(rank=unseen[0] if len(unseen) == 1 else None, host=next(iter(hosts), None)),
        clues=[clue],
        parties=[party, *(each for each in result.parties if each.role != "culprit")],
    )


def cut_off_hosts(nodes: Nodes) -> tuple[list[str], list[Citation]]:
    """Return the hosts that every broken connection has in common, and what shows those to be broken."""
    wired = [(node.host, node.sight.wiring) for node in nodes.members if node.sight and node.sight.wiring]
    owners = {address: host for host, wiring in wired for address in wiring.addresses}
    pairs = {(host, owners.get(each, host)) for host, wiring in wired for each in wiring.unanswered}
    broken = sorted(pair for pair in pairs if pair[0] != pair[1])
    down = {host: wiring.links_down for host, wiring in wired if wiring.links_down}
    evidence = [Citation(source=host, text=f"{', '.join(links)} went down") for host, links in down.items()]
    evidence += [Citation(source=host, text=f"{peer} acknowledges nothing that is sent") for host, peer in broken]
    common = set.intersection(*map(set, broken)) if broken else set(down)
    return sorted(common & down.keys() or common), evidence


def _cut_off(nodes: Nodes, result: Assessment) -> Assessment | None:
    hosts, evidence = cut_off_hosts(nodes)
    if not evidence:
        return None
    clue = Clue(cause="network.fabric", weight=DECISIVE, evidence=evidence)
    clue.next_test = "Run `stallwart doctor --nodes --active` on these nodes."
    clue.remedy = "Have the port, the cable and the switch checked, and run without that node meanwhile."
    if len(hosts) == 1:
        clue.summary = f"{hosts[0]} is running, but is cut off from the other nodes."
        return _blame([node for node in nodes.members if node.host == hosts[0]], "cut off", [clue], result)
    clue.summary = "The network has split the job's nodes."
    clue.remedy = "Have the switches and cables between these nodes checked."
    if hosts:
        clue.summary = f"The connection between {' and '.join(hosts)} is cut. Nothing shows at which end."
    return Assessment(symptom=result.symptom, headline=result.headline, clues=[clue], parties=result.parties)
