"""Turns a search that has stopped into its report: what a cure means, what it costs and what the lasting fix is."""

import collections
import statistics
from collections.abc import Iterator

from stallwart.bisect.records import BisectReport, Ending, Status, SwitchResult, Trial, Verdict
from stallwart.bisect.search import FALSE_VERDICTS, highest_rate
from stallwart.bisect.session import BisectSession
from stallwart.bisect.switches import BLOCKING, Switch
from stallwart.diagnose.knowledge import Knowledge
from stallwart.probe.switches import OVERRIDDEN
from stallwart.util.text import count, duration, printable

REASONS: dict[Status, str] = {
    "confirmed": "helps",
    "promising": "passed so far, but is not confirmed",
    "no_help": "not shown to help",
    "failed_otherwise": "the job fails in another way",
    "ended_early": "the job ends before it has done its work",
    "too_slow": "too slow to reach the failure point",
    "not_applied": "no test: the probe could not apply it",
    "overridden": "no test: the job sets the variable itself",
    "undecided": "undecided",
    "not_tried": "not tried",
}
_RESET = "give --reset a command that puts it back to its start, such as --reset 'rm -rf checkpoints'"
_GO_ON = "Run the same command to go on."
_NOISE = 1.1
_SHORTEST_TIMED_RUN = 5.0


def conclude(session: BisectSession, ending: Ending, knowledge: Knowledge) -> BisectReport:
    verdict = verdict_on(session, knowledge)
    return BisectReport(
        command=session.journal.contents.command,
        ending=ending,
        summary=_summary(session, ending, verdict),
        verdict=verdict,
        true_location=true_location(session),
        notes=list(_notes(session, ending, verdict, knowledge)),
        switches=[_result(switch, session) for switch in session.switches],
        trials=session.trials,
        folder=printable(str(session.journal.directory)),
    )


def true_location(session: BisectSession) -> str | None:
    """Return the line at which a CUDA error arises when launches block, as they may in every trial."""
    blocking = session.plan.switches.get(BLOCKING)
    places = collections.Counter(
        trial.failure.location
        for trial in session.trials
        if trial.failure and trial.failure.symptom == "cuda_fault" and trial.failure.location
        if (trial.switch == BLOCKING and OVERRIDDEN not in trial.probe_notes) or (blocking and blocking.skipped)
    )
    return places.most_common(1)[0][0] if places else None


def resumes(trials: list[Trial]) -> bool:
    """Say whether the job's output shows that it carries on from one trial to the next."""
    firsts = [trial.first_printed for trial in trials if trial.first_printed and trial.reach.printed_steps > 1]
    return any(first > firsts[0] for first in firsts)


def _result(switch: Switch, session: BisectSession) -> SwitchResult:
    trials = [trial for trial in session.trials if trial.switch == switch.name]
    status = "skipped" if switch.skipped else _status(switch, trials, session)
    reason = f"skipped, since {switch.skipped}" if switch.skipped else REASONS[status]
    if status == "failed_otherwise":
        reason += next(f": {trial.failure.headline}" for trial in reversed(trials) if trial.failure)
    passed = sum(trial.outcome == "passed" for trial in trials)
    return SwitchResult(
        name=switch.name, change=switch.change, status=status, reason=reason, passed=passed, trials=len(trials)
    )


def _status(switch: Switch, trials: list[Trial], session: BisectSession) -> Status:
    standing = session.search.standing(switch.name)
    if standing == "confirmed" or standing == "promising":
        return standing
    if not trials:
        return "not_tried"
    if all(OVERRIDDEN in trial.probe_notes for trial in trials):
        return "overridden"
    if standing == "open":
        return "undecided"
    outcomes = {trial.outcome for trial in trials}
    odd: tuple[Status, ...] = ("failed_otherwise", "ended_early", "too_slow", "not_applied")
    return next((status for status in odd if outcomes - {"passed"} == {status}), "no_help")


def _summary(session: BisectSession, ending: Ending, verdict: Verdict | None) -> str:
    search, done = session.search, count(len(session.trials), "trial")
    baseline, budget = f"{search.baseline.failed} of {search.baseline.trials}", duration(session.settings.budget)
    if verdict:
        partly = any(trial.outcome == "failed" for trial in session.trials if trial.switch == verdict.switch)
        return f"{verdict.change} {'makes the failure rarer' if partly else 'stops the failure'}."
    return {
        "nothing_helped": f"Nothing was shown to help in {done}. Unchanged, the command failed in {baseline}.",
        "not_reproduced": f"The failure did not reproduce in {done}.",
        "stopped_failing": f"The failure stopped reproducing: unchanged, the command failed in {baseline} trials, "
        f"and in none of the last {search.passes_in_a_row}.",
        "no_work_left": "Nothing can be shown: the unchanged command now ends without doing its work.",
        "out_of_time": f"No verdict yet: the budget of {budget} is spent after {done}. {_GO_ON}",
        "interrupted": f"No verdict yet: interrupted after {done}. {_GO_ON}",
        "blocked": f"No verdict yet: the job's processes would not die (pid {', '.join(map(str, session.survivors))}), "
        "and would spoil further trials. Once they are gone, run the same command to go on.",
    }[ending]


def _notes(session: BisectSession, ending: Ending, verdict: Verdict | None, knowledge: Knowledge) -> Iterator[str]:
    if ending == "not_reproduced":
        yield (
            f"It may still fail in up to {highest_rate(session.search.baseline.passed):.0%} of runs (95% confidence). "
            "Lower --min-rate to wait for a rarer failure."
        )
    if ending == "nothing_helped":
        yield from _usual_diagnosis(session.baselines, knowledge)
    if ending == "out_of_time" and not session.trials:
        yield "No trial ended in that time. Raise --budget or, if the job hangs in a busy loop, add --hard-timeout."
    if not session.settings.reset:
        if ending == "no_work_left" or resumes(session.trials):
            yield f"The job seems to resume from a checkpoint, so its trials do not do the same work: {_RESET}."
        elif ending == "stopped_failing":
            yield f"If the job resumes from a checkpoint or a cache, {_RESET}."
    if verdict and _may_skip_its_work(session, verdict):
        yield "With the change, the job ended sooner than it usually crashes. Check that it still does its work."


def _usual_diagnosis(baselines: list[Trial], knowledge: Knowledge) -> Iterator[str]:
    diagnoses = (trial.failure.causes for trial in baselines if trial.failure and trial.failure.causes)
    for (cause, confidence), _ in collections.Counter(next(iter(each.items())) for each in diagnoses).most_common(1):
        if entry := knowledge.causes.get(cause):
            advice = entry.next_test if confidence == "possible" and entry.next_test else entry.remedy
            yield f"The unchanged command's usual diagnosis is {cause} ({confidence}). {entry.summary} {advice}"


def _may_skip_its_work(session: BisectSession, verdict: Verdict) -> bool:
    """Say whether a job without steps ends far sooner with the change. That is a hint only: a crash may be slow."""
    crashes = [trial.reach.seconds for trial in session.baselines if trial.failure and trial.failure.symptom != "hang"]
    cured = [trial for trial in session.trials if trial.switch == verdict.switch]
    if not crashes or any(trial.reach.steps or trial.reach.printed_steps for trial in cured):
        return False
    return 2 * statistics.median(trial.seconds for trial in cured) + 1 < statistics.median(crashes)


def verdict_on(session: BisectSession, knowledge: Knowledge) -> Verdict | None:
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
    """Compare the time of a step or, failing that, of a whole run."""

    def step_times(trials: list[Trial]) -> list[float]:
        return [trial.step_seconds for trial in trials if trial.step_seconds]

    def run_times(trials: list[Trial]) -> list[float]:
        whole = (trial.seconds for trial in trials if trial.outcome == "passed" and trial.exit_status == 0)
        return [seconds for seconds in whole if seconds >= _SHORTEST_TIMED_RUN]

    for measure in (step_times, run_times):
        if (after := measure(switched)) and (before := measure(unchanged)):
            return round(statistics.median(after) / statistics.median(before), 3)
    return None


def _in_words(slowdown: float | None) -> str:
    if slowdown is None:
        return "Not measured: the job did not run long enough to be timed both ways."
    if 1 / _NOISE < slowdown < _NOISE:
        return "The job ran at the same speed, within 10%."
    return f"The job took {slowdown:{'.2g' if slowdown < 10 else '.0f'}} times as long."
