"""Records of runs that never took place, and seeded simulations of many."""

import itertools
import random
import time

from stallwart.diagnose.history.assess import assess_history
from stallwart.diagnose.history.rates import trend_of
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.diagnose.logs import assess_logs
from stallwart.diagnose.weigh import weigh
from stallwart.diagnosis import Culprit, Diagnosis
from stallwart.evidence.history import HostChange, PastFailure, PastRun
from stallwart.history.recall import recall
from stallwart.history.records import RunRecord
from stallwart.logs.scan import scan_bytes

HOUR, DAY = 3600, 86400
START = time.time() - 30 * DAY
LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure"
_numbers = itertools.count(1)


def record(day, program="train.py", *, hours=1.0, fingerprint=None, host="pc", failure=None, **fields):
    """`failure` has the fields in which it differs from a CUDA error of unknown cause."""
    began_at = START + day * DAY
    fields = {"kind": "run", "outcome": "failed" if failure is not None else "worked", "uses_gpu": True} | fields
    made = RunRecord(
        id=f"made-up-{next(_numbers)}",
        command=["python", program],
        command_key=program,
        program=f"{program} {program}",
        host=host,
        began_at=began_at,
        ended_at=began_at + hours * HOUR,
        seconds=hours * HOUR,
        fingerprint=fingerprint or {},
        **fields,
    )
    if failure is not None:
        usual = {"symptom": "cuda_fault", "cause": "hardware.gpu", "confidence": "possible", "host": host}
        made.failures = [PastFailure(time=made.ended_at, seconds=made.seconds, **usual | failure)]
    return made


def diagnosed(records, text=LAUNCH_FAILURE, tags=()):
    """Diagnose the last record, whose job printed this and had the culprit that its failure names."""
    knowledge, (*earlier, present) = built_in_knowledge(), records
    situation = assess_logs([scan_bytes("output", text.encode(), knowledge)], knowledge, hung=False)
    failure = present.failures[-1]
    situation.culprit = Culprit(host=failure.host, gpu=failure.gpu, rank=failure.rank, location=failure.location)
    situation.tags |= set(tags)
    alone = Diagnosis(symptom=situation.symptom, headline="", culprit=situation.culprit)
    alone.causes = weigh(situation.clues, knowledge)
    recalled = assess_history(recall(present, earlier), situation, alone)
    return weigh(situation.clues + recalled.clues, knowledge), " ".join(recalled.notes)


def false_cures(trials, failures, *, idle_changes=0.0, seed=0):
    """A host fails every 10 hours on average, whatever is done. Return how often a change is called a cure.

    The change comes after so many failures. Then jobs run until the verdict asks for no more, or one fails.
    With `idle_changes`, that share of the runs is also preceded by some upgrade.
    """
    generator, cures = random.Random(seed), 0
    for _ in range(trials):
        runs, changes = [], []
        while sum(len(run.failures) for run in runs) < failures:
            if generator.random() < idle_changes:
                changes.append(HostChange(time=len(runs) - 0.5, note="an upgrade"))
            runs.append(_run(generator, len(runs), 5))
        changes.append(HostChange(time=len(runs) - 0.5, note="the supposed cure"))
        runs.append(_run(generator, len(runs), trend_of("pc", "crash", runs, changes).needed * 1.000001))
        cures += trend_of("pc", "crash", runs, changes).needed == 0
    return cures / trials


def _run(generator, number, hours):
    lasts = generator.expovariate(1 / 10)
    run = PastRun(name="", job=str(number), host="pc", program="a", began_at=number, outcome="worked")
    run.seconds = min(hours, lasts) * HOUR
    if lasts < hours:
        run.outcome, run.failures = (
            "failed",
            [PastFailure(time=number, symptom="cuda_fault", host="pc", steps=1 + number)],
        )
    return run


def false_cures_at_start(trials, probability, *, seed=0):
    """The same for a hang that strikes this share of the starts. The change comes after the third."""
    generator, cures = random.Random(seed), 0

    def start(number):
        run = PastRun(name="", job=str(number), host="pc", program="a", began_at=number, outcome="worked")
        if generator.random() < probability:
            run.outcome, run.failures = "failed", [PastFailure(time=number, symptom="hang", host="pc")]
        return run

    for _ in range(trials):
        runs = []
        while sum(len(run.failures) for run in runs) < 3:
            runs.append(start(len(runs)))
        changes = [HostChange(time=len(runs) - 0.5, note="the supposed cure")]
        runs += [start(len(runs) + more) for more in range(int(trend_of("pc", "hang", runs, changes).needed))]
        cures += trend_of("pc", "hang", runs, changes).needed == 0
    return cures / trials
