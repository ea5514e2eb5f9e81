"""A file is the job's own, and output on its way through us survives our death."""

import os
import socket
import subprocess
import sys
import time

import pytest

from tests.support.supervised import wait_until

LINES = 200_000


@pytest.mark.parametrize("name", ["log", os.devnull])
def test_a_file_is_handed_over_with_its_offset(bench, name):
    job = bench.script("""
        import os, sys
        print("abc", flush=True)
        print(sys.stdout.tell(), os.readlink("/proc/self/fd/1"), file=sys.stderr)
        os.path.isfile("/dev/stdout") and os.fsync(1)
    """)
    with open(bench.folder / name, "wb") as file:
        outcome = bench.run(job, stdout=file)
    assert (outcome.status, outcome.stderr) == (0, f"{4 * (name == 'log')} {bench.folder / name}\n")


def test_only_this_runs_part_of_a_file_is_evidence(bench):
    (bench.folder / "stderr").write_text("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    outcome = bench.run(["sh", "-c", "echo 'CUDA error: unspecified launch failure' >&2; exit 1"], "--job-dir kept")
    assert outcome.incident["symptom"] == "cuda_fault"
    assert bench.read("kept/incident-1/output.log") == "CUDA error: unspecified launch failure\n"


def test_a_file_that_was_emptied_is_read_from_its_start(bench):
    script = "seq 1000 >&2; sleep 1; echo 'CUDA error: unspecified launch failure' > /dev/stderr; exit 1"
    assert bench.run(["sh", "-c", script]).incident["symptom"] == "cuda_fault"


def test_our_notice_in_the_jobs_file_is_neither_progress_nor_evidence(bench):
    outcome = bench.run(["sh", "-c", "printf 50%% >&2; sleep 600"], "--hang-timeout 6 --job-dir kept")
    assert (outcome.status, bench.read("kept/incident-1/output.log")) == (124, "50%")
    assert outcome.stderr.startswith("50%\nstallwart: no progress")
    assert "went on" not in outcome.stderr


@pytest.mark.parametrize("channel", ["stalled pipe", "flowing pipe", "stalled socket"])
def test_nothing_is_lost_or_repeated_when_the_supervisor_is_killed(bench, channel):
    ours, theirs = (each.detach() for each in socket.socketpair()) if "socket" in channel else os.pipe()
    process = bench.start(bench.command(["seq", str(LINES * 10)]), stdout=theirs)
    os.close(theirs)
    with open(ours, "rb") as reader:
        data = reader.read(100_000 if "stalled" in channel else 4_000_000)
        time.sleep(1 if "stalled" in channel else 0)
        process.kill()
        data += reader.read()
    process.wait()
    assert data == subprocess.run(["seq", str(LINES * 10)], capture_output=True, check=True).stdout


def test_a_reader_that_waits_for_the_end_first_gets_a_full_pipes_worth(bench):
    job = bench.script("""
        import os, time
        for size in [10] * 36 + [4096, 10] * 8 + [4096] * 6:
            os.write(1, bytes(size))
            time.sleep(0.02)
    """)
    process = bench.start(bench.command(job), stdout=subprocess.PIPE)
    assert process.wait(60) == 0
    with process.stdout:
        assert len(process.stdout.read()) == 440 + 14 * 4096


def test_a_reader_that_has_had_enough_is_no_incident(bench):
    process = bench.start(bench.command([sys.executable, "-c", "while True: print(1)"]), stdout=subprocess.PIPE)
    wait_until(process.stdout.readline)
    process.stdout.close()
    outcome = bench.finish(process)
    assert (outcome.status != 0, outcome.report["incidents"]) == (True, [])
    assert "stallwart" not in outcome.stderr


def test_a_closed_pipe_inside_the_job_is_not_put_down_to_a_data_loader(bench):
    outcome = bench.run(["bash", "-c", f"set -o pipefail; {sys.executable} -c 'while True: print(1)' | head -n 1"])
    assert [(each["id"], each["confidence"]) for each in outcome.incident["causes"]] == [("code.exception", "possible")]
    assert "whose reader had ended" in outcome.incident["causes"][0]["summary"]
