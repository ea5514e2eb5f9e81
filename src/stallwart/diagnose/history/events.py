"""Sorts past failures: which could be the machine's, and which come back at the same step."""

import collections
from collections.abc import Iterable
from typing import Literal, NamedTuple

from stallwart.diagnosis import Symptom
from stallwart.evidence.history import PastFailure, PastRun

Family = Literal["crash", "hang"]
FAMILIES: tuple[Family, ...] = ("crash", "hang")
CRASHES: tuple[Symptom, ...] = ("cuda_fault", "native_crash", "wrong_result")
HANGS: tuple[Symptom, ...] = ("hang", "comm_timeout", "comm_error")
_NOT_THE_MACHINE = ("code.", "resource.", "scheduler.", "install.", "config.rendezvous")
_AT_RANDOM = ("code.deadlock", "code.dataloader")
_SAME_INCIDENT_SECONDS = 60.0
_START_SECONDS = 120.0


class FailureEvent(NamedTuple):
    """A past failure, with the run in which it happened."""

    run: PastRun
    failure: PastFailure

    @property
    def family(self) -> Family | None:
        symptom = self.failure.symptom
        return "crash" if symptom in CRASHES else "hang" if symptom in HANGS else None

    @property
    def is_unexplained(self) -> bool:
        """A crash or hang that was not blamed on the job itself. Unstable hardware can look like a kernel's bug."""
        cause, confidence = self.failure.cause or "", self.failure.confidence
        doubtful = confidence == "possible" or (cause == "code.kernel_bug" and confidence != "confirmed")
        return self.family is not None and (doubtful or not cause.startswith(_NOT_THE_MACHINE))

    @property
    def has_a_rate(self) -> bool:
        """A deadlock is no fault of the machine, but it too comes at random, and an upgrade may end it."""
        return self.is_unexplained or (
            self.family is not None and self.failure.cause in _AT_RANDOM and self.run.outcome != "cancelled"
        )

    @property
    def at_start(self) -> bool:
        failure = self.failure
        return not failure.steps and not failure.printed and (failure.seconds or 0) < _START_SECONDS

    @property
    def place(self) -> tuple[str, str, str | None]:
        return self.run.program, self.failure.symptom, self.failure.location


def events_of(runs: Iterable[PastRun]) -> list[FailureEvent]:
    """Return the failures, the oldest first. If several supervisors recorded one, keep the culprit's copy."""
    by_job: dict[str, list[FailureEvent]] = collections.defaultdict(list)
    for run in runs:
        by_job[run.job] += [FailureEvent(run, failure) for failure in run.failures]
    found = []
    for copies in by_job.values():
        kept: list[FailureEvent] = []
        for event in sorted(copies, key=lambda each: (each.failure.host != each.run.host, not each.failure.host)):
            kept += [] if any(_is_copy(event, other) for other in kept) else [event]
        found += kept
    return sorted(found, key=lambda event: event.failure.time)


def _is_copy(event: FailureEvent, other: FailureEvent) -> bool:
    return (
        event.run is not other.run
        and abs(event.failure.time - other.failure.time) < _SAME_INCIDENT_SECONDS
        and event.failure.host in (None, other.failure.host)
    )


def at_same_step(first: PastFailure, second: PastFailure) -> bool:
    """Compare counted and printed steps: a resumed job counts from 0 again, and a quiet one prints few steps."""
    printed = first.printed == second.printed and first.printed is not None and first.printed[1] > 0
    if not (first.steps and second.steps):
        return printed
    most_counted = min(first.steps + first.uncounted_steps, second.steps + second.uncounted_steps)
    if printed and first.printed and first.printed[1] > most_counted:
        return True
    if max(first.steps, second.steps) > most_counted:
        return False
    slack = max(first.uncounted_steps, second.uncounted_steps)
    if slack and first.printed and second.printed:
        return printed
    return slack <= max(2, most_counted // 10)


def at_different_steps(first: PastFailure, second: PastFailure) -> bool:
    """Where the steps are not known well enough, two failures are at neither the same nor different ones."""
    slack = max(first.uncounted_steps, second.uncounted_steps)
    counted = first.steps and second.steps and abs(first.steps - second.steps) > slack
    printed = first.printed and second.printed and first.printed != second.printed
    return bool(counted or printed) and not at_same_step(first, second)


def without_repeats(events: list[FailureEvent]) -> list[FailureEvent]:
    """Leave out the failures that came more than once at one step and line: those are not random."""
    by_place = collections.defaultdict(list)
    for event in events:
        by_place[event.place].append(event.failure)
    return [
        event
        for event in events
        if not any(other is not event.failure and at_same_step(event.failure, other) for other in by_place[event.place])
    ]
