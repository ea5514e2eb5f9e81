"""Finds the failure that came first, and tells it from its consequences."""

from stallwart.diagnose.job.failures import Failure, ancestors, failure_of, latest_episode, peers_of
from stallwart.diagnose.job.signals import Signal
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.logs import read_error
from stallwart.evidence.job import Look, Process

# These only say that a child failed.
_RELAYS = (
    "CalledProcessError", "ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "BrokenProcessPool",
    "SystemExit",
)  # fmt: skip
_RELAY_SECONDS = 45  # a launcher gives the other workers 30 s to leave


def first_failure(look: Look, knowledge: Knowledge) -> Failure | None:
    episode = [read(failure, knowledge) for failure in latest_episode(look)]
    if not episode:
        return None
    ranks = [failure for failure in episode if failure.process.rank is not None]
    first = (ranks or episode)[0]
    if ranks and first.secondary:
        # A dying rank closes its connections before its death is seen, so its victims can be quicker than it.
        causes = [failure for failure in ranks if not failure.secondary and failure.time < first.time + 1]
        causes += [failure for failure in ranks if not failure.secondary and failure.kind == "error"]
        return next(iter(causes), None) or _being_handled(first, look, knowledge) or _terminated(ranks) or first
    if first.kind == "exit" and not ranks and (child := _behind_relay(first, look)):
        return read(child, knowledge)
    while first.raised and first.raised.type.endswith(_RELAYS) and (child := _behind_relay(first, look)):
        first = read(child, knowledge)
    return first


def _terminated(ranks: list[Failure]) -> Failure | None:
    """A launcher sends SIGTERM only once a rank has ended, so the first to end had it from elsewhere."""
    ended = [(failure.process.ending.time, failure) for failure in ranks if failure.process.ending]
    time, earliest = min(ended, key=lambda pair: pair[0], default=(0.0, None))
    lost_contact = ranks[0].reading is not None and ranks[0].reading.symptom == "comm_error"
    is_it = earliest and earliest.kind == "killed" and lost_contact and time < ranks[0].time + 1
    return earliest if is_it else None


def _being_handled(victim: Failure, look: Look, knowledge: Knowledge) -> Failure | None:
    """Return an exception that another rank was still cleaning up after when the victim failed."""
    peers = peers_of(victim.process, look)
    handled = [failure for peer in peers for failure in unfinished_errors(peer, "handling", knowledge)]
    return min((each for each in handled if not each.secondary), key=lambda each: each.time, default=None)


def unfinished_errors(process: Process, fate: str, knowledge: Knowledge) -> list[Failure]:
    errors = [error for error in process.errors if error.fate == fate and error.chain[0].type != "KeyboardInterrupt"]
    return [read(Failure(process, error.time, "error", error, error.chain[0]), knowledge) for error in errors]


def _behind_relay(relay: Failure, look: Look) -> Failure | None:
    below = [
        failure
        for process in look.processes
        if (failure := failure_of(process))
        and 0 <= relay.time - failure.time + 0.5 < _RELAY_SECONDS
        and any(ancestor is relay.process for ancestor in ancestors(process, look))
        and (failure.kind != "exit" or process.python)
        and failure.status not in (-Signal.SIGTERM, -Signal.SIGPIPE)
    ]
    return max(below, key=lambda failure: (failure.kind != "exit", failure.time), default=None)


def read(failure: Failure, knowledge: Knowledge) -> Failure:
    """Judge an error by the most telling link of its chain: clean-up code often fails because of what came before."""
    if failure.error and failure.kind == "error":
        source = "the job" if failure.process.rank is None else f"rank {failure.process.rank}"
        links = [(link, read_error(f"{link.type}: {link.message}", source, knowledge)) for link in failure.error.chain]
        primary = [(link, reading) for link, reading in links if not reading.secondary]
        specific = [(link, reading) for link, reading in primary if reading.symptom != "exception"]
        # A pipe that closed is explained by the loss of the process's own worker; a lost peer is not.
        is_explained = links[-1][1].symptom == "exception" and any("worker_lost" in each.tags for _, each in primary)
        wraps_a_victim = links[-1][1].secondary and not is_explained
        failure.raised, failure.reading = links[-1] if wraps_a_victim else (specific[::-1] or primary)[0]
    return failure
