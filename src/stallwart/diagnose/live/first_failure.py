"""Finds the failure that came first and, where a mismatch of collectives caused it, the odd rank."""

from msgspec import structs

from stallwart.analysis.calls import odd_side
from stallwart.analysis.collectives import first_difference
from stallwart.analysis.failures import ProcessFailure, Signal, ancestors, failure_of, latest_episode, peers_of
from stallwart.analysis.frames import frames_in_message, location, python_frames
from stallwart.analysis.parties import Parties, blame, who_first
from stallwart.analysis.wait_graph import analyse
from stallwart.assessment import Assessment, Clue
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.live.suspects import frame_texts, of_stack
from stallwart.diagnose.logs import read_error
from stallwart.diagnose.logs.failures import group_by
from stallwart.diagnose.logs.wording import gist
from stallwart.diagnose.mistakes import find_mistake, name_mistake
from stallwart.diagnose.weigh import weigh
from stallwart.diagnosis import Culprit
from stallwart.evidence.job import Error, Frame, JobEvidence, JobSnapshot, Process, Raised
from stallwart.evidence.log import LogEvidence, LogFrame

# These only say that a child failed.
_RELAYS = (
    "CalledProcessError", "ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "BrokenProcessPool",
    "SystemExit",
)  # fmt: skip
_WATCHDOG_GAVE_UP = "watchdog thread terminated with exception:"
_RELAY_SECONDS = 45  # a launcher gives the other workers 30 s to leave
Side = list[tuple[Process, list[Frame]]]
_ROUTINE = ("/torch/autograd/", "/torch/nn/parallel/", "/torch/distributed/fsdp/")


def first_failure(snapshot: JobSnapshot, knowledge: Knowledge) -> ProcessFailure | None:
    episode = [read(failure, knowledge) for failure in latest_episode(snapshot)]
    if not episode:
        return None
    ranks = [failure for failure in episode if failure.process.rank is not None]
    first = (ranks or episode)[0]
    if ranks and first.secondary:
        # A dying rank closes its connections before its death is seen, so its victims can be quicker than it.
        causes = [failure for failure in ranks if not failure.secondary and failure.time < first.time + 1]
        causes += [failure for failure in ranks if not failure.secondary and failure.kind == "error"]
        return next(iter(causes), None) or _being_handled(first, snapshot, knowledge) or _terminated(ranks) or first
    if first.kind == "exit" and not ranks and (child := _behind_relay(first, snapshot)):
        return read(child, knowledge)
    while first.raised and first.raised.type.endswith(_RELAYS) and (child := _behind_relay(first, snapshot)):
        first = read(child, knowledge)
    return first


def with_watchdog_errors(job: JobEvidence, logs: list[LogEvidence], knowledge: Knowledge) -> JobEvidence:
    """NCCL's watchdog aborts a rank that has lost a peer. Treat that as the exception which Gloo would have raised."""
    said = {
        event.writer.rank: gist(event.text.partition(_WATCHDOG_GAVE_UP)[2], 300)
        for log in logs
        for event in log.events
        if event.writer.rank is not None and _WATCHDOG_GAVE_UP in event.text
    }

    def with_error(process: Process) -> Process:
        failure = failure_of(process)
        if not (failure and failure.kind == "crash" and failure.status == -Signal.SIGABRT and process.rank in said):
            return process
        raised = Raised(type="DistBackendError", message=said[process.rank], stack=failure.stack)
        reading = read_error(raised.message, "", knowledge)
        if not (reading.secondary and reading.symptom == "comm_error"):
            return process
        return structs.replace(
            process, errors=[*process.errors, Error(time=failure.time, fate="fatal", chain=[raised])]
        )

    processes = list(map(with_error, job.look.processes)) if said else job.look.processes
    return structs.replace(job, look=structs.replace(job.look, processes=processes))


def _terminated(ranks: list[ProcessFailure]) -> ProcessFailure | None:
    """A launcher sends SIGTERM only once a rank has ended, so the first to end had it from elsewhere."""
    ended = [(failure.process.ending.time, failure) for failure in ranks if failure.process.ending]
    time, earliest = min(ended, key=lambda pair: pair[0], default=(0.0, None))
    lost_contact = ranks[0].reading is not None and ranks[0].reading.symptom == "comm_error"
    is_it = earliest and earliest.kind == "killed" and lost_contact and time < ranks[0].time + 1
    return earliest if is_it else None


def _being_handled(victim: ProcessFailure, snapshot: JobSnapshot, knowledge: Knowledge) -> ProcessFailure | None:
    """Return an exception that another rank was still cleaning up after when the victim failed."""
    peers = peers_of(victim.process, snapshot)
    handled = [failure for peer in peers for failure in unfinished_errors(peer, "handling", knowledge)]
    return min((each for each in handled if not each.secondary), key=lambda each: each.time, default=None)


def unfinished_errors(process: Process, fate: str, knowledge: Knowledge) -> list[ProcessFailure]:
    errors = [error for error in process.errors if error.fate == fate and error.chain[0].type != "KeyboardInterrupt"]
    return [read(ProcessFailure(process, error.time, "error", error, error.chain[0]), knowledge) for error in errors]


def _behind_relay(relay: ProcessFailure, snapshot: JobSnapshot) -> ProcessFailure | None:
    below = [
        failure
        for process in snapshot.processes
        if (failure := failure_of(process))
        and 0 <= relay.time - failure.time + 0.5 < _RELAY_SECONDS
        and any(ancestor is relay.process for ancestor in ancestors(process, snapshot))
        and (failure.kind != "exit" or process.python)
        and failure.status not in (-Signal.SIGTERM, -Signal.SIGPIPE)
    ]
    return max(below, key=lambda failure: (failure.kind != "exit", failure.time), default=None)


def read(failure: ProcessFailure, knowledge: Knowledge) -> ProcessFailure:
    """Judge an error by the most telling link of its chain: clean-up code often fails because of what came before."""
    if failure.error and failure.kind == "error":
        source = "the job" if failure.process.rank is None else f"rank {failure.process.rank}"
        links = [
            (link, read_error(f"{link.type}: {link.message}", source, knowledge, _frames(link)))
            for link in failure.error.chain
        ]
        primary = [(link, reading) for link, reading in links if not reading.secondary]
        specific = [(link, reading) for link, reading in primary if reading.symptom != "exception"]
        # A pipe that closed is explained by the loss of the process's own worker; a lost peer is not.
        is_explained = links[-1][1].symptom == "exception" and any("worker_lost" in each.tags for _, each in primary)
        wraps_a_victim = links[-1][1].secondary and not is_explained
        failure.raised, failure.reading = links[-1] if wraps_a_victim else (specific[::-1] or primary)[0]
    return failure


def _frames(raised: Raised) -> list[LogFrame]:
    stack = [*frames_in_message(raised.message), *raised.stack]
    return [LogFrame(frame.file, frame.line, frame.function) for frame in stack]


def blame_the_odd_rank(situation: Assessment, job: JobEvidence, knowledge: Knowledge) -> None:
    """The rank that reports a mismatch is whichever received the larger message, so compare where they all were."""
    causes = [] if situation.symptom == "hang" else weigh(situation.clues, knowledge)
    if not causes or causes[0].id != "code.collective_mismatch":
        return
    if job.nodes:
        job = structs.replace(job, look=analyse(job.look, job.nodes).snapshot)
    first = first_failure(job.look, knowledge)
    if first is None or first.secondary or not (peers := peers_of(first.process, job.look)):
        return
    known = [(each, stack) for each in (first.process, *peers) if location(stack := _last_stack(each, knowledge))]
    sides = group_by(known, lambda member: location(member[1]))
    place = location(known[0][1]) if len(sides) == 1 else None
    if place:  # under a trainer all are at one line of the user's, and part ways inside the library
        sides = group_by(known, lambda member: tuple((f.file, f.function) for f in python_frames(member[1])))
    odd = _odd_side(sides) or _odd_by_record(first, peers)
    groups = [odd] if odd else sides
    suspects = [of_stack([process for process, _ in side], side[0][1], "mismatch") for side in groups]
    for suspect, side in zip(suspects, groups, strict=True):
        other = max(sides, key=lambda each: (each[0][0] is not side[0][0], len(each)), default=side)
        suspect.others = frame_texts(other[0][1])
    if found := find_mistake(suspects, knowledge):
        mistake, suspect = found
        if mistake.frames and not any(map(mistake.matches, suspect.others)):
            odd = next(side for side, each in zip(groups, suspects, strict=True) if each is suspect)
        clue = Clue(cause="code.collective_mismatch", weight=0)
        name_mistake(clue, *found)
        situation.clues.insert(0, structs.replace(clue, weight=max(each.weight for each in situation.clues)))
    parties = Parties(job)
    for process, stack in odd:
        parties.add("culprit", process, "made another call than the rest, or with another size", stack)
    for process, stack in (member for side in sides for member in side):
        parties.add("other", process, "reported the mismatch" if process is first.process else "in a collective", stack)
    situation.parties = parties.finish()
    situation.headline = situation.headline and situation.headline.replace(f" in rank {first.process.rank}:", ":", 1)
    if odd:
        situation.culprit = blame(*odd[0], job)
    else:
        situation.culprit = Culprit(host=None if job.nodes else job.host, location=place)
        situation.notes.append(f"{who_first(first.process)} noticed the mismatch, but any rank may be the odd one.")


def _last_stack(process: Process, knowledge: Knowledge) -> list[Frame]:
    failure = failure_of(process)
    stack = read(failure, knowledge).stack if failure else []
    return stack or (process.threads[0].stack if process.threads else [])


def _odd_by_record(reporter: ProcessFailure, peers: list[Process]) -> Side:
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
    """Only the stacks are left, so DDP's and FSDP's own calls count as the routine ones."""

    def is_routine(member: tuple[Process, list[Frame]]) -> bool:
        return any(part in python_frames(member[1])[0].file for part in _ROUTINE)

    members = [member for side in sides for member in side]
    return odd_side(members, [at for at, side in enumerate(sides) for _ in side], is_routine)
