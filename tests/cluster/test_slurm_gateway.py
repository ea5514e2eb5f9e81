import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.scheduler import slurm as gateway
from stallwart.util.hostlist import expand_hosts
from tests.cluster.slurm_cluster import NOBODY, Slurm

TASK = """
import os, signal, sys
from stallwart.scheduler import slurm
if os.environ.get("SLURM_RESTART_COUNT"):
    sys.exit(print("again on", os.environ["SLURM_JOB_NODELIST"]))
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1])
print("ready", flush=True)
if sys.argv[1] == "requeue":
    print("answer:", slurm.requeue(os.environ, sys.argv[2:]), flush=True)
else:
    signal.sigwait([signal.SIGTERM, signal.SIGUSR1])
    print("answer:", slurm.why_ending(os.environ), flush=True)
"""


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as cluster:
        (cluster.folder / "task.py").write_text(TASK)
        yield cluster


def submit(slurm, arguments, *options):
    return slurm.submit(f"srun -N1 -n1 {sys.executable} {slurm.folder}/task.py {arguments}", *options)


def answer(slurm, job):
    return slurm.wait_for_output(job, "answer:").partition("answer: ")[2].partition("\n")[0]


def inside(slurm, job, **more):
    """The environment of the job, for a caller that reaches the controller through the switch, as an ordinary user."""
    directory = slurm.folder / "bin"
    directory.mkdir(exist_ok=True)
    enter = f"nsenter --net=/run/netns/{slurm.hosts.switch} setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"
    script(directory, "scontrol", f'exec {enter} {shutil.which("scontrol")} "$@"')
    path = f"{directory}:{os.environ['PATH']}"
    return {"PATH": path, "SLURM_CONF": str(slurm.folder / "slurm.conf"), "SLURM_JOB_ID": job, **more}


def script(directory, name, text):
    (directory / name).write_text(f"#!/bin/sh\n{text}\n")
    (directory / name).chmod(0o755)


spans = st.builds(
    lambda low, more, width: f"{low:0{width}}" + (f"-{low + more:0{width}}" if more else ""),
    *(st.integers(0, 110), st.integers(0, 3), st.integers(1, 4)),
)
brackets = st.builds(
    "{}[{}]".format, st.sampled_from(["n", "gpu-", "r2x"]), st.lists(spans, min_size=1, max_size=3).map(",".join)
)
patterns = st.sampled_from(["login", "n07", "a.b"]) | st.lists(brackets, min_size=1, max_size=2).map("".join)


@given(st.lists(patterns, min_size=1, max_size=3).map(",".join))
def test_hosts_are_expanded_as_slurm_does(slurm, text):
    assert expand_hosts(text) == slurm.command("scontrol", "show", "hostnames", text).split()


def test_every_ending_is_told_apart(slurm):
    options = {
        "cancelled": ["-w", "node0"],
        "requeued": ["-w", "node0"],
        "signalled": ["-w", "node0", "--time=600"],
        "warned": ["-w", "node0", "--time=2"],
        "grace": ["-w", "node1", "--partition=graceful"],
        "pre-empted": ["-w", "node1"],
    }
    jobs = {name: submit(slurm, "why", *words) for name, words in options.items()}
    for job in jobs.values():
        slurm.wait_for_output(job, "ready")
    slurm.command("scancel", jobs["cancelled"])
    slurm.command("scontrol", "requeue", jobs["requeued"])
    slurm.command("scancel", "--signal=TERM", jobs["signalled"])
    slurm.command("scancel", "--signal=USR1", jobs["warned"])
    slurm.submit("true", "--partition=urgent", "--exclusive", "-w", "node1")
    assert {name: answer(slurm, job) for name, job in jobs.items()} == {
        "cancelled": "cancelled",
        "requeued": "requeue",
        "signalled": "None",
        "warned": "time_limit",
        "grace": "preemption",
        "pre-empted": "preemption",
    }
    slurm.command("scancel", *jobs.values(), check=False)


def test_a_lost_node_is_told_with_and_without_a_requeue(slurm):
    jobs = [submit(slurm, "why", "-N2", "-w", "node0,node2", option) for option in ("--requeue", "--no-requeue")]
    for job in jobs:
        slurm.wait_for_output(job, "ready")
    slurm.command("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    try:
        assert [answer(slurm, job) for job in jobs] == ["node_failure"] * 2
    finally:
        slurm.command("scancel", *jobs, check=False)
        slurm.command("scontrol", "update", "NodeName=node2", "State=RESUME", check=False)  # it may be back


def test_a_job_requeues_itself_without_a_host_and_another_reaches_its_limit(slurm):
    late = submit(slurm, "why", "--time=10", "-w", "node1")
    slurm.wait_for_output(late, "ready")
    slurm.time_out(late)
    job = submit(slurm, "requeue node0.example.org", "--exclude=node1")
    assert answer(slurm, job) == "None"
    assert slurm.wait(job, "COMPLETED")["ExcNodeList"].replace("node1,node0", "node[0-1]") == "node[0-1]"
    assert "again on node2" in slurm.output(job)
    assert answer(slurm, late) == "time_limit"


def test_an_ordinary_user_requeues_one_task_of_an_array(slurm):
    array = slurm.submit("sleep 200", "--array=0-1", user=NOBODY)
    for task in (0, 1):
        slurm.wait(f"{array}_{task}", "RUNNING")
    environment = inside(slurm, array, SLURM_ARRAY_JOB_ID=array, SLURM_ARRAY_TASK_ID="1")
    assert slurm.show(f"{array}_1")["JobId"] == array
    assert gateway.requeue(environment, ["node0"]) is None
    assert gateway.requeue(environment, ["node1"]) is None  # as another task of the same run would
    other, own = (slurm.show(f"{array}_{task}") for task in (0, 1))
    assert (other["Restarts"], other["JobState"], other["ExcNodeList"]) == ("0", "RUNNING", "(null)")
    assert (own["Restarts"], expand_hosts(own["ExcNodeList"])) == ("1", ["node0", "node1"])
    assert own["Priority"] != "0"
    slurm.command("scancel", array)


@pytest.mark.parametrize(
    ("options", "host", "reason"),
    [
        ("--no-requeue", "node0", "sbatch --requeue"),
        ("--nodelist=node0", "node0", "asks for node0"),
        ("--nodes=3", "node0", "needs 3 nodes, and partition normal would have 2"),
        ("--job-name=x JobState=PENDING Restarts=9", "node[0-2]", "knows no node"),
    ],
)
def test_a_job_that_could_not_run_again_is_left_running(slurm, options, host, reason):
    job = slurm.submit("sleep 200", options, user=NOBODY)
    slurm.wait(job, "RUNNING")
    assert reason in gateway.requeue(inside(slurm, job), [host])
    assert slurm.show(job)["JobState"] == "RUNNING"
    slurm.command("scancel", job)


def test_a_cancelled_job_stays_cancelled(slurm):
    job = slurm.submit("sleep 200", user=NOBODY)
    slurm.wait(job, "RUNNING")
    slurm.command("scancel", job)
    assert gateway.requeue(inside(slurm, job), []) == "the job has been cancelled"


def test_a_silent_scontrol_is_abandoned_and_has_no_blocked_signal(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f"#!{sys.executable} -IS\nimport time\ntime.sleep(200)\n")
    (tmp_path / "scontrol").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        assert "SigBlk:\t0000000000000000" in gateway._run(environment, "cat", "/proc/self/status")
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    monkeypatch.setattr(gateway, "DEADLINE", 0.2)
    assert gateway.why_ending(environment) is None
    assert gateway.requeue(environment, []) == "scontrol did not answer within 0.2 s"


def test_the_cluster_leaves_nothing_behind_when_a_test_fails():
    cluster = Slurm(1)
    with contextlib.suppress(ZeroDivisionError), cluster:
        job = cluster.submit("srun sh -c 'echo pid $$ .; exec sleep 200'")
        task = psutil.Process(int(cluster.wait_for_output(job, " .").split()[1]))
        raise ZeroDivisionError
    assert not task.is_running() or task.status() == psutil.STATUS_ZOMBIE
    assert not cluster.folder.exists()
    assert not Path("/run/netns", cluster.hosts.switch).exists()


def test_a_command_that_a_signal_ends_is_run_again(tmp_path):
    script(tmp_path, "scontrol", f"mkdir {tmp_path}/once 2>/dev/null && kill -TERM $$\necho second try")
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "7"}
    assert gateway._run(environment, "scontrol") == "second try\n"
    script(tmp_path, "scontrol", "kill -TERM $$")
    assert gateway.requeue(environment, []) == "scontrol was killed"
