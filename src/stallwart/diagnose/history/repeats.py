"""A failure that comes back at the same step and line is not the doing of unstable hardware."""

import itertools

from stallwart.diagnose.assessment import HINT, STRONG, Assessment, Clue
from stallwart.diagnose.history.events import Event, at_same_step
from stallwart.diagnosis import Citation
from stallwart.evidence.history import Failure

RANDOM_HARDWARE = ("hardware.host", "hardware.gpu", "hardware.overclock", "hardware.thermal_power")
_USUAL_BUGS = {"cuda_fault": "code.kernel_bug", "native_crash": "code.exception"}


def assess_repeats(present: Event, earlier: list[Event], situation: Assessment, since: float) -> Assessment | None:
    """Look at the program's latest failures, back to one that was different or to the time `since`."""
    own = [each for each in reversed(earlier) if each.run.program == present.run.program and each.failure.time > since]
    streak = 1 + len(list(itertools.takewhile(lambda each: _repeats(present, each), own)))
    if streak < 2 or not present.run.program:
        return None
    weight = STRONG if streak > 2 else 2 * HINT
    times = "twice" if streak == 2 else f"{streak} times"
    line = f" at {present.failure.location}" if present.failure.location else ""
    if present.at_start:
        if present.family is None:
            return None
        note = f"It has failed{line} {times} in a row before any step was seen, which is unlike unstable hardware."
        return Assessment(clues=_against_hardware(weight / 3), notes=[note])
    fact = f"failed {times} in a row {_step(present.failure)}{line}"
    caution = " Twice can be chance." if streak == 2 else ""
    note = f"It has {fact}, which points to the code or its data and not to the machine.{caution}"
    clues = _against_hardware(weight / 2)
    if present.family and (bug := _likeliest_bug(situation) or _USUAL_BUGS.get(present.failure.symptom)):
        clues.append(Clue(cause=bug, weight=weight, evidence=[Citation(source="history", text=fact)]))
        if bug == "code.kernel_bug":
            clues[-1].next_test = "Run with CUDA_LAUNCH_BLOCKING=1, or `stallwart bisect`, to get the true line."
    return Assessment(clues=clues, notes=[note])


def _repeats(present: Event, other: Event) -> bool:
    if present.place != other.place:
        return False
    if present.at_start:
        return other.at_start and present.failure.location is not None
    return at_same_step(present.failure, other.failure)


def _step(failure: Failure) -> str:
    if failure.printed and failure.printed[1]:
        return f"after printing step {failure.printed[1]}"
    return f"after {'about ' if failure.uncounted_steps else ''}{failure.steps} step{'s' * (failure.steps != 1)}"


def _likeliest_bug(situation: Assessment) -> str | None:
    totals: dict[str, float] = {}
    for clue in situation.clues:
        if clue.cause.startswith("code."):
            totals[clue.cause] = totals.get(clue.cause, 0) + clue.weight
    return max((cause for cause in totals if totals[cause] > 0), key=totals.__getitem__, default=None)


def _against_hardware(weight: float) -> list[Clue]:
    return [Clue(cause=cause, weight=-weight) for cause in RANDOM_HARDWARE]
