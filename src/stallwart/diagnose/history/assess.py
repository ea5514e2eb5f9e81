"""The opinion of earlier runs, for the common diagnosis."""

from msgspec import structs

from stallwart.diagnose.assessment import HINT, STRONG, Assessment, Clue
from stallwart.diagnose.history.chance import WANTED_CONFIDENCE
from stallwart.diagnose.history.events import Event, events_of
from stallwart.diagnose.history.rates import Trend, trend_of
from stallwart.diagnose.history.regression import assess_regression
from stallwart.diagnose.history.repeats import assess_repeats
from stallwart.diagnose.history.scatter import assess_scatter, may_be_hardware
from stallwart.diagnose.history.wording import Calendar, count, describe_changes, describe_period, verdict
from stallwart.diagnosis import Citation, Diagnosis
from stallwart.evidence.history import HistoryEvidence, PastRun


def assess_history(history: HistoryEvidence, situation: Assessment, diagnosis: Diagnosis) -> Assessment:
    """`diagnosis` is what the other evidence has come to. History proves nothing, and leaves a proof as it is."""
    run = history.present
    calendar = Calendar(run.failures[-1].time if run.failures else run.began_at, history.utc_offset)
    if run.kind == "stress":
        parts = [_beside_a_stress_run(history, diagnosis, calendar)]
    elif run.failures and diagnosis.symptom != "none":
        run = structs.replace(run, failures=[*run.failures[:-1], run.failures[-1].diagnosed_as(diagnosis)])
        parts = _assess_failure(history, run, situation, calendar)
    else:
        parts = []
    notes = [note for part in parts for note in part.notes]
    if history.unread and diagnosis.symptom != "none":
        notes.append(f"Earlier runs could not all be looked at: {history.unread}.")
    proven = any(clue.proof and clue.weight > 0 for clue in situation.clues)
    return Assessment(clues=[] if proven else [clue for part in parts for clue in part.clues], notes=notes)


def _assess_failure(
    history: HistoryEvidence, run: PastRun, situation: Assessment, calendar: Calendar
) -> list[Assessment]:
    runs, present, worked = [*history.earlier, run], Event(run, run.failures[-1]), history.last_worked
    earlier = [event for event in events_of(runs) if event.failure is not present.failure]
    trend = trend_of(run.host, present.family, runs, history.changes) if present.family else None
    recent = [event for event in earlier if event.run.host != run.host or event.run.began_at >= _last_cure(trend)]
    pattern = assess_repeats(present, earlier, situation, since=worked.run.began_at if worked else 0)
    parts = [
        worked and assess_regression(worked, present, earlier, situation, calendar),
        pattern or assess_scatter(present, recent, runs, situation, calendar),
        None if pattern else _after_a_failed_stress_run(history, present, calendar),
    ]
    if trend and trend.since and trend.since.failures and trend.last_failed_at == present.failure.time:
        parts.append(Assessment(notes=[_describe(trend, calendar)]))
    return [part for part in parts if part]


def _last_cure(trend: Trend | None) -> float:
    """Failures from before it say nothing of the present one."""
    if trend is None:
        return 0
    return trend.changes[0].time if trend.confidence >= WANTED_CONFIDENCE else trend.began_at


def _describe(trend: Trend, calendar: Calendar) -> str:
    before = describe_period(trend.before, trend)
    if trend.since is None:
        return f"Jobs on this host have had {before}. {verdict(trend)}"
    return (
        f"Before the change of {calendar.day(trend.changes[0].time)} ({describe_changes(trend.changes)}): {before}. "
        f"Since: {describe_period(trend.since, trend)}. {verdict(trend)}"
    )


def _failed_stress_runs(history: HistoryEvidence) -> list[Event]:
    """Those of this host, unless it has been changed since."""
    changed_at = max((change.time for change in history.changes if change.program is None), default=0)
    own = (run for run in history.earlier if run.kind == "stress" and run.host == history.present.host)
    return events_of(run for run in own if run.began_at >= changed_at)


def _after_a_failed_stress_run(history: HistoryEvidence, present: Event, calendar: Calendar) -> Assessment | None:
    if not may_be_hardware(present) or present.failure.host != present.run.host:
        return None
    cards = [present.failure.gpu] if present.failure.gpu else present.run.gpus
    for _, failure in reversed(_failed_stress_runs(history)):
        if failure.cause and (failure.gpu is None or failure.gpu in cards):
            fact = f"`stallwart stress` failed on {failure.gpu or failure.host} on {calendar.day(failure.time)}"
            weight = HINT if failure.confidence == "possible" else STRONG
            clue = Clue(cause=failure.cause, weight=weight, evidence=[Citation(source="history", text=fact)])
            return Assessment(clues=[clue], notes=[f"{fact} ({failure.cause}), and no change was recorded since."])
    return None


def _beside_a_stress_run(history: HistoryEvidence, diagnosis: Diagnosis, calendar: Calendar) -> Assessment:
    host, notes = history.present.host, []
    if failed := _failed_stress_runs(history):
        failure = failed[-1].failure
        earlier = f"It failed on {calendar.day(failure.time)} ({failure.cause}, {failure.gpu or failure.host})"
        passed = diagnosis.symptom == "none"
        notes.append(f"{earlier}, and no change was recorded since{', so this pass does not clear it' * passed}.")
    if (gpu := diagnosis.culprit and diagnosis.culprit.gpu) and (
        crashes := [each for each in events_of(history.earlier) if may_be_hardware(each) and each.failure.gpu == gpu]
    ):
        notes.append(f"Jobs have had {count(len(crashes), 'failure')} on that GPU too.")
    elif trend := trend_of(host, "crash", history.earlier, history.changes):
        caution = " A stress test that passes does not count towards that." * (diagnosis.symptom == "none")
        notes.append(_describe(trend, calendar) + (caution if trend.needed else ""))
    return Assessment(notes=notes)
