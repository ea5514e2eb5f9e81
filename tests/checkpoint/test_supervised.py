"""The Checkpointer under `stallwart run`."""

import ast
import sys
from pathlib import Path

import pytest

from tests.checkpoint.forked_jobs import steps_on_disk, writers
from tests.checkpoint.training import train

ROOT = Path(__file__).parents[2]


@pytest.fixture
def bench(bench, tmp_path):
    yield bench
    bench.clear()  # first, or a rank would start another writer
    for writer in writers(tmp_path):
        writer.kill()


def job(bench, fault, step):
    module = [sys.executable, "-m", "tests.checkpoint.counting_job"]
    return ["env", "-C", ROOT, *module, bench.folder / "ckpt", fault, step]


def test_the_supervisor_writes_the_snapshot_when_the_writer_is_killed_too(bench):
    outcome = bench.run(job(bench, "die_with_the_writer", 35))
    assert outcome.status == 137
    assert outcome.stderr.count("saved step") == 1
    assert f"stallwart: saved step 30 in {bench.folder / 'ckpt'}\n" in outcome.stderr
    assert steps_on_disk(bench.folder / "ckpt")[-1] == 30
    assert outcome.incident["culprit"]["pid"]


def test_a_hang_is_found_and_the_restart_knows_that_it_got_no_further(bench):
    outcome = bench.run(job(bench, "hang", 35), "--hang-timeout 2 --max-restarts 5")
    assert outcome.stdout == "resumed at 0 0\nresumed at 30 30\n"
    assert (outcome.status, outcome.report["attempts"]) == (124, 2)
    assert outcome.report["gave_up"].endswith("got no further")
    assert outcome.stderr.count("saved step 30") == 1
    assert not writers(bench.folder)


def test_a_wait_for_the_disk_is_no_hang(bench):
    outcome = bench.run(job(bench, "stall_the_disk", 0), "--hang-timeout 2")
    assert (outcome.status, outcome.stderr, outcome.report["incidents"]) == (0, "", [])
    assert steps_on_disk(bench.folder / "ckpt") == [10, 50]


@pytest.mark.gpu
def test_a_restart_after_a_device_side_assert_ends_with_the_same_weights(bench, jobs, directory):
    command = [sys.executable, Path(__file__).with_name("training.py"), directory, "cuda", "index_out_of_range"]
    outcome = bench.run(command, "--max-restarts 1", {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    assert (outcome.status, outcome.incident["symptom"]) == (0, "cuda_fault")
    assert "saved step 10" in outcome.stderr
    assert ast.literal_eval(outcome.stdout) == (
        10,
        jobs.run(train, directory / "undisturbed", device="cuda")[0].weights,
    )
