"""Says what a cure means, what it costs and what the lasting fix is."""

import statistics

from stallwart.bisect.odds import FALSE_VERDICTS
from stallwart.bisect.records import Trial, Verdict
from stallwart.bisect.session import Session
from stallwart.bisect.switches import Switch
from stallwart.diagnose.knowledge import Knowledge

_NOISE = 1.1
_SHORTEST_TIMED_RUN = 5.0


def verdict_on(session: Session, knowledge: Knowledge) -> Verdict | None:
    search = session.search
    if not (confirmed := search.having("confirmed")):
        return None
    switch = session.plan.switches[confirmed[0]]
    others = [session.plan.switches[name] for name in search.having("promising")]
    cause, implies = _cause(switch, session.baselines), switch.implies
    if any(session.plan.are_alike(switch.name, other.name) for other in others):
        cause = "platform.p2p"
        implies = (
            "Another choice of GPUs passed too, so no one card is at fault: the job fails when they work together."
        )
    slowdown = _slowdown([trial for trial in session.trials if trial.switch == switch.name], session.baselines)
    fresh = search.confirmations[switch.name]
    return Verdict(
        change=switch.change,
        cause=cause,
        switch=switch.name,
        evidence=f"In fresh trials in random order, {fresh.switched.failed} of {fresh.switched.trials} failed with it "
        f"and {fresh.unchanged.failed} of {fresh.unchanged.trials} without. A search names a useless switch at most "
        f"{FALSE_VERDICTS:.1%} of the time.",
        implies=implies,
        cost=f"{_in_words(slowdown)} {switch.cost}".strip(),
        slowdown=slowdown,
        fix=switch.fix or (knowledge.causes[cause].remedy if cause else "Keep the change, or remove what it avoids."),
        also_passed=[other.change for other in others],
    )


def _cause(switch: Switch, baselines: list[Trial]) -> str | None:
    diagnosed = (each for trial in baselines if trial.failure for each in trial.failure.causes.items())
    supported = (cause for cause, confidence in diagnosed if cause in switch.causes and confidence != "possible")
    return next(supported, None) or next(iter(switch.causes), None)


def _slowdown(switched: list[Trial], unchanged: list[Trial]) -> float | None:
    """By the time of a step or, failing that, of a whole run."""

    def paces(trials: list[Trial]) -> list[float]:
        return [trial.step_seconds for trial in trials if trial.step_seconds]

    def lengths(trials: list[Trial]) -> list[float]:
        whole = (trial.seconds for trial in trials if trial.outcome == "passed" and trial.exit_status == 0)
        return [seconds for seconds in whole if seconds >= _SHORTEST_TIMED_RUN]

    for measure in (paces, lengths):
        if (after := measure(switched)) and (before := measure(unchanged)):
            return round(statistics.median(after) / statistics.median(before), 3)
    return None


def _in_words(slowdown: float | None) -> str:
    if slowdown is None:
        return "Not measured: the job did not run long enough to be timed both ways."
    if 1 / _NOISE < slowdown < _NOISE:
        return "The job ran at the same speed, within 10%."
    return (
        f"The job took {slowdown:.2g} times as long."
        if slowdown < 10
        else f"The job took {slowdown:.0f} times as long."
    )
