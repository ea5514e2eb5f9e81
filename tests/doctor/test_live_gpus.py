"""The checks that go through NVML, against a stand-in for the hardware."""

import subprocess
import sys

import psutil
import pytest

from stallwart.evidence.machine import blank_machine
from stallwart.machine.files import Files
from stallwart.machine.gpus import is_orphaned_worker, read_live_gpus
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import A100, RTX_4090, causes, judge, lay_out, only

HEALTHY = {
    "GetName": A100,
    "GetCudaComputeCapability": [8, 0],
    "GetEccMode": [1, 1],
    "GetTotalEccErrors": 0,
    "GetRemappedRows": [1, 0, 0, 0],
    "GetCurrentClocksEventReasons": 0x1 | 0x4,
    "GetGpcClkVfOffset": 0,
    "GetCurrPcieLinkWidth": 16,
    "GetMaxPcieLinkWidth": 16,
    "GetPcieReplayCounter": 3,
    "GetNvLinkState": {"by_arguments": {"0": 1, "1": 1}},
    "GetNvLinkErrorCounter": 0,
    "GetComputeRunningProcesses": [],
}


@pytest.fixture
def check_gpus(fake_nvml, tmp_path):
    def check_gpus(*gpus, deadline=60, **system):
        fake_nvml(gpus=list(gpus), nvmlSystemGetDriverVersion="570.86.15", **system)
        machine = blank_machine("live")
        read_live_gpus(Files(lay_out(tmp_path, files={"proc/2/comm": "kthreadd"})), machine, deadline)
        return judge(machine)

    return check_gpus


def test_healthy_gpus_pass_each_check(check_gpus):
    findings = check_gpus(HEALTHY, HEALTHY)
    checks = (
        "driver.state",
        "gpu.memory",
        "gpu.throttling",
        "gpu.clock_offsets",
        "gpu.processes",
        "pcie.width",
        "nvlink",
    )
    assert {only(findings, check).status for check in checks} == {"ok"}


def test_what_a_card_does_not_report_is_unknown(check_gpus):
    findings = check_gpus({"GetName": RTX_4090, "GetRemappedRows": [0, 0, 0, 0]})
    checks = ("gpu.memory", "gpu.throttling", "gpu.clock_offsets", "gpu.processes", "pcie.width", "pcie.errors")
    assert {only(findings, check).status for check in checks} == {"unknown"}


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"GetHandleByIndex": {"error": 15}}, "hardware.gpu_lost"),
        ({"GetPowerUsage": {"error": 8}}, "hardware.thermal_power"),
        ({"GetFieldValues": [{"nvmlReturn": 0, "value": {"uiVal": 1}}]}, "hardware.gpu"),
        ({"GetTotalEccErrors": {"by_arguments": {"0,0": 0, "1,0": 2}}}, "hardware.gpu_memory"),
        ({"GetRemappedRows": [0, 1, 1, 0]}, "hardware.gpu_memory"),
        ({"GetRemappedRows": [0, 8, 0, 1]}, "hardware.gpu_memory"),
        ({"GetCurrentClocksEventReasons": 0x48}, "hardware.thermal_power"),
        ({"GetGpcClkVfOffset": 150}, "hardware.overclock"),
        ({"GetCurrPcieLinkWidth": 2}, "hardware.gpu_lost"),
        ({"GetPcieReplayCounter": 80_000}, "hardware.gpu_lost"),
        ({"GetNvLinkErrorCounter": 900}, "hardware.nvlink"),
        ({"GetNvLinkState": {"by_arguments": {"0": 1, "1": 0}}}, "hardware.nvlink"),
    ],
)
def test_a_faulty_gpu_is_named(check_gpus, answers, cause):
    (finding,) = [each for each in check_gpus(HEALTHY, HEALTHY | answers) if each.status in ("warn", "fail")]
    assert finding.cause == cause
    assert "GPU 1" in finding.summary


@pytest.mark.parametrize(
    ("code", "expected"), [(18, {"install.driver_mismatch"}), (15, {"hardware.gpu_lost"}), (12, set()), (4, set())]
)
def test_nvml_that_does_not_start(check_gpus, code, expected):
    findings = check_gpus(nvmlInit={"error": code})
    assert causes(findings) == expected
    assert only(findings, "driver.state").status != "ok"


def test_nvml_that_hangs_is_a_finding_and_the_rest_is_still_checked(fake_nvml):
    fake_nvml(gpus=[HEALTHY | {"GetRemappedRows": {"hang": True}}])
    findings = judge(take_snapshot(nvml_deadline=1))
    assert "did not answer" in only(findings, "driver.state").summary
    assert only(findings, "limits.open_files").status != "unknown"


def test_a_suspended_process_that_holds_memory_is_a_leftover(check_gpus):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        card = HEALTHY | {"GetComputeRunningProcesses": [{"pid": child.pid, "usedGpuMemory": 5 << 30}]}
        try:
            assert causes(check_gpus(card)) == set()
            psutil.Process(child.pid).suspend()
            assert f"kill -9 {child.pid}" in only(check_gpus(card), "gpu.processes").remedy
        finally:
            child.kill()


@pytest.mark.parametrize(("argument", "expected"), [("--local-rank=1", True), ("train.py", False)])
def test_only_a_worker_is_orphaned_by_the_loss_of_its_parent(argument, expected, monkeypatch):
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True); input()", argument], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        process = psutil.Process(child.pid)
        monkeypatch.setattr(process, "parent", lambda: psutil.Process(1))  # who adopts real orphans depends on the host
        assert is_orphaned_worker(process) == expected
        child.kill()
