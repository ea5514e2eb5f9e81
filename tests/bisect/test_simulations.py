"""The search's error rates, in the seeded simulations of benchmarks/bisect_trials.py."""

import pytest

from benchmarks.bisect_trials import USELESS, simulate


@pytest.mark.parametrize("jobs", [("fails 30%", "fails 50%", "fails 90%"), ("bursts of 5 trials", "swings slowly")])
def test_under_one_percent_of_verdicts_are_false_on_jobs_that_fail_whatever_the_switch(jobs):
    named = [simulate(seed, USELESS[job])[0] for job in jobs for seed in range(300)]
    assert sum(switch is not None for switch in named) < 0.01 * len(named)


@pytest.mark.parametrize(("rate", "searches", "usual_trials"), [(0.3, 200, 100), (0.5, 100, 60), (1, 40, 20)])
def test_the_true_cure_is_found_from_a_rate_of_30_percent_up(rate, searches, usual_trials):
    results = [simulate(seed, lambda _: rate, remainder=0) for seed in range(searches)]
    assert sum(named == cure for named, cure, _ in results) >= 0.95 * searches
    assert sorted(trials for _, _, trials in results)[searches // 2] <= usual_trials
