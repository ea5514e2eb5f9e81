"""Slow jobs, from made-up timings."""

import math
import random

import pytest

from stallwart.analysis.pace import Interval, PaceHistory
from stallwart.diagnose.health.slow import find_slowness
from stallwart.evidence.health import (
    EarlierPace,
    GpuState,
    HealthEvidence,
    Line,
    Pace,
    RankHealth,
    SampledLine,
    TimedStep,
)
from tests.support.simulated_steps import CAUSES, Job, Trouble, is_found, simulate

AUGMENT, BACKWARD = Line("augment", "train.py", 31), Line("main", "train.py", 60)


def rank(number, *, lines=(), gpu=None, usual=None, **pace):
    sampled = [SampledLine(*each) for each in lines]
    pace = Pace(**{"step": 0.2, "steps": 60, "is_settled": True, "lines": sampled, **pace})
    return RankHealth(rank=number, host="node", pace=pace, gpu=gpu, usual=usual and Pace(step=usual))


def judge(*ranks, **evidence):
    return find_slowness(HealthEvidence(ranks=list(ranks), **evidence))


@pytest.mark.parametrize("kind", CAUSES)
def test_each_trouble_is_warned_of_once_and_passes(kind):
    changes = simulate(Job(ranks=4), 260, 1, Trouble(kind=kind, size=0.5, rank=2, begins=60, ends=160))
    assert [(change.kind, change.warning.causes[0].id) for _, change in changes] == [
        ("new", CAUSES[kind]),
        ("passed", CAUSES[kind]),
    ]
    assert 60 < changes[0][0] < 110 < 160 < changes[1][0]


def test_most_slowdowns_of_random_jobs_are_found_with_their_rank():
    assert sum(is_found(seed)[2] == "found" for seed in range(1000, 1020)) >= 18


@pytest.mark.parametrize("seed", range(6))
def test_evaluation_warm_up_jitter_and_short_bursts_are_no_trouble(seed):
    job = Job.random(random.Random(seed))
    job.bursts_an_hour = 30
    assert simulate(job, 400, seed) == []


def test_the_line_is_that_which_the_others_lack():
    found = judge(rank(0, collective=0.1, lines=[(0.2, BACKWARD)]), rank(1, lines=[(0.1, BACKWARD), (0.1, AUGMENT)]))
    assert found.headline == "Rank 1 makes each step 2.0x longer: it spends 100 ms in `augment` (train.py:31)"


def test_under_a_trainer_the_librarys_line_is_named():
    collate = Line("collate", "trl/data.py", 9)
    found = judge(
        rank(0, collective=0.1, lines=[(0.2, BACKWARD)]), rank(1, lines=[(0.2, BACKWARD), (0.1, BACKWARD, collate)])
    )
    assert "`collate` (trl/data.py:9), called from `main`" in found.headline


def test_a_host_that_is_merely_ahead_of_another_is_no_trouble():
    lines = [(0.2, BACKWARD)]
    assert judge(rank(0, collective=0.1, on_gpu=True, lines=lines), rank(1, on_gpu=True, lines=lines)) is None


def on_idle_gpus(step, leads):
    """Two ranks with steps of one length. Rank 0 waits for as long as its host leads, and rank 1 while it lags."""
    histories = [PaceHistory(on_gpu=True) for _ in range(2)]
    for history, sign in zip(histories, (1, -1), strict=True):
        for lead in leads:
            history.add(Interval(seconds=0.25, steps=1, samples=[TimedStep(step, max(0, sign * lead), 0, 0, 0)]))
    return judge(*(RankHealth(rank=at, pace=each.pace) for at, each in enumerate(histories)))


@pytest.mark.parametrize("seed", range(5))
def test_hosts_that_take_turns_to_hold_up_idle_gpus_are_uneven_work(seed):
    turns = [side for pair in range(30) for side in random.Random(100 * seed + pair).sample([-1, 1], 2)]
    assert on_idle_gpus(0.25, [0.2 * side for side in turns]).causes[0].id == "performance.imbalance"
    assert on_idle_gpus(0.01, [0.008 * side for side in turns]) is None, "as the time slices of a shared GPU do"


def test_a_lead_that_drifts_from_one_host_to_the_other_is_no_uneven_work():
    assert on_idle_gpus(0.25, [0.2 * math.sin(step / 4) for step in range(60)]) is None


@pytest.mark.parametrize(("reason", "cause"), [(None, "performance.straggler"), ("heat", "hardware.thermal_power")])
def test_a_slow_gpu_is_blamed_only_on_its_own_word(reason, cause):
    gpu = GpuState(index=3, uuid="GPU-3", is_busy=True, throttled_by=reason)
    found = judge(*(rank(at, collective=0.1, on_gpu=True) for at in range(3)), rank(3, on_gpu=True, gpu=gpu))
    assert (found.causes[0].id, found.culprit.rank, found.culprit.gpu) == (cause, 3, reason and "GPU-3")


def test_a_throttled_gpu_that_slows_nobody_is_no_warning():
    assert judge(rank(0, on_gpu=True, gpu=GpuState(index=0, is_busy=True, throttled_by="heat"), usual=0.2)) is None


def test_a_loader_that_the_gpu_hides_starves_nobody():
    assert judge(rank(0, on_gpu=True, host_loader=0.15, loader=0.002)) is None


def test_ranks_of_different_jobs_are_not_compared():
    first, second = rank(0, collective=0.1), rank(1)
    second.world = "another"
    assert judge(first, second) is None


def test_a_slower_job_is_told_of_the_network_or_of_its_cores():
    waiting = [rank(at, collective=0.1, usual=0.1) for at in range(2)]
    assert "none is late" in judge(*waiting).causes[0].summary
    assert "lacks CPU cores" in judge(rank(0, without_core=0.09, usual=0.1)).headline


@pytest.mark.parametrize(("earlier", "headline"), [(0.19, None), (0.1, "Steps are 2.0x longer than in run 7")])
def test_a_job_is_compared_with_its_history(earlier, headline):
    found = judge(rank(0), earlier_pace=EarlierPace(run="7", step_seconds=earlier))
    assert (found and found.headline.partition(":")[0]) == headline


def test_a_thousand_ranks_with_one_slow_node():
    ranks = [rank(at, collective=0.01 if at // 8 == 5 else 0.1) for at in range(1024)]
    assert judge(*ranks).headline.startswith("Ranks 40-47 make each step 1.8x longer")
