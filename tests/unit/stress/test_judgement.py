"""Which part gets the blame, through the common diagnosis."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import load_knowledge
from stallwart.diagnose.stress.results import stress_findings
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.stress import (
    GpuRecord,
    PlantedBit,
    Skipped,
    StressEvidence,
    StressResult,
    StressRun,
    Work,
    WrongWord,
)

STEPS = {"gpu-memory": "random", "compute": "bf16", "transfer": "pinned", "host-memory": "random"}
KNOWLEDGE = load_knowledge()


def run(test, gpu=None, wrong=0, step=None, ending="finished", together=False, verified=1 << 30, **result):
    step = step or STEPS[test]
    words = [WrongWord(step=step, offset=64, expected=1 << 63, actual=1 << 63 | 4)] * bool(wrong)
    work = {step: Work(seconds=1, bytes_verified=verified, wrong_words=wrong)}
    result = StressResult(
        **{"step": step, "work": work, "wrong": words, "buffer_bytes": 95, "free_bytes": 100, **result}
    )
    return StressRun(tests={test: result}, gpu=gpu, ending=ending, together=together)


def machine(gpu_count, *runs, **record):
    """Every test that is not given has passed."""
    given_runs = {(*each.tests, each.gpu) for each in runs if not each.together}
    parts = [("host-memory", None), *((test, gpu) for test in list(STEPS)[:3] for gpu in range(gpu_count))]
    records = [GpuRecord(identity=GpuIdentity(index=i, uuid=f"GPU-{i}"), **record) for i in range(gpu_count)]
    return StressEvidence(runs=[*runs, *(run(*part) for part in parts if part not in given_runs)], gpus=records)


def products(*digests):
    return [run("compute", gpu, digests={"the product": digest}) for gpu, digest in enumerate(digests)]


CASES = {
    "host and transfers": (machine(1, run("host-memory", wrong=3), run("transfer", 0, 2)), "host", "confirmed", None),
    "bad RAM crashes CUDA": (
        machine(2, run("host-memory", wrong=1), run("compute", 1, ending="crashed")),
        "host",
        "confirmed",
        None,
    ),
    "Python segfaults": (machine(1, run("host-memory", ending="crashed")), "host", "likely", None),
    "all transfers": (machine(2, run("transfer", 0, 1), run("transfer", 1, 1)), "host", "likely", None),
    "the only GPU's transfers": (machine(1, run("transfer", 0, 1)), "host", "possible", None),
    "transfers with replays": (machine(1, run("transfer", 0, 1), pcie_replays=9), "gpu_lost", "likely", "GPU-0"),
    "one GPU's transfers": (machine(3, run("transfer", 2, 1)), "gpu_lost", "likely", "GPU-2"),
    "VRAM spoils all": (machine(1, *(run(test, 0, 5) for test in list(STEPS)[:3])), "gpu_memory", "likely", "GPU-0"),
    "one GPU computes wrong": (machine(4, run("compute", 3, 7)), "gpu", "likely", "GPU-3"),
    "one GPU hangs": (machine(2, run("compute", 1, ending="hung")), "gpu", "likely", "GPU-1"),
    "the only GPU crashes": (machine(1, run("compute", 0, ending="crashed")), "gpu", "possible", "GPU-0"),
    "bursts": (machine(1, run("compute", 0, step="bursts", ending="crashed")), "overclock", "likely", "GPU-0"),
    "only together": (machine(1, run("compute", 0, ending="crashed", together=True)), "thermal_power", "likely", None),
    "all GPUs alike": (machine(8, *(run("compute", gpu, 1) for gpu in range(8))), "thermal_power", "possible", None),
    "outvoted": (machine(3, *products(5, 6, 5)), "gpu", "likely", "GPU-1"),
    "a tie": (machine(2, *products(5, 6)), "gpu", "possible", None),
    "Xid 79": (machine(1, run("compute", 0, ending="crashed"), xids=[79]), "gpu_lost", "likely", "GPU-0"),
    "Xid 13 in bursts": (
        machine(1, run("compute", 0, step="bursts", ending="crashed"), xids=[13, 43]),
        "overclock",
        "possible",
        "GPU-0",
    ),
    "ECC alone": (machine(1, ecc_uncorrected=1), "gpu_memory", "likely", "GPU-0"),
}


@pytest.mark.parametrize(("stress", "cause", "confidence", "gpu"), CASES.values(), ids=CASES)
def test_the_pattern_of_failures_points_to_a_part(stress, cause, confidence, gpu):
    diagnosis = diagnose(Evidence(stress=stress), KNOWLEDGE)
    assert (diagnosis.causes[0].id, diagnosis.causes[0].confidence) == (f"hardware.{cause}", confidence)
    assert (diagnosis.culprit and diagnosis.culprit.gpu) == gpu
    assert all(each.evidence and each.remedy for each in diagnosis.causes)


def statuses(*runs, **evidence):
    return [finding.status for finding in stress_findings(StressEvidence(runs=list(runs), **evidence), KNOWLEDGE)]


def test_only_work_done_in_full_is_a_pass():
    assert statuses(run("gpu-memory", 0)) == ["ok"]
    assert statuses(run("gpu-memory", 0, verified=0)) == ["unknown"]
    assert statuses(run("host-memory", step="cores", buffer_bytes=0)) == ["unknown"]
    assert statuses(run("gpu-memory", 0, buffer_bytes=89)) == ["warn"]
    assert statuses(run("host-memory", cache_bytes=50)) == ["warn"]
    assert statuses(run("compute", 0), run("compute", 0, wrong=1), run("compute", 0)) == ["fail"]


def test_a_gpu_that_was_left_out_of_later_rounds_is_not_a_plain_pass():
    assert statuses(run("compute", 0), skipped=[Skipped(test="compute", gpu=0, reason="in use")]) == ["ok", "warn"]


def test_a_self_test_fails_on_a_missed_bit_and_on_a_real_one():
    planted = PlantedBit(offset=64, bit=2)
    assert statuses(run("compute", 0, wrong=1, planted=planted), self_test=True) == ["ok"]
    assert statuses(run("compute", 0, wrong=0, planted=planted), self_test=True) == ["fail"]
    assert statuses(run("compute", 0, wrong=2, planted=planted), self_test=True) == ["fail"]


@st.composite
def runs(draw):
    test = draw(st.sampled_from(list(STEPS)))
    return run(
        test,
        gpu=None if test == "host-memory" else draw(st.integers(0, 2)),
        wrong=draw(st.sampled_from([0, 0, 0, 1, 10**10])),
        step=draw(st.sampled_from([None, "bursts", "reference", "cores"])),
        ending=draw(st.sampled_from(["finished", "finished", "stopped", "crashed", "hung", "unable"])),
        together=draw(st.booleans()),
        verified=draw(st.sampled_from([0, 1 << 50])),
    )


@given(st.lists(runs(), max_size=6))
def test_findings_and_diagnosis_fail_exactly_when_a_run_did(some_runs):
    evidence = Evidence(stress=machine(3, *some_runs))
    assert msgspec.json.decode(msgspec.json.encode(evidence), type=Evidence) == evidence
    failed = any(r.ending in ("crashed", "hung") or any(t.wrong_words for t in r.tests.values()) for r in some_runs)
    diagnosis = diagnose(evidence, KNOWLEDGE)
    assert any(finding.status == "fail" for finding in stress_findings(evidence.stress, KNOWLEDGE)) == failed
    assert (diagnosis.symptom != "none") == bool(diagnosis.causes) == failed
