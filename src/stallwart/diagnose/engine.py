"""Adds up what each kind of evidence says into one diagnosis."""

from msgspec import structs

from stallwart.assessment import NO_SCHEDULER, ONE_FIX, SURFACED_LATE, Assessment
from stallwart.diagnose.health.memory import explain_shortage
from stallwart.diagnose.health.non_finite import find_divergence
from stallwart.diagnose.knowledge import Knowledge, load_knowledge
from stallwart.diagnose.logs import assess_logs
from stallwart.diagnose.logs.wording import TITLES
from stallwart.diagnose.weigh import ranking, weigh
from stallwart.diagnosis import Culprit, Diagnosis, Weight
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.job import JobEvidence

_SURFACED_LATE = (
    "CUDA reports a kernel's error later, so the line shown is only where it surfaced; "
    "`stallwart bisect -- COMMAND` finds the true one."
)


def diagnose(evidence: Evidence, knowledge: Knowledge | None = None) -> Diagnosis:
    if evidence.health and (diverged := find_divergence(evidence.health)):
        return diverged
    knowledge = knowledge or load_knowledge()
    return _conclude(_assess(evidence, knowledge), knowledge)


def weights(evidence: Evidence, knowledge: Knowledge) -> list[Weight]:
    """Return every clue, those of the heaviest cause first."""
    situation = _assess(evidence, knowledge)
    clues = [] if situation.symptom in (None, "none") else [clue for clue in situation.clues if clue.weight]
    order = {cause: place for place, cause in enumerate(ranking(clues))}
    return [
        Weight(
            cause=clue.cause,
            weight=round(clue.weight, 2),
            proof=clue.proof and clue.weight > 0,
            origin=clue.origin,
            evidence=next(iter(clue.evidence), None),
        )
        for clue in sorted(clues, key=lambda clue: (order[clue.cause], -clue.weight))
    ]


def _assess(evidence: Evidence, knowledge: Knowledge) -> Assessment:
    # Each assessor is imported only when there is evidence for it: start-up time counts.
    if evidence.job:
        from stallwart.diagnose.live.context import notes_on_interference
        from stallwart.diagnose.live.first_failure import blame_the_odd_rank, with_watchdog_errors
        from stallwart.diagnose.live.nodes import name_the_pod

        job = with_watchdog_errors(evidence.job, evidence.logs, knowledge)
        situation = _assess_job_and_logs(evidence, job, knowledge)
        blame_the_odd_rank(situation, job, knowledge)
        name_the_pod(situation, job)
        if job.occasion == "failure":
            situation.notes += notes_on_interference(job, situation.headline or "")
    else:
        situation = assess_logs(evidence.logs, knowledge, hung=evidence.hung, alone=True)
    if situation.symptom == "out_of_memory":
        explain_shortage(situation, evidence.job, _errors(evidence, situation))
    if evidence.machine and evidence.machine.environment.get("CUDA_LAUNCH_BLOCKING") == "1":
        situation.tags.add("launch_blocking")
    if evidence.stress:
        from stallwart.diagnose.stress import assess_stress

        situation = _add(situation, assess_stress(evidence.stress, knowledge))
    if evidence.machine:
        from stallwart.diagnose.machine import assess_machine
        from stallwart.diagnose.machine.assess import assess_machine_alone

        if situation.symptom is None:
            situation = _add(situation, assess_machine_alone(evidence, evidence.machine, knowledge))
        else:
            situation = _add(situation, assess_machine(evidence.machine, situation, knowledge))
    if evidence.history:
        from stallwart.diagnose.history.assess import assess_history

        situation = _add(situation, assess_history(evidence.history, situation, _conclude(situation, knowledge)))
    return situation


def _errors(evidence: Evidence, situation: Assessment) -> list[str]:
    """The culprit's first."""
    pid = situation.culprit.pid if situation.culprit else None
    processes = sorted(evidence.job.look.processes if evidence.job else [], key=lambda each: each.pid != pid)
    raised = [link.message for process in processes for error in process.errors for link in error.chain]
    return raised + [citation.text for clue in situation.clues for citation in clue.evidence]


def _conclude(situation: Assessment, knowledge: Knowledge) -> Diagnosis:
    symptom = situation.symptom or "none"
    causes = [] if symptom == "none" else weigh(situation.clues, knowledge)
    for cause in causes if NO_SCHEDULER in situation.tags else ():
        if (entry := knowledge.causes.get(cause.id)) and cause.next_test == entry.next_test:
            cause.next_test = entry.local_test or entry.next_test
    for cause in causes[:1] if ONE_FIX in situation.tags else ():
        cause.workaround = cause.next_test = None
    is_late = SURFACED_LATE in situation.tags and "launch_blocking" not in situation.tags and symptom == "cuda_fault"
    if is_late and causes and causes[0].id.startswith("code."):
        causes[0].remedy += f" {_SURFACED_LATE}"
    return Diagnosis(
        symptom=symptom,
        headline=situation.headline or TITLES[symptom],
        culprit=situation.culprit,
        causes=causes,
        parties=situation.parties,
        notes=list(dict.fromkeys(situation.notes)),
    )


def _assess_job_and_logs(evidence: Evidence, job: JobEvidence, knowledge: Knowledge) -> Assessment:
    from stallwart.diagnose.live.assess import assess_job

    live = assess_job(job, knowledge)
    if live.tentative or live.symptom is None:
        # The supervisor saw only how a process ended. The reason may be in what it printed.
        unsure = Assessment(tags=live.tags)
        logged = assess_logs(evidence.logs, knowledge, hung=evidence.hung, known=unsure, failed=job.failed)
        if logged.symptom and not logged.tentative:
            kept = live.clues if live.symptom is None else []
            return _add(structs.replace(live, symptom=None, headline=None, clues=kept), logged)
        if live.symptom is None:
            situation = _add(live, logged)
            situation.symptom = situation.symptom or ("exception" if job.failed else None)
            return situation
    return _add(live, assess_logs(evidence.logs, knowledge, hung=evidence.hung, known=live))


def _add(first: Assessment, second: Assessment) -> Assessment:
    """Merge two assessments. The first takes precedence, and the second fills its gaps."""
    leading = second if second.symptom and first.symptom in (None, "none") else first
    return Assessment(
        symptom=leading.symptom,
        headline=leading.headline or first.headline or second.headline,
        culprit=_complete(first.culprit, second.culprit),
        clues=first.clues + second.clues,
        tags=first.tags | second.tags,
        parties=first.parties or second.parties,
        notes=first.notes + second.notes,
    )


def _complete(first: Culprit | None, second: Culprit | None) -> Culprit | None:
    if first is None or second is None:
        return first or second
    if None not in (first.rank, second.rank) and first.rank != second.rank:
        return first
    known = {name: value for name, value in structs.asdict(first).items() if value is not None}
    return structs.replace(second, **known)
