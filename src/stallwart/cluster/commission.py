"""Chooses the node that is to diagnose, and hands it what the others saw."""

from dataclasses import dataclass

from msgspec import structs

from stallwart.cluster.messages import Dossier, Judge, Scope
from stallwart.cluster.office import Office
from stallwart.cluster.roll import Member
from stallwart.diagnose.job.remote import RemoteProcess
from stallwart.diagnose.job.standstill import Standstill
from stallwart.evidence.nodes import Nodes


@dataclass
class Stood:
    """How the job stood before anything failed."""

    standstill: Standstill
    names: list[str]
    looks: dict[str, float | None]
    length: float
    was_stuck: bool
    near_time_out: bool
    at: float


def holder(standstill: Standstill, members: list[Member]) -> Member | None:
    """Return the member with the process at fault. It has that process's output, kernel log and GPU."""
    odd = [call.process for call in standstill.mismatch.odd] if standstill.mismatch else []
    suspect = next(iter(odd or standstill.departed or [activity.process for activity in standstill.awaited]), None)
    if not (isinstance(suspect, RemoteProcess) and standstill.nodes):
        return None
    return next(each for each, node in zip(members, standstill.nodes.members, strict=True) if node is suspect.node)


def commission(office: Office, members: list[Member], wanted: Member | None, nodes: Nodes, order: Judge) -> None:
    speaker = _speaker(members, wanted)
    _hand_over(office, speaker, [member.name for member in members], nodes, order, speaker.status.looked)


def commission_earlier(
    office: Office, members: list[Member], stood: Stood, timed_out: str | None, stop: Scope, older_than: float
) -> None:
    assert stood.standstill.nodes
    by_name = {member.name: member for member in members}
    speaker = _speaker(members, holder(stood.standstill, [by_name.get(name) or members[0] for name in stood.names]))
    nodes = structs.replace(stood.standstill.nodes, timed_out=timed_out)
    order = Judge(occasion="stall", stop=stop, older_than=older_than, stalled_for=stood.length)
    _hand_over(office, speaker, stood.names, nodes, order, stood.looks.get(speaker.name))


def _speaker(members: list[Member], wanted: Member | None) -> Member:
    return wanted if wanted and wanted.present else next(member for member in members if member.present)


def _hand_over(
    office: Office, speaker: Member, names: list[str], nodes: Nodes, order: Judge, looked: float | None
) -> None:
    marked = [structs.replace(node, here=name == speaker.name) for name, node in zip(names, nodes.members, strict=True)]
    order.speaker = speaker.name
    office.ask_for_verdict(order, Dossier(nodes=structs.replace(nodes, members=marked), looked=looked))
