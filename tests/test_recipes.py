"""Runs the commands of docs/recipes.md as they stand, on real jobs. GPUs, drivers and machines are stand-ins."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from stallwart.checkpoint.store.directory import steps_in
from stallwart.history import store
from stallwart.stress.workers.nvrtc import KERNELS
from tests.doctor.described import A100, BOTH_OFF, GTX_1080, RTX_3090, bridge_config
from tests.recipes.hardware import Driver
from tests.recipes.page import first_invented, recipes
from tests.support.supervised import Bench, build_library, free_port

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler for the stand-in driver")

TESTS = Path(__file__).parent
JOBS = TESTS / "recipes" / "jobs"
WARM_WORKERS = TESTS / "recipes" / "warm_workers.py"
# A frozen call spins. To spare the CPU, CUDA's rests once it has ignored a SIGTERM, and NCCL's always.
FROZEN = """
    #include <signal.h>
    #include <unistd.h>
    static void rest(int number) { for (;;) usleep(100000); }
    int cuStreamSynchronize(void) { signal(SIGTERM, rest); for (;;); }
    int ncclCommInitAll(void) { rest(0); }
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A directory for the PATH, with `stallwart` and `python`."""
    directory = tmp_path_factory.mktemp("programs")
    python, warm = shlex.quote(sys.executable), shlex.quote(str(WARM_WORKERS))
    scripts = {
        "stallwart": f'exec {python} -m stallwart "$@"',
        "python": f'case "$*" in *worker.py | *workers.main*) exec {python} -S {warm} "$@";; esac\nexec {python} "$@"',
    }
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\nexport WORKERS_DIRECTORY={shlex.quote(str(directory))}\n{script}\n")
        (directory / name).chmod(0o755)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, WARM_WORKERS, "serve"]
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline()
        yield directory
        server.kill()


class Reader(Bench):
    """Someone who follows a recipe."""

    def __init__(self, directory, driver):
        super().__init__(directory)
        self.driver, self.steps = driver, []

    def open(self, title, **jobs):
        self.steps = recipes()[title]
        for name, job in jobs.items():
            shutil.copy(JOBS / job, self.folder / f"{name}.py")
        shutil.copy(JOBS / "cards.py", self.folder)
        build_library(FROZEN, self.folder / "libcuda.so.1")
        shutil.copy(self.folder / "libcuda.so.1", self.folder / "libnccl.so.2")

    def type(self, command, status=0, **variables):
        """Return what the terminal shows, in one line."""
        (self.folder / "stdout").unlink(missing_ok=True)
        variables = {"MASTER_PORT": free_port(), **variables}
        outcome = self.finish(self.start(["sh", "-c", f"exec {command}"], variables, stderr=subprocess.STDOUT))
        print(f"$ {command}\n{outcome.stdout}")  # shown when the test fails
        assert (outcome.status, outcome.leftovers) == (status, [])
        return " ".join(outcome.stdout.split())

    def next(self, status=0, **variables):
        """Type the recipe's next command, and check that it prints what the page shows."""
        step = self.steps.pop(0)
        output = self.type(step.command, status, **variables)
        assert first_invented(step.shown, output) is None
        return output


@pytest.fixture
def reader(programs, tmp_path, fake_nvml, monkeypatch):
    reader = Reader(tmp_path, Driver(tmp_path, fake_nvml))
    for name in [name for name in os.environ if name.startswith(("NCCL_", "CUDA_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    monkeypatch.setenv("STALLWART_MACHINE_ROOT", str(reader.driver.root))
    monkeypatch.setenv("FAKE_CUDA", "sound")
    yield reader
    reader.driver.remove()
    reader.clear()


def assert_shows(output, *passages):
    assert [passage for passage in passages if passage not in output] == []


def incidents():
    return store.find_run(None).report.incidents


def test_the_job_freezes_on_wsl(reader):
    reader.open("The job freezes on WSL 2", train="freezes.py")
    reader.driver.install([RTX_3090], kernel="5.10.43.3-microsoft-standard-WSL2")
    for module in ("proc/driver", "sys/module"):  # WSL uses the driver of Windows
        shutil.rmtree(reader.driver.root / module)

    output = reader.next(STALLWART_HANG_TIMEOUT="2")
    assert [(each.symptom, each.causes[0].id) for each in incidents()] == [("hang", "platform.wsl")]
    assert_shows(output, "5.10.43.3", "wsl --update", "3% utilisation", "27 W", "with CUDA_LAUNCH_BLOCKING=1")
    assert re.findall(r"step (\d+) loss", output) == list(map(str, range(50))), "it must resume"
    assert not reader.steps


def test_one_gpu_fails_and_the_others_wait(reader):
    reader.open("One GPU fails, and the others wait", train="bad_card.py")
    reader.driver.install([A100] * 5)

    output = reader.next(CUDA_VISIBLE_DEVICES="0,1,2,3,4")  # unless they are ended, the ranks wait for ever
    first, second = incidents()
    for incident in (first, second):
        assert (incident.symptom, incident.culprit.rank, incident.culprit.gpu) == ("cuda_fault", 2, "GPU-card2")
        assert incident.culprit.host == socket.gethostname()
        assert [party.ranks for party in incident.parties if party.role == "culprit"] == [[2]]
    assert re.search("A consequence, not the cause|then (Connection closed|Read error)", output)
    assert "GPU-card2" in reader.read("tested").split()
    assert [each.causes[0].confidence for each in (first, second)] == ["possible", "likely"]
    assert sorted(set(map(int, re.findall(r"epoch (\d+) loss", output)))) == list(range(30))
    assert output.count("epoch 0 loss") == 1, "it must resume"
    assert not reader.steps


def test_the_first_multi_gpu_operation_never_returns(reader):
    reader.open("The first multi-GPU operation never returns", train="data_parallel.py")
    bus = {"iommu": "identity", "bridge": {"config": bridge_config(0x01)}}
    reader.driver.install([GTX_1080] * 2, files={"etc/nccl.conf": BOTH_OFF}, **bus)

    reader.next(124, STALLWART_HANG_TIMEOUT="3")
    assert [(each.symptom, each.causes[0].id) for each in incidents()] == [("hang", "config.nccl")]
    assert_shows(
        reader.next(1, FAKE_CUDA="sockets"),
        "NCCL_SHM_DISABLE=1 from /etc/nccl.conf:1",
        "The peer copy is right on GPU 0+1",
        "GPU 0+1: no end within",
        "ok p2p.iommu",
        "ok p2p.acs",
    )
    assert not reader.steps


def test_ddp_hangs_after_a_driver_upgrade(reader):
    reader.open("DDP hangs after a driver upgrade", train="first_collective.py")
    reader.driver.install([RTX_3090] * 2, driver="535.113.01")
    reader.type("stallwart run -- python train.py")
    reader.type("stallwart doctor --save other-pc.json")
    reader.driver.install([RTX_3090] * 2, driver="545.23.08")

    output = reader.next(STALLWART_HANG_TIMEOUT="3")
    assert [(each.symptom, each.causes[0].id) for each in incidents()] == [("hang", "platform.p2p")]
    assert_shows(output, "100% utilisation", "from 535.113.01 to 545.23.08", "slower", "nvidia-driver-535")
    assert [each.helped for each in store.find_run(None).report.workarounds] == [True]
    assert_shows(reader.next(), "driver 535.113.01 545.23.08")
    # NVML tells that the cards are idle only where no directory stands for the machine.
    assert_shows(reader.next(1, FAKE_CUDA="zeros", STALLWART_MACHINE_ROOT=""), "GPU 0+1 with P2P off: ok")
    assert not reader.steps


def test_launch_failures_at_random(reader):
    def install_bios(version):
        reader.driver.install([RTX_3090], files={"sys/class/dmi/id/bios_version": version}, uuid="GPU-{}")

    jobs = {"train": "checkpointed.py", "resnet": "unstable.py", "gpt": "unstable.py"}
    reader.open("`unspecified launch failure`, at random", **jobs)
    kernels, source = reader.folder / "kernels.so", TESTS / "stress/stand_in/kernels_on_cpu.cpp"
    subprocess.run(["g++", "-O1", "-shared", "-fPIC", "-I", KERNELS.parent, source, "-o", kernels], check=True)
    install_bios("0403")
    assert "Likely" not in reader.type("stallwart run -- python resnet.py", 1, FAULT="cuda 31")
    assert "Likely" not in reader.type("stallwart run -- python gpt.py", 139, FAULT="segfault 12")

    assert_shows(reader.next(1), "That points to the host, not to the code.")
    assert max(steps_in(reader.folder / "ckpt")) == 45
    tested = reader.next(STAND_IN_KERNELS=str(kernels), STAND_IN_GPUS="[null]")
    assert_shows(tested, "ok gpu-memory", "ok transfer", "host-memory: no errors", "Does not rule out")
    assert_shows(reader.next(FAULT="cuda 23"), "CUDA_LAUNCH_BLOCKING=1 0 of 1 passed")
    install_bios("2801")
    reader.type("stallwart run -- python resnet.py", FAULT="none")
    assert_shows(reader.next(), "would make it 95%")
    assert not reader.steps
