"""The statistics of a search: the bet is fair, and a search can be replayed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.bisect_trials import USELESS, simulate
from stallwart.bisect.search import FALSE_VERDICTS, Move, Search, TrialCounts, belief, payoff, stake_needed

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
