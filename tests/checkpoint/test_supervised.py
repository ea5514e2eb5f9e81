"""The Checkpointer under `stallwart run`."""

import ast
import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

from stallwart.policy.restart import Attempt, got_further, seconds_lost
from tests.checkpoint.forked_jobs import steps_on_disk, writers
from tests.checkpoint.training import train
from tests.support.supervised import wait_until

JOB = """
import os, signal, sys, time, torch
sys.path.append({tests!r})
from tests.checkpoint.forked_jobs import writers, kill
from stallwart.checkpoint import Checkpointer

weights = torch.zeros(1000)
with Checkpointer("ckpt", {{"weights": weights}}, every=10, write_every=3600) as checkpoints:
    first = checkpoints.restore()
    print("resumed at", first, int(weights[0]), flush=True)
    for step in range(first, 50):
        {fault}
        weights += 1
        checkpoints.step()
"""


@pytest.fixture
def bench(bench, tmp_path):
    yield bench
    bench.clear()  # first, or a rank would start another writer
    for writer in writers(tmp_path):
        writer.kill()


def job(bench, fault):
    return bench.script(JOB.format(tests=str(Path(__file__).parents[2]), fault=fault))


def test_the_supervisor_writes_the_snapshot_when_the_writer_is_killed_too(bench):
    outcome = bench.run(job(bench, "if step == 35: kill(writers(os.getcwd())); os.kill(os.getpid(), 9)"))
    assert outcome.status == 137
    assert outcome.stderr.count("saved step") == 1
    assert f"stallwart: saved step 30 in {bench.folder / 'ckpt'}\n" in outcome.stderr
    assert steps_on_disk(bench.folder / "ckpt")[-1] == 30
    assert outcome.incident["culprit"]["pid"]


def test_a_hang_is_found_and_the_restart_knows_that_it_got_no_further(bench):
    outcome = bench.run(job(bench, "if step == 35: time.sleep(999)"), "--hang-timeout 2 --max-restarts 5")
    assert outcome.stdout == "resumed at 0 0\nresumed at 30 30\n"
    assert (outcome.status, outcome.report["attempts"]) == (124, 2)
    assert outcome.report["gave_up"].endswith("got no further")
    assert outcome.stderr.count("saved step 30") == 1
    assert not writers(bench.folder)


def test_a_wait_for_the_disk_is_no_hang(bench):
    run = bench.start(bench.command(job(bench, "if step == 0: writers(os.getcwd())[0].suspend()"), "--hang-timeout 2"))
    wait_until(lambda: bench.read("stdout"))
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(6)
    writers(bench.folder)[0].resume()
    outcome = bench.finish(run)
    assert (outcome.status, outcome.stderr, outcome.report["incidents"]) == (0, "", [])
    assert steps_on_disk(bench.folder / "ckpt") == [10, 50]


def attempt(restored, saved, reached, **fields):
    counts = {"restored_step": restored, "saved_step": saved, "reached_step": reached}
    return Attempt(**{"began_at": 0, "ended_at": 100, "status": 1, "saved_at": 80, **counts, **fields})


def test_progress_is_judged_by_the_step_that_was_reached():
    assert got_further([attempt(0, 20, 20), attempt(20, 30, 30)])
    assert not got_further([attempt(0, 20, 25, steps=25), attempt(20, 24, 25, steps=5)])
    assert got_further([attempt(20, 20, 20, steps=2), attempt(20, 20, 20, steps=7)])


def test_time_is_lost_from_the_snapshot_that_the_next_attempt_resumed_from():
    failed, resumed = attempt(0, 40, 45), attempt(40, 50, 50, began_at=100, status=0)
    assert seconds_lost([failed, resumed]) == 20
    assert seconds_lost([failed, dataclasses.replace(resumed, restored_step=10)]) == 80


@pytest.mark.gpu
def test_a_restart_after_a_device_side_assert_ends_with_the_same_weights(bench, jobs, folder):
    command = [sys.executable, Path(__file__).with_name("training.py"), folder, "cuda", "index_out_of_range"]
    outcome = bench.run(command, "--max-restarts 1", {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"})
    assert (outcome.status, outcome.incident["symptom"]) == (0, "cuda_fault")
    assert "saved step 10" in outcome.stderr
    assert ast.literal_eval(outcome.stdout) == (10, jobs.run(train, folder / "undisturbed", device="cuda")[0].weights)
