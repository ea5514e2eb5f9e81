"""The active checks with injected faults, against real PyTorch on stand-in GPUs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from stallwart.doctor.children import CheckTask, run_together


@pytest.fixture
def fake_cuda(fake_nvml, monkeypatch):
    def describe(fault):
        fake_nvml(
            gpus=[{"GetUUID": f"GPU-card{n}", "GetComputeRunningProcesses": []} for n in (0, 1)],
            nvmlSystemGetDriverVersion="570.86.15",
        )
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("fake_cuda")), prepend=os.pathsep)
        monkeypatch.setenv("FAKE_CUDA", fault)

    return describe


def workers_of(process):
    children = (child.as_dict(["cmdline"]) | {"process": child} for child in process.children())  # None for a zombie
    return [child["process"] for child in children if "worker.py" in "".join((child["cmdline"] or [])[-1:])]


def test_lost_data_is_caught_and_cured_with_real_pytorch(stallwart, fake_cuda, tmp_path):
    fake_cuda("zeros")
    arguments = ("--active", "--json", "--python", sys.executable, "--timeout", 120, "--save", tmp_path / "m.json")
    result = stallwart("doctor", *arguments, timeout=230)
    found = {
        each["check"]: each for each in json.loads(result.stdout)["findings"] if each["check"].startswith("active")
    }
    assert result.returncode == 1
    assert {check: each["details"].get("cure", each["status"]) for check, each in found.items()} == {
        "active.compute": "ok",
        "active.peer_copy": "through_host",
        "active.all_reduce": "p2p_off",
        "active.all_reduce_one_process": "p2p_off",
    }
    assert all("all zeros" in each["evidence"][0]["text"] for each in found.values() if each["status"] == "fail")
    (tmp_path / "job.log").write_text("")
    diagnosis = json.loads(stallwart("explain", "--json", "--hung", tmp_path).stdout)
    assert diagnosis["causes"][0]["id"] == "platform.p2p"


def test_a_real_hang_ends_at_the_deadline_and_leaves_no_process(fake_cuda):
    fake_cuda("hang")
    (result,) = run_together([CheckTask(kind="all_reduce", ordinals=[0, 1])], sys.executable, 0.5)
    assert (result.outcome, workers_of(psutil.Process())) == ("hung", [])


def test_a_worker_that_crashes_is_an_error(tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho last words\nkill -SEGV $$\n")
    python.chmod(0o755)
    (result,) = run_together([CheckTask(kind="compute", ordinals=[0])], str(python), 60)
    assert (result.outcome, result.detail) == ("error", "Killed by signal 11 (Segmentation fault): last words")


def test_ending_the_command_ends_its_workers(fake_cuda):
    fake_cuda("hang")
    command = [sys.executable, "-m", "stallwart", "doctor", "--active", "--python", sys.executable]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as doctor:
        doctor.stderr.readline()
        while not (workers := workers_of(psutil.Process(doctor.pid))):
            time.sleep(0.01)
        doctor.terminate()
    assert doctor.returncode == 128 + signal.SIGTERM
    assert not psutil.wait_procs(workers, timeout=30)[1]
