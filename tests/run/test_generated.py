"""Programs that cannot deadlock are never stopped: thousands on a made-up clock, and a few for real."""

import pytest

from stallwart.settings import RunSettings
from tests.run.jobs.programs import generate
from tests.support.simulated_job import SimulatedJob
from tests.support.supervised import JOB_PYTHON, JOBS, free_port

on_both = pytest.mark.parametrize("backend", ["gloo", "nccl"])


def not_finished(backend, seeds, settings=None, **shape):
    jobs = {
        seed: SimulatedJob(generate(seed, backend, **shape), backend, has_nvml=bool(settings or seed % 3))
        for seed in seeds
    }
    return [seed for seed, job in jobs.items() if job.supervise(settings) != "finished"]


@on_both
def test_no_proof_is_found_against_them(backend):
    assert not_finished(backend, range(1000)) == []


@on_both
def test_the_default_time_out_leaves_a_long_sleep_alone(backend):
    kinds = ("sleep", "poll", "compute", "child")
    assert not_finished(backend, range(1000, 1100), idle=(320, 400), busy=(320, 400), pauses=2, kinds=kinds) == []


@on_both
def test_a_short_time_out_leaves_work_alone(backend):
    assert not_finished(backend, range(2000, 2300), RunSettings(hang_timeout=5), idle=None, busy=(8, 14)) == []


@on_both
def test_the_same_programs_are_stopped_once_a_rank_calls_the_wrong_collective(backend):
    endings = []
    for seed in range(150):
        program = generate(seed, backend, pauses=0)
        for number, (kind, _, ranks) in enumerate(program.operations):
            if kind in ("all_reduce", "all_gather"):
                endings.append(SimulatedJob(program, backend, swap=(ranks[0], number)).supervise(limit=400))
                break
    assert len(endings) > 100
    assert set(endings) == {"stopped"}


@pytest.mark.parametrize(
    "device", [pytest.param([], id="gloo"), pytest.param(["--cuda"], id="nccl", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("seed", [1, 2])
def test_they_run_to_their_end(bench, seed, device):
    outcome = bench.run([JOB_PYTHON, JOBS / "generated.py", seed, *device], env={"MASTER_PORT": free_port()})
    assert (outcome.status, outcome.stdout, outcome.report["incidents"]) == (0, "finished\n", [])
