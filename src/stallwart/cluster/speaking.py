"""Makes the one verdict of a job on the node that has the evidence, and passes it on to the rest."""

import time
from pathlib import Path

from msgspec import structs

from stallwart.cluster.exclusion import hosts_at_fault
from stallwart.cluster.messages import Judge, Verdict
from stallwart.diagnosis import Incident, Party
from stallwart.evidence.job import Look
from stallwart.evidence.nodes import Nodes
from stallwart.terminal.text import name_ranks, shorten
from stallwart.watch.scribe import Case, Scribe

_MOST_RANKS = 64
_MOST_PARTIES = 16


def diagnose_job(scribe: Scribe, order: Judge, look: Look, nodes: Nodes, host: str, detected_at: float | None) -> Case:
    evidence = scribe.evidence(look, order.occasion, order.stalled_for)
    evidence.host, evidence.nodes = host, seen_from_here(nodes)
    evidence.idle_for, evidence.last_work = order.idle_for, order.last_work
    return scribe.case(evidence, detected_at or time.time())


def seen_from_here(nodes: Nodes) -> Nodes:
    """The times become this node's, and its own look takes the place of its sight."""
    own_lead = next((node.clock_ahead for node in nodes.members if node.here), 0)
    for node in nodes.members:
        node.clock_ahead -= own_lead
        if node.here and node.sight:
            node.sight = structs.replace(node.sight, subjects=[], stacks=[], records=[])
    return nodes


def verdict_of(case: Case, host: str) -> Verdict:
    nodes = case.evidence.job.nodes if case.evidence.job else None
    return Verdict(
        host=host,
        incident=abridged(case.incident),
        folder=str(case.folder.absolute()) if case.folder else None,
        hosts_at_fault=hosts_at_fault(case.incident, nodes),
    )


def abridged(incident: Incident) -> Incident:
    """Every node reads it, so it must not grow with the job. The saved incident has all."""
    return structs.replace(incident, parties=[_abridged(party) for party in incident.parties[:_MOST_PARTIES]])


def _abridged(party: Party) -> Party:
    if len(party.pids) <= _MOST_RANKS >= len(party.ranks):
        return party
    return structs.replace(party, ranks=[], pids=[], name=party.name or shorten(name_ranks(party.ranks), 200))


def case_of(verdict: Verdict) -> Case:
    from stallwart.evidence.bundle import Evidence

    folder = Path(verdict.folder) if verdict.folder else None
    return Case(verdict.incident, Evidence(), b"", told=True, folder=folder, spoken_here=False)
