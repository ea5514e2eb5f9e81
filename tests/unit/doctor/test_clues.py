"""What a machine's findings add to the diagnosis of a failure, and which of them a job is told at its start."""

import pytest

from stallwart.assessment import CPU_ONLY, DECISIVE, FIRST_COLLECTIVE, GPU_IDLE, MULTI_GPU, STRONG, Assessment, Clue
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.diagnose.machine import assess_machine, findings_for_job
from stallwart.evidence.machine import Gpu, GpuUser, blank_machine
from stallwart.machine.reports import read_reports
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import A6000, BOTH_OFF, RTX_3090, cpuinfo, examine, lay_out

BAD_DRIVER = {"gpus": [RTX_3090] * 2, "driver": "545.23.08"}
BAD_CPU = {"cpu": cpuinfo("Intel(R) Core(TM) i9-14900K", 183, "0x11d")}
AT_START = {MULTI_GPU, FIRST_COLLECTIVE}


def assess(machine, symptom, tags=(), clues=()):
    return assess_machine(machine, Assessment(symptom=symptom, tags=set(tags), clues=list(clues)), built_in_knowledge())


def weights(machine, *situation):
    return {clue.cause: clue.weight for clue in assess(machine, *situation).clues}


def test_broken_p2p_weighs_most_at_the_first_collective_and_never_proves(tmp_path):
    machine = take_snapshot(root=lay_out(tmp_path, **BAD_DRIVER))
    first, later, unsure = (weights(machine, "hang", tags)["platform.p2p"] for tags in (AT_START, {MULTI_GPU}, ()))
    assert first > later >= STRONG > unsure
    assert not any(clue.proof for clue in assess(machine, "hang", AT_START).clues)


@pytest.mark.parametrize(
    ("symptom", "tags"),
    [("none", AT_START), ("exception", AT_START), ("out_of_memory", AT_START), ("hang", {CPU_ONLY})],
)
def test_a_flaw_that_cannot_cause_the_failure_gives_no_clue(tmp_path, symptom, tags):
    assert weights(take_snapshot(root=lay_out(tmp_path, **BAD_DRIVER, **BAD_CPU)), symptom, tags) == {}


def test_a_proven_cause_is_not_doubted_for_a_flaw_of_the_machine(tmp_path):
    proof = Clue(cause="code.collective_mismatch", weight=DECISIVE, proof=True)
    assert weights(take_snapshot(root=lay_out(tmp_path, **BAD_DRIVER)), "hang", AT_START, [proof]) == {}


def test_settings_outweigh_the_iommu_once_they_have_turned_p2p_off(tmp_path):
    machine = take_snapshot(root=lay_out(tmp_path, gpus=[A6000] * 2, iommu="DMA", files={"etc/nccl.conf": BOTH_OFF}))
    found = weights(machine, "hang", AT_START)
    assert found["config.nccl"] > STRONG > found["platform.p2p"]


@pytest.mark.parametrize("symptom", ["cuda_fault", "native_crash", "wrong_result"])
def test_old_microcode_is_relevant_to_crashes(tmp_path, symptom):
    assert weights(take_snapshot(root=lay_out(tmp_path, **BAD_CPU)), symptom) == {"hardware.host": STRONG}


def test_a_gpu_that_fell_idle_strengthens_the_case_against_an_old_wsl():
    kernel = ("uname", "5.4.91-microsoft-standard-WSL2")
    dmon = ("dmon", "# gpu pwr sm mem\n" + "0 150 98 30\n" * 2 + "0 25 2 1\n" * 3)
    alone, watched = (assess(read_reports(texts), "hang") for texts in ([kernel], [kernel, dmon]))
    assert watched.tags == {GPU_IDLE}
    assert watched.clues[0].weight > alone.clues[0].weight >= STRONG


@pytest.mark.parametrize(
    ("uses_gpu", "several_gpus", "expected"),
    [
        (False, False, {"host.microcode"}),
        (True, False, {"host.microcode", "pcie.errors"}),
        (True, True, {"host.microcode", "pcie.errors", "p2p.driver"}),
    ],
)
def test_a_job_is_told_only_what_concerns_it(tmp_path, uses_gpu, several_gpus, expected):
    findings = examine(tmp_path, **BAD_DRIVER, **BAD_CPU, card={"aer_dev_fatal": "TOTAL_ERR_FATAL 1"})
    assert {each.check for each in findings_for_job(findings, uses_gpu=uses_gpu, several_gpus=several_gpus)} == expected


def test_a_hang_with_p2p_already_off_counts_against_p2p():
    machine = read_reports([("command", "NCCL_P2P_DISABLE=1 torchrun train.py")])
    assert weights(machine, "hang", AT_START)["platform.p2p"] < 0


def test_a_local_interface_is_suspected_only_in_a_job_that_spans_machines():
    machine = read_reports([("env", "NCCL_SOCKET_IFNAME=docker0")])
    assert weights(machine, "hang", AT_START) == {}
    assert weights(machine, "hang", {*AT_START, "multi_node"}) == {"config.network_interface": STRONG}


@pytest.mark.parametrize(
    ("state", "blamed"), [("orphan", True), ("zombie", False), ("gone", False), ("running", False)]
)
def test_a_crashed_jobs_own_processes_are_not_blamed_for_its_lack_of_memory(state, blamed):
    machine = blank_machine("live")
    machine.gpus = [Gpu(index=0, users=[GpuUser(pid=7, state=state)])]
    assert ("resource.gpu_memory" in weights(machine, "out_of_memory")) == blamed
