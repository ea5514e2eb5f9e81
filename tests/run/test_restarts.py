"""Real jobs under --max-restarts."""

import os
import resource
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support.supervised import JOB_PYTHON, JOBS, free_port, torchrun, wait_until

RESUMABLE = JOBS / "resumable.py"
MANY = "--max-restarts 30"
ADVANCES = """
    import os, resource, signal, sys
    attempt = int(os.environ["STALLWART_ATTEMPT"])
    print("step", attempt, flush=True)
"""


def assert_gave_up(outcome, attempts, reason):
    assert (outcome.report["attempts"], outcome.leftovers) == (attempts, []), outcome.stderr[-2000:]
    assert reason in outcome.report["gave_up"]
    assert f"not restarting: {outcome.report['gave_up']}" in outcome.stderr


def test_a_job_resumes_after_a_kill(bench):
    outcome = bench.run([JOB_PYTHON, RESUMABLE, "kill", "17"], MANY)
    assert (outcome.status, outcome.report["attempts"], outcome.verdict[0]) == (0, 2, "killed")
    assert 0 < outcome.report["seconds_lost"] < outcome.report["seconds"]
    assert "attempt 2: finished" in outcome.stderr
    assert outcome.stdout == "trained from step 15\n"


def test_a_hung_job_is_restarted_with_a_fresh_store_file(bench):
    job = [*torchrun(2), RESUMABLE, "hang", "17"]
    outcome = bench.run(job, f"{MANY} --hang-timeout 3", env={"INIT_METHOD": f"file://{bench.folder}/store"})
    assert (outcome.status, outcome.report["attempts"], outcome.verdict[::2]) == (0, 2, ("hang", 1))


@pytest.mark.parametrize("fault", ["bug", "forgetful_bug"])
def test_a_bug_stops_after_the_second_attempt_whether_or_not_the_job_resumes(bench, fault):
    outcome = bench.run([JOB_PYTHON, RESUMABLE, fault, "17"], MANY)
    assert_gave_up(outcome, 2, "got no further")
    assert outcome.status == 1


def test_one_error_at_one_line_is_restarted_while_the_job_gets_further(bench):
    outcome = bench.run([JOB_PYTHON, RESUMABLE, "flaky", "7", "12"], MANY)
    assert (outcome.status, outcome.report["attempts"], len(outcome.report["incidents"])) == (0, 3, 2)


def test_twenty_restarts_start_alike_and_leak_nothing(bench):
    script = """
    ours = f"/proc/{os.getppid()}"
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    state = [resource.getrlimit(resource.RLIMIT_NOFILE), blocked, sorted(os.environ), os.listdir("/proc/self/fd")]
    print(state, file=open("states", "a"))
    print(len(os.listdir(f"{ours}/fd")), file=open("descriptors", "a"))
    if attempt <= 20:
        os.kill(os.getpid(), signal.SIGKILL)
    """
    limit = (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    job = bench.script(ADVANCES + script)
    outcome = bench.run(job, MANY, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit))
    assert (outcome.status, outcome.report["attempts"], outcome.leftovers) == (0, 21, [])
    assert outcome.stdout.splitlines() == [f"step {number}" for number in range(1, 22)]
    assert len(set(bench.read("states").splitlines())) == 1
    assert int(bench.read("descriptors").split()[-1]) < 40
    assert "attempts 1-20: killed" in outcome.stderr


def test_the_limit_holds_and_the_status_is_the_last_attempts(bench):
    outcome = bench.run(bench.script(ADVANCES + "    sys.exit(attempt)"), "--max-restarts 2")
    assert_gave_up(outcome, 3, "--max-restarts 2 is used up")
    assert outcome.status == 3


def test_what_an_attempt_leaves_running_is_gone_before_the_next(bench):
    script = "test -e pid && exec test ! -e /proc/$(cat pid)/cwd; setsid sleep 600 & echo $! > pid; exit 1"
    outcome = bench.run(["sh", "-c", script], MANY)
    assert (outcome.status, outcome.report["attempts"]) == (0, 2)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("CUDA error: no kernel image is available for execution on the device", "install.arch_unsupported"),
        ("CUDA driver version is insufficient for CUDA runtime version", "install.driver_mismatch"),
    ],
)
def test_a_bad_installation_is_not_restarted(bench, error, reason):
    assert_gave_up(bench.run(bench.script(f"raise RuntimeError({error!r})"), MANY), 1, reason)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_cancelled_job_is_not_restarted(bench, number):
    process = bench.start(bench.command(bench.script(ADVANCES + "    signal.pause()"), MANY))
    wait_until(lambda: bench.read("stdout"))
    process.send_signal(number)
    assert_gave_up(bench.finish(process), 1, number.name)


def test_nor_is_one_whose_launcher_was_told_to_end(bench):
    bench.script(ADVANCES + "    signal.pause()")
    process = bench.start(bench.command([*torchrun(1), "job.py"], MANY))
    wait_until(lambda: bench.read("stdout"))
    next(child for child in psutil.Process(process.pid).children() if "job.py" in child.cmdline()).terminate()
    assert_gave_up(bench.finish(process), 1, "its launcher was sent a signal")


def test_nor_is_one_whose_reader_has_gone(bench):
    job = bench.script("import itertools\nfor step in itertools.count(): print('step', step)")
    process = bench.start(bench.command(job, MANY), stdout=subprocess.PIPE)
    process.stdout.readline()
    process.stdout.close()
    assert_gave_up(bench.finish(process), 1, "nobody reads")


def test_attempts_that_do_not_train_are_spaced_out_and_a_signal_ends_the_pause(bench):
    process = bench.start(bench.command(["sh", "-c", "kill -9 $$"], MANY))
    wait_until(lambda: "waiting 2 s" in bench.read("stderr"))
    process.terminate()
    outcome = bench.finish(process)
    assert "waiting 1 s" in outcome.stderr
    assert (outcome.report["cancelled_by"], outcome.status) == ("SIGTERM", 137)


def test_the_next_attempt_waits_until_its_port_is_free(bench):
    port = free_port()
    script = f"""
    import socket
    if attempt == 1:
        raise OSError("lost")
    socket.create_server(("127.0.0.1", {port}))
    """
    with socket.create_server(("127.0.0.1", int(port))):
        command = bench.command(bench.script(ADVANCES + script), MANY)
        process = bench.start(command, {"RANK": "0", "WORLD_SIZE": "1", "MASTER_PORT": port})
        wait_until(lambda: "saved in" in bench.read("stderr"))
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
    outcome = bench.finish(process)
    assert (outcome.status, outcome.report["attempts"]) == (0, 2)


@pytest.mark.parametrize("options", ["--workarounds", "--warn-only --max-restarts 1", "--max-restarts -1"])
def test_options_that_contradict_each_other_start_nothing(bench, options):
    assert (bench.run(["touch", "ran"], options).status, os.path.exists(bench.folder / "ran")) == (2, False)
