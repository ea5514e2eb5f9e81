"""Whole searches, with real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from stallwart.bisect.journal import read_contents
from stallwart.bisect.runner import end_leftovers
from tests.support.supervised import wait_until

JOBS = Path(__file__).with_name("jobs")


@pytest.fixture
def warm(bench, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    server = bench.start([sys.executable, JOBS / "warm.py", "serve"], {"TEST_BENCH": "the server"})
    wait_until((bench.folder / "warm.ready").exists)
    yield [sys.executable, "-S", JOBS / "warm.py"]
    os.killpg(server.pid, signal.SIGKILL)
    server.wait()


def statuses(report):
    return {switch["name"]: switch["status"] for switch in report["switches"]}


def test_finds_a_cure_by_variable_among_switches_that_only_seem_to_help(bench, state_home):
    (bench.folder / "job.sh").write_text("""
        test -e checkpoint && exit 0; touch checkpoint
        test "$NCCL_P2P_DISABLE" && exit 0
        test "$NCCL_SHM_DISABLE" && exit 7
        for step in 1 2 3 4 5 6; do echo step $step; test $step = 4 -a -z "$NCCL_IB_DISABLE" && exit 1; done
        exit 0
    """)
    job = ["sh", "job.sh", "--token", "hunter2hunter2"]
    command = bench.command(job)
    command[4:4] = ["--reset", "rm -f checkpoint"]
    outcome = bench.finish(bench.start(command, {"STALLWART_MAX_RESTARTS": "3"}))
    verdict, trials = outcome.report["verdict"], outcome.report["trials"]
    assert (outcome.status, verdict["change"], verdict["cause"]) == (0, "NCCL_IB_DISABLE=1", "network.fabric")
    outcomes = [trial["outcome"] for trial in trials if trial["switch"]]
    assert outcomes[:3] == ["ended_early", "failed_otherwise", "passed"]
    assert statuses(outcome.report).items() >= {("no-p2p", "ended_early"), ("no-workers", "skipped")}
    assert outcome.stderr.index("no-infiniband") < outcome.stderr.index("many times") < outcome.stderr.index("failed")
    assert "NCCL_IB_DISABLE=1 stops the failure." in outcome.stdout
    assert "step 4" in Path(outcome.report["folder"], trials[0]["output"]).read_text()
    stored = b"".join(file.read_bytes() for file in state_home.rglob("*") if file.is_file())
    assert b"hunter2" not in stored + (outcome.stdout + outcome.stderr + bench.read("report.json")).encode()
    assert (state_home / "bisect").stat().st_mode & 0o077 == 0
    assert outcome.leftovers == []


def test_finds_a_cure_by_a_dataloader_switch_and_the_probe_applies_the_others_too(bench, warm):
    outcome = bench.run([*warm, JOBS / "loading.py"], "--only no-pinning,no-workers")
    verdict, first = outcome.report["verdict"], outcome.report["trials"][0]
    assert "the handle belongs to another process" in Path(outcome.report["folder"], first["output"]).read_text()
    assert (verdict["change"], verdict["cause"]) == ("num_workers=0", "code.dataloader")
    assert statuses(outcome.report) == {"no-workers": "confirmed", "no-pinning": "skipped"}

    seen, _ = bench.under_switch([*warm, JOBS / "switched.py"], "no-pinning")
    assert seen == {"cudnn": True, "pins": False, "worker": True}
    seen, notes = bench.under_switch([sys.executable, JOBS / "switched.py"], "no-cudnn")
    assert seen == {"cudnn": False, "pins": True, "worker": True}
    assert notes == {"loaded", "no-cudnn", "no-pinning", "no-workers"}


def test_a_long_job_is_cut_short_and_neither_a_signal_nor_a_kill_loses_a_trial(bench, state_home):
    job = bench.script("""
        import itertools, os, signal, subprocess, time
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        trial = os.path.basename(os.environ["STALLWART_BISECT"])
        for step in itertools.count(1):
            print("step", step)
            time.sleep(0.02)
            if step == 5 and trial == "trial-1":
                time.sleep(600)
            if step == 5 and trial == "trial-2":
                os._exit(1)
            if step == 5 and trial == "trial-4":
                signal.signal(signal.SIGTERM, signal.SIG_IGN if os.path.exists("stubborn") else signal.SIG_DFL)
                open("waiting", "w").close()
                while True:
                    print("wait")
                    time.sleep(0.1)
    """)
    command, waiting = bench.command(job, "--hang-timeout 2"), bench.folder / "waiting"
    first = bench.start(command)
    wait_until(waiting.exists)
    first.send_signal(signal.SIGINT)
    outcome = bench.finish(first)
    trials = outcome.report["trials"]
    assert (outcome.status, outcome.report["ending"], outcome.leftovers) == (130, "interrupted", [])
    assert trials[0]["failure"]["symptom"] == "hang"
    assert [(each["outcome"], each["exit_status"]) for each in trials] == [
        ("failed", 124),
        ("failed", 1),
        ("passed", None),
    ]
    assert trials[2]["reach"]["printed_steps"] >= 25

    waiting.unlink()
    (bench.folder / "stubborn").touch()
    second = bench.start(command)
    wait_until(waiting.exists)
    second.kill()
    second.wait()
    wait_until(lambda: not bench.processes())
    assert "Going on after trial 3" in bench.read("stderr")
    (journal,) = state_home.glob("bisect/*/journal.json")
    assert [trial.began_at for trial in read_contents(journal).trials] == [trial["began_at"] for trial in trials]


def test_a_variable_that_the_script_overrides_is_no_test(bench):
    job = bench.script("""
        import os
        os.environ["NCCL_P2P_DISABLE"] = "0"
        os._exit(1)
    """)
    assert statuses(bench.run(job, "--only no-p2p").report) == {"no-p2p": "overridden"}


def test_the_budget_ends_a_trial_that_is_under_way(bench):
    outcome = bench.run(["sleep", "600"], "--budget 0.5")
    assert (outcome.status, outcome.report["ending"], outcome.report["trials"]) == (3, "out_of_time", [])
    assert outcome.leftovers == []


def test_a_command_that_cannot_start_is_an_error_and_no_failure_to_cure(bench):
    outcome = bench.run(["no-such-program"])
    assert (outcome.status, outcome.report) == (127, {})
    assert outcome.stderr.endswith("stallwart: no-such-program: command not found\n")


def test_what_a_killed_search_left_running_is_ended_and_nothing_else(tmp_path):
    ours, other = (
        subprocess.Popen(["sleep", "600"], env={**os.environ, "STALLWART_BISECT": str(tmp_path / name / "trial-3")})
        for name in ("ours", "other")
    )
    try:
        assert end_leftovers(tmp_path / "ours") == []
        assert (ours.wait(10), other.poll()) == (-15, None)
    finally:
        for process in (ours, other):
            process.kill()
            process.wait()
