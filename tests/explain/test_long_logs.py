"""Logs that repeat an error thousands of times."""

from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.logs.scan import scan_bytes
from tests.explain.texts import CLOSED, OUT_OF_MEMORY, steps, traceback, verdict


def test_a_flood_keeps_little_and_hides_no_other_error(explain):
    flood = "".join(f"[rank{number % 8}]: {CLOSED}{number}\n" for number in range(20_000))
    log = (flood + "[rank9]: mylab.ShardError: shard 7 is gone\n" + flood).encode()
    assert len(scan_bytes("log", log, built_in_knowledge()).events) < 100
    diagnosis = explain(log)
    assert verdict(diagnosis) == ("exception", "code.exception", 9)
    assert diagnosis.causes[0].evidence[0].line == 20_001


def test_the_failure_after_thousands_of_caught_tracebacks_keeps_its_frames(explain):
    caught = "".join(traceback(f"KeyError: {step}", caught=True) + steps(step, step + 1) for step in range(6000))
    diagnosis = explain(caught + steps(0, 9) + traceback(OUT_OF_MEMORY, function="evaluate"))
    assert (diagnosis.symptom, diagnosis.culprit.location) == ("out_of_memory", "/srv/train.py:40 in evaluate")
