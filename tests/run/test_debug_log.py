"""STALLWART_DEBUG shows each decision with its reason, and the whole traceback of an error of ours."""

import sys


def test_it_gives_the_reasons_and_changes_no_decision(bench):
    job = bench.script("import threading\nthreading.Event().wait()")
    outcome = bench.run(job, "--hang-timeout 3 --job-dir kept", {"STALLWART_DEBUG": "1"})
    lines = [line for line in outcome.stderr.splitlines() if line.startswith("stallwart: debug")]
    assert "job.py:2 in <module>): wait: the hang timeout has not passed" in lines[0]
    assert any(line.endswith("stop: the hang timeout has passed") for line in lines)
    assert any("sending SIGTERM to pids" in line for line in lines)
    assert (outcome.status, bench.read("kept/incident-1/output.log")) == (124, "")


def test_a_file_gets_our_traceback_without_secrets(bench):
    secret = "a1b2c3d4" * 5
    broken = "import os, stallwart.supervisor.sampler as s; s.analyse = lambda _: {}[os.environ['HF_TOKEN']]"
    command = [
        sys.executable,
        "-c",
        f"{broken}; from stallwart.cli.main import main; main()",
        *bench.command(["sleep", "4"])[3:],
    ]
    outcome = bench.finish(bench.start(command, {"STALLWART_DEBUG": "debug.log", "HF_TOKEN": secret}))
    log = bench.read("debug.log")
    assert all(text in log for text in ("Traceback", "in advance", "KeyError"))
    assert (outcome.status, secret in log, "Traceback" in outcome.stderr) == (0, False, False)
    assert (bench.folder / "debug.log").stat().st_mode & 0o077 == 0


def test_a_file_that_cannot_be_written_is_named(bench):
    outcome = bench.run(["true"], env={"STALLWART_DEBUG": "missing/debug.log"})
    assert (outcome.status, outcome.stderr) == (
        2,
        "stallwart: STALLWART_DEBUG: cannot write to missing/debug.log: No such file or directory\n",
    )
