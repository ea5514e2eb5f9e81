"""Finds the odd rank when a mismatch of collectives has ended the job with an error instead of a hang."""

from msgspec import structs

from stallwart.diagnose.assessment import Assessment
from stallwart.diagnose.job.collectives import first_difference
from stallwart.diagnose.job.failures import Failure, failure_of, peers_of
from stallwart.diagnose.job.frames import location, python_frames
from stallwart.diagnose.job.order import first_failure, read
from stallwart.diagnose.job.parties import Parties, blame, who_first
from stallwart.diagnose.job.standstill import analyse
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.weigh import weigh
from stallwart.diagnosis import Culprit
from stallwart.evidence.job import Frame, JobEvidence, Process

Side = list[tuple[Process, list[Frame]]]
_ROUTINE = ("/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/fsdp/")


def blame_the_odd_rank(situation: Assessment, job: JobEvidence, knowledge: Knowledge) -> None:
    """The rank that reports a mismatch is whichever received the larger message, so compare where they all were."""
    causes = [] if situation.symptom == "hang" else weigh(situation.clues, knowledge)
    if not causes or causes[0].id != "code.collective_mismatch":
        return
    if job.nodes:
        job = structs.replace(job, look=analyse(job.look, job.nodes).look)
    first = first_failure(job.look, knowledge)
    if first is None or first.secondary or not (peers := peers_of(first.process, job.look)):
        return
    sides: dict[str, Side] = {}
    for process in (first.process, *peers):
        stack = _last_stack(process, knowledge)
        if place := location(stack):
            sides.setdefault(place, []).append((process, stack))
    odd = _odd_side(list(sides.values())) or _odd_by_record(first, peers)
    parties = Parties(job)
    for process, stack in odd:
        parties.add("culprit", process, "made another call than the rest, or with another size", stack)
    for process, stack in (member for side in sides.values() for member in side):
        parties.add("other", process, "reported the mismatch" if process is first.process else "in a collective", stack)
    situation.parties = parties.finish()
    situation.headline = situation.headline and situation.headline.replace(f" in rank {first.process.rank}:", ":", 1)
    if odd:
        situation.culprit = blame(*odd[0], job)
    else:
        situation.culprit = Culprit(
            host=None if job.nodes else job.host, location=next(iter(sides)) if len(sides) == 1 else None
        )
        situation.notes.append(f"{who_first(first.process)} noticed the mismatch, but any rank may be the odd one.")


def _last_stack(process: Process, knowledge: Knowledge) -> list[Frame]:
    failure = failure_of(process)
    stack = read(failure, knowledge).stack if failure else []
    return stack or (process.threads[0].stack if process.threads else [])


def _odd_by_record(reporter: Failure, peers: list[Process]) -> Side:
    """The reporter has left no record, but it is known to have expected less than it got."""
    if len(peers) < 2 or not all(peer.collectives for peer in peers):
        return []
    difference = first_difference(peers)
    if difference is None:  # it is the odd one, if all the others were in one and the same call
        lasts = {(last.sequence, last.operation, last.elements) for p in peers for last in (p.collectives or [])[-1:]}
        return [(reporter.process, reporter.stack)] if len(lasts) == 1 else []
    largest = max(difference.calls, key=lambda call: (call.entry and call.entry.elements) or 0)
    odd = difference.odd if len(difference.calls) > 2 else [largest]
    return [(call.process, call.stack) for call in odd]


def _odd_side(sides: list[Side]) -> Side:
    """Return the minority or, between equal sides, the one that is not in DDP's or FSDP's routine."""

    def normality(side: Side) -> tuple[int, bool]:
        return len(side), any(part in python_frames(side[0][1])[0].file for part in _ROUTINE)

    ranked = sorted(sides, key=normality)
    return ranked[0] if len(ranked) > 1 and normality(ranked[0]) < normality(ranked[1]) else []
