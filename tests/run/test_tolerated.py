"""Real jobs that are alive although they look idle, or that go on after a part of them has failed."""

import subprocess
import sys

import pytest

from tests.support.supervised import JOB_PYTHON, JOBS, STALLWART, ddp, free_port, wait_until

SOON = "--hang-timeout 2"
SWEEP = """
    import sys, time, torch.multiprocessing as mp
    def trial(rank):
        import atexit, threading
        if rank == 1:
            threading.Timer(float(sys.argv[1]), print, ("uploaded",)).start()
            raise FloatingPointError("the loss diverged")
    if __name__ == "__main__":
        try:
            mp.start_processes(trial, nprocs=2, start_method="fork")
        except mp.ProcessRaisedException:
            print("discarded")
"""


def assert_untouched(outcome):
    assert (outcome.status, outcome.report["incidents"]) == (0, [])


@pytest.mark.parametrize("clean_up", [0, 10])
def test_a_sweeps_failed_trial_is_no_incident_and_is_left_to_its_clean_up(bench, clean_up):
    outcome = bench.run([*bench.script(SWEEP), clean_up])
    assert_untouched(outcome)
    assert (outcome.stdout, outcome.stderr) == ("uploaded\ndiscarded\n", "")


def test_a_trial_that_can_never_end_is_ended_and_the_sweep_keeps_its_status(bench):
    job = bench.script(f"""
        import subprocess
        subprocess.run({[JOB_PYTHON, str(JOBS / "ddp.py"), "raise_and_linger", "--spawn", "2", "--fork"]})
    """)
    outcome = bench.run(job, env={"MASTER_PORT": free_port()})
    assert (outcome.status, outcome.verdict) == (0, ("exception", "code.exception", 1, "raise_and_linger"))


def test_a_failure_that_a_shell_swallows_gets_one_line(bench):
    outcome = bench.run(["sh", "-c", '"$@" || true', "-", *ddp("raise_in_one")])
    assert_untouched(outcome)
    (line,) = [line for line in outcome.stderr.splitlines() if "stallwart" in line]
    assert line.startswith("stallwart: rank ")
    assert line.endswith("but the command exited with status 0")


def test_a_run_inside_the_job_keeps_its_own_time_out_and_gives_the_only_diagnosis(bench):
    job = bench.script("import time\ntime.sleep(7)\nraise ValueError('bad sample')")
    outcome = bench.run(["sh", "-c", '"$@"; exit $?', "-", *STALLWART, "run", "--", *job], SOON)
    assert (outcome.status, outcome.report["incidents"]) == (1, [])
    assert outcome.stderr.count("--- stallwart") == 1


@pytest.mark.parametrize("options", [SOON, f"{SOON} --no-probe"])
@pytest.mark.parametrize(
    "loop",
    [
        "for _ in range(20): time.sleep(0.35)",
        "with ThreadPoolExecutor() as pool: list(pool.map(time.sleep, [0.35] * 20 * pool._max_workers))",
        "import asyncio\nasync def main():\n for _ in range(20): await asyncio.sleep(0.35)\nasyncio.run(main())",
    ],
    ids=["counting", "getting results", "asyncio"],
)
def test_python_that_advances_is_alive_without_pytorch(bench, loop, options):
    assert_untouched(bench.run(bench.script(f"import time\nfrom concurrent.futures import *\n{loop}"), options))


@pytest.mark.parametrize("options", ["--hang-timeout 5", "--hang-timeout 5 --no-probe"])
def test_so_is_a_script_that_keeps_reaching_new_lines(bench, options):
    assert_untouched(bench.run(bench.script("import time\n" + "time.sleep(1.2)\n" * 8), options))


@pytest.mark.parametrize("form", ['-c "$0"', '- <<< "$0"'])
def test_so_it_is_without_a_file(bench, form):
    loop = "import time\nfor _ in range(20): time.sleep(0.35)"
    assert_untouched(bench.run(["bash", "-c", f"{sys.executable} {form}", loop], SOON))


@pytest.mark.parametrize("in_file", [True, False])
def test_python_that_only_polls_is_stopped_at_the_users_time_out(bench, in_file):
    loop = "import os, time\nwhile not os.path.exists('ready'):\n  time.sleep(0.35)"
    outcome = bench.run(bench.script(loop) if in_file else [sys.executable, "-c", loop], SOON)
    assert (outcome.status, outcome.incident["symptom"]) == (124, "hang")


@pytest.mark.parametrize(
    "serve",
    [
        "threading.Timer(7, os._exit, (0,)).start(); socketserver.TCPServer(HERE, None).serve_forever()",
        "threading.Timer(7, os._exit, (0,)).start(); socket.create_server(HERE).accept()",
        "server = socket.create_server(HERE); asyncio.run(asyncio.sleep(7))",
    ],
    ids=["socketserver", "accept", "asyncio"],
)
def test_a_server_without_requests_is_not_hung(bench, serve):
    outcome = bench.run(
        bench.script(f"import asyncio, os, socket, socketserver, threading\nHERE = '127.0.0.1', 0\n{serve}"), SOON
    )
    assert_untouched(outcome)
    assert outcome.stderr == ""


def test_an_idle_kernel_is_left_alone_and_a_stuck_cell_is_not(bench):
    from jupyter_client import BlockingKernelClient, write_connection_file

    file, _ = write_connection_file(str(bench.folder / "kernel.json"), ip=str(bench.folder / "k"), transport="ipc")
    process = bench.start(
        bench.command([sys.executable, "-m", "ipykernel_launcher", "-f", file], "--hang-timeout 3"),
        {"IPYTHONDIR": str(bench.folder)},
    )
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    client.execute("print('ready', file=open('ready', 'w'), flush=True)")
    wait_until(lambda: bench.read("ready"))
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(8)
    client.execute("import threading; threading.Event().wait()")
    assert bench.finish(process).status == 124
    client.stop_channels()
