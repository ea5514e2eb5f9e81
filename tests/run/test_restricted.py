"""Without the rights that a developer's own machine gives."""

import os
import shutil
import sys

import pytest

from tests.support.supervised import JOBS, STALLWART, forked, wait_until

NO_PTRACE = [sys.executable, JOBS / "no_ptrace.py"]
HOLDS_THE_GIL = "import ctypes\ndef hold(): ctypes.PyDLL(None).sleep(3600)\nhold()"
as_root = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")


def without(capability):
    return ["setpriv", f"--bounding-set=-{capability}", f"--inh-caps=-{capability}"]


@pytest.mark.parametrize(("scenario", "function"), [("hold_gil", "hold_gil"), ("loader_blocks", "take_lock_twice")])
def test_the_probe_gives_the_stacks_where_ptrace_is_denied(bench, scenario, function):
    outcome = bench.finish(bench.start([*NO_PTRACE, *bench.command(forked(scenario), "--hang-timeout 4")]))
    assert (outcome.status, outcome.verdict[2:]) == (124, (1, function))
    assert "ptrace is denied" in outcome.stderr


def test_so_it_does_in_a_script_without_pytorch(bench):
    outcome = bench.finish(bench.start([*NO_PTRACE, *bench.command(bench.script(HOLDS_THE_GIL), "--hang-timeout 2")]))
    assert (outcome.status, outcome.verdict[3]) == (124, "hold")


def test_attach_says_how_to_get_stacks_where_ptrace_is_denied(bench):
    job = bench.start(bench.script("print('started', flush=True)\n" + HOLDS_THE_GIL))
    wait_until(lambda: bench.read("stdout"))
    assert bench.start([*NO_PTRACE, *STALLWART, "attach", job.pid, "--seconds", 2, "--native"]).wait(60) == 0
    assert f"stallwart attach {job.pid}" in " ".join(bench.read("stdout").split())


def test_native_frames_need_no_privilege(bench):
    unprivileged = without("all") if os.geteuid() == 0 and shutil.which("setpriv") else []
    command = bench.command(bench.script(HOLDS_THE_GIL), "--hang-timeout 2")
    stack = bench.finish(bench.start([*unprivileged, *command])).party("culprit")[0]["stack"]
    assert "libc" in stack[0]
    assert stack[-2].endswith("job.py:2 in hold")


@as_root
def test_a_process_that_will_not_die_is_named_with_its_gpu_memory(bench, fake_nvml):
    fake_nvml(gpus=[{}])
    job = ["sh", "-c", "echo $$; exec setpriv --reuid=65534 sleep 600"]
    process = bench.start([*without("kill"), *bench.command(job, "--hang-timeout 3")])
    pid = int(wait_until(lambda: bench.read("stdout")))
    fake_nvml(gpus=[{"GetComputeRunningProcesses": [{"pid": pid, "usedGpuMemory": 3 << 30}]}])
    outcome = bench.finish(process)
    assert outcome.status == 124
    assert f"sleep (pid {pid}) would not die, holding 3.0 GiB on GPU 0" in " ".join(outcome.incident["notes"])
