"""Restarts that change the environment or check the GPUs. NVML, the driver and the machine are stand-ins."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from stallwart.history import store
from tests.doctor.described import BOTH_OFF, GTX_1080, lay_out
from tests.support.supervised import build_library, wait_until

MANY = "--max-restarts 5"
NO_PEER_ACCESS = """
    import os
    if not os.environ.get("NCCL_P2P_DISABLE") or os.environ.get("INCURABLE"):
        print("host:1:1 [0] NCCL WARN failed to open CUDA IPC handle : 217 peer access is not supported between these two devices")
        raise RuntimeError("NCCL error in: ProcessGroupNCCL.cpp:1, unhandled cuda error, NCCL version 2.21.5")
"""  # noqa: E501


def test_a_workaround_is_only_offered_unless_it_is_allowed(bench):
    outcome = bench.run(bench.script(NO_PEER_ACCESS), MANY)
    assert "With --workarounds, NCCL_P2P_DISABLE=1 would be tried" in outcome.report["gave_up"]
    assert (outcome.status, outcome.report["workarounds"]) == (1, [])


def test_a_workaround_that_helps_becomes_evidence(bench, state_home):
    outcome = bench.run(bench.script(NO_PEER_ACCESS), f"{MANY} --workarounds")
    (workaround,) = outcome.report["workarounds"]
    assert (outcome.status, workaround["change"], workaround["helped"]) == (0, {"NCCL_P2P_DISABLE": "1"}, True)
    assert f"The cost: {workaround['cost']}. The lasting fix: " in outcome.stderr
    cause = outcome.incident["causes"][0]
    assert (cause["id"], "restart" in [each["source"] for each in cause["evidence"]]) == ("platform.p2p", True)
    (saved,) = state_home.glob("runs/*/incident-1/diagnosis.json")
    assert json.loads(saved.read_text()) == outcome.incident


def test_a_workaround_that_does_not_help_is_dropped(bench):
    outcome = bench.run(bench.script(NO_PEER_ACCESS), f"{MANY} --workarounds", env={"INCURABLE": "1"})
    assert [each["helped"] for each in outcome.report["workarounds"]] == [False]
    assert (outcome.status, outcome.report["attempts"]) == (1, 2)
    assert "NCCL_P2P_DISABLE=1 did not help" in outcome.stderr


def test_a_kill_does_not_count_against_a_workaround(bench):
    script = NO_PEER_ACCESS + '    os.environ["STALLWART_ATTEMPT"] == "2" and os.kill(os.getpid(), 9)'
    outcome = bench.run(bench.script(script), f"{MANY} --workarounds")
    assert (outcome.status, outcome.report["attempts"], outcome.report["workarounds"][0]["helped"]) == (0, 3, True)


DRIVER = "int cuStreamSynchronize(void) { for (;;); } int ncclCommInitAll(void) { for (;;); }"
ON_GPU = """
    import ctypes, os, time
    cuda = ctypes.CDLL("./libcuda.so.1")
"""
FAILS_ON_THE_FIRST_GPU = """
    import os, time
    print(os.getpid())
    print(os.environ["CUDA_VISIBLE_DEVICES"], flush=True)
    if os.environ["STALLWART_ATTEMPT"] == "1":
        while not os.path.exists("seen"):
            time.sleep(0.05)
        raise RuntimeError("CUDA error: unspecified launch failure")
    assert os.environ["STALLWART_ATTEMPT"] != os.environ.get("ALSO_FAILS")
"""


@pytest.fixture
def driver(bench):
    build_library(DRIVER, bench.folder / "libcuda.so.1")


@pytest.mark.usefixtures("driver")
@pytest.mark.parametrize(
    ("machine", "call", "change"),
    [
        ({"kernel": "5.10.43.3-microsoft-standard-WSL2"}, "cuStreamSynchronize", {"CUDA_LAUNCH_BLOCKING": "1"}),
        (
            {"gpus": [GTX_1080] * 2, "files": {"etc/nccl.conf": BOTH_OFF}},
            "ncclCommInitAll",
            {"NCCL_SHM_DISABLE": "0", "NCCL_P2P_DISABLE": "0"},
        ),
    ],
)
def test_a_hang_of_the_machines_making_is_got_past(bench, machine, call, change):
    script = f"""
    import torch
    model = torch.nn.Linear(1, 1)
    if not {change!r}.items() <= dict(os.environ).items():
        model.register_forward_pre_hook(lambda *_: cuda.{call}())
    torch.nn.DataParallel(model)(torch.ones(1))
    """
    root = {"STALLWART_MACHINE_ROOT": str(lay_out(bench.folder / "machine", **machine))}
    outcome = bench.run(bench.script(ON_GPU + script), f"{MANY} --workarounds --hang-timeout 3", env=root)
    assert [(each["change"], each["helped"]) for each in outcome.report["workarounds"]] == [(change, True)]
    assert (outcome.status, outcome.report["attempts"]) == (0, 2)


def card(index, **answers):
    return {"GetName": "RTX 3090", "GetUUID": f"GPU-{index}{index}", "GetMemoryInfo": {"used": 0}, **answers}


@pytest.fixture
def fail_on_gpu(bench, fake_nvml, monkeypatch):
    """Run a job that uses GPU 0, and fails there once the GPUs have become as described."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "doctor/fake_cuda"), prepend=os.pathsep)

    def run(gpus, options="", **variables):
        fake_nvml(gpus=[card(index) for index in range(len(gpus))])
        job = bench.script(FAILS_ON_THE_FIRST_GPU)
        variables = {"CUDA_VISIBLE_DEVICES": "0,1,2", "FAKE_CUDA": "sound", **variables}
        process = bench.start(bench.command(job, f"{MANY} {options}"), variables)
        held = [{"pid": int(wait_until(lambda: bench.read("stdout")).split()[0]), "usedGpuMemory": 1 << 30}]
        fake_nvml(gpus=[{**gpus[0], "GetComputeRunningProcesses": held}, *gpus[1:]])
        wait_until(lambda: any(record.gpus for record in store.list_runs()))  # it has been seen on its GPU
        (bench.folder / "seen").touch()
        wait_until(lambda: "saved in" in bench.read("stderr"))
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        assert "restarting" not in bench.read("stderr"), "it must wait for the memory"
        fake_nvml(gpus=gpus)
        return bench.finish(process)

    return run


LOST = {"GetTemperature": {"error": 15}}


def test_a_gpu_is_tested_after_a_fault_and_then_used_again(fail_on_gpu):
    outcome = fail_on_gpu([card(0), card(1), card(2)])
    assert (outcome.status, outcome.report["attempts"], outcome.stdout.split()[-1]) == (0, 2, "0,1,2")
    assert "could not be tested" not in outcome.stderr


def test_a_gpu_that_fails_its_test_ends_the_run(fail_on_gpu):
    outcome = fail_on_gpu([card(0)], CUDA_VISIBLE_DEVICES="0", FAKE_CUDA="wrong_product")
    assert "GPU 0 is unfit: it failed a test computation" in outcome.report["gave_up"]


def test_a_lost_gpu_ends_the_run_if_the_only_spare_is_not_the_jobs(fail_on_gpu):
    outcome = fail_on_gpu([card(0, **LOST), card(1)], "--workarounds", CUDA_VISIBLE_DEVICES="0")
    assert (outcome.report["attempts"], outcome.report["gave_up"]) == (1, "GPU 0 is unfit: GPU is lost")


def test_an_idle_spare_takes_the_place_of_a_lost_gpu_for_good(fail_on_gpu):
    gpus = [card(0, **LOST), card(1, GetMemoryInfo={"used": 1 << 33}), card(2)]
    outcome = fail_on_gpu(gpus, "--workarounds", ALSO_FAILS="2")
    assert (outcome.status, outcome.stdout.split()[-1]) == (0, "GPU-22,GPU-11")
    assert "GPU 2 is taken in place of GPU 0" in outcome.stderr
