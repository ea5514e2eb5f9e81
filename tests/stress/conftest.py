import json
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import msgspec
import pytest

from stallwart.evidence.stress import StressResult
from stallwart.stress.workers.nvrtc import KERNELS
from stallwart.stress.workers.task import Task

STAND_IN = Path(__file__).with_name("stand_in")


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++, to run the GPU kernels on the CPU")
    library = tmp_path_factory.mktemp("kernels") / "kernels.so"
    source = STAND_IN / "kernels_on_cpu.cpp"
    subprocess.run(["g++", "-O2", "-shared", "-fPIC", "-I", KERNELS.parent, source, "-o", library], check=True)
    return library


@pytest.fixture
def kernels(compiled_kernels, monkeypatch):
    monkeypatch.setenv("STAND_IN_KERNELS", str(compiled_kernels))


@pytest.fixture
def stand_in_gpus(kernels, fake_nvml, tmp_path, monkeypatch):
    """Return a function that makes one GPU for each fault, and returns the options that reach them."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho Welcome\nexec {shlex.join([sys.executable, str(STAND_IN / "card.py")])} "$@"\n')
    python.chmod(0o755)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def make(*faults, **answers):
        monkeypatch.setenv("STAND_IN_GPUS", json.dumps(faults))
        idle = {"GetName": "Stand-in", "GetComputeRunningProcesses": [], "GetTemperature": 60, "GetPowerUsage": 250000}
        fake_nvml(gpus=[{"GetUUID": f"GPU-{index}", **idle, **answers} for index in range(len(faults))])
        return "--python", python

    return make


@pytest.fixture
def run_test():
    """Return a function that runs one test in this process, and returns its result."""

    def run(make, *arguments, before=None, **orders):
        orders = {"seconds": 0.05, "seed": 1, "together": False, "host_bytes": 8 << 20, **orders}
        task = Task(orders, threading.Event(), lambda: None)
        test = make(task, *arguments)
        if before:
            before(test)
        task.start_clock()
        test.run()
        return msgspec.convert(task.tally, StressResult)

    return run
