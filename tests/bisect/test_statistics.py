"""The search's errors, in the seeded simulations of benchmarks/bisect_trials.py."""

import runpy
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.bisect.search import FALSE_VERDICTS, Move, Search, TrialCounts, belief, payoff, stake_needed

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "bisect_trials.py"))
simulate, USELESS = BENCHMARK["simulate"], BENCHMARK["USELESS"]
counts = st.builds(TrialCounts, st.integers(0, 3000), st.integers(0, 3000))


@given(counts, counts, st.booleans())
def test_the_bet_is_fair_whatever_came_before_and_an_unclear_trial_never_helps_a_verdict(baseline, switch, failed):
    before = belief(baseline, switch)
    sides = [payoff(before, switched=switched, failed=failed) for switched in (True, False)]
    assert min(sides) >= 0
    assert sum(sides) == pytest.approx(2)
    assert (sides[0] <= 1) if failed else (sides[0] >= 1)


def test_all_confirmations_together_stay_within_the_allowance():
    assert sum(1 / stake_needed(attempt) for attempt in range(1, 1000)) < FALSE_VERDICTS < 0.01


@pytest.mark.parametrize("jobs", [("fails 30%", "fails 50%", "fails 90%"), ("bursts of 5 trials", "swings slowly")])
def test_under_one_percent_of_verdicts_are_false_on_jobs_that_fail_whatever_the_switch(jobs):
    named = [simulate(seed, USELESS[job])[0] for job in jobs for seed in range(300)]
    assert sum(switch is not None for switch in named) < 0.01 * len(named)


@pytest.mark.parametrize(("rate", "searches", "usual_trials"), [(0.3, 200, 100), (0.5, 100, 60), (1, 40, 20)])
def test_the_true_cure_is_found_from_a_rate_of_30_percent_up(rate, searches, usual_trials):
    results = [simulate(seed, lambda _: rate, remainder=0) for seed in range(searches)]
    assert sum(named == cure for named, cure, _ in results) >= 0.95 * searches
    assert sorted(trials for _, _, trials in results)[searches // 2] <= usual_trials


def test_hopeless_searches_end_soon():
    assert simulate(0, USELESS["fails 0%"]) == (None, None, 12)
    assert simulate(0, USELESS["fails 100%"]) == (None, None, 12)


@given(st.integers(0, 1 << 48), st.lists(st.booleans(), max_size=40))
def test_a_search_that_is_replayed_makes_the_same_next_move(seed, outcomes):
    live, replayed, moves = Search(seed), Search(seed), []
    live.order = ["a", "b"]
    for failed in outcomes:
        if isinstance(move := live.next(), Move):
            moves.append((move, failed and move.switch != "b"))
            live.record(move, failed=moves[-1][1])
    for move, failed in moves:
        replayed.record(move, failed=failed)
    replayed.order = live.order
    assert replayed.next() == live.next()
