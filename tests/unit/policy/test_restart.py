"""The rules for restarts, on made-up attempts."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.diagnosis import Culprit, Incident, Workaround
from stallwart.policy.restart import (
    LONGEST_PAUSE,
    Attempt,
    RestartVote,
    decide_restart,
    pause_before_next,
    reason_to_give_up,
    reason_to_veto,
    seconds_lost,
)
from stallwart.supervisor.restart import printed_position


def attempts_that_fail_at(steps, every, *, resumes):
    """A step takes a second, a start takes 3, and each attempt meets the same error at its step."""
    attempts, first, now = [], 0, 0
    for step in steps:
        saved = step // every * every
        incident = Incident(
            symptom="exception", headline=f"bad sample {step}", culprit=Culprit(location="t.py:1"), detected_at=0
        )
        attempt = Attempt(began_at=now, ended_at=now + 3 + step - first, status=1, incident=incident)
        attempt.steps, attempt.trained_from, attempt.loads = step - first, now + 3, int(first > 0)
        attempt.saved_at = now + 3 + saved - first if saved > first else None
        attempts.append(attempt)
        first, now = saved * resumes, attempt.ended_at
    return attempts


@given(st.integers(0, 500), st.integers(1, 50), st.booleans())
def test_a_bug_at_one_step_gets_exactly_two_attempts(step, every, resumes):
    attempts = attempts_that_fail_at([step, step], every, resumes=resumes)
    assert reason_to_give_up(attempts[:1]) is None
    assert reason_to_give_up(attempts)


@given(st.lists(st.integers(10, 40), min_size=2, max_size=8))
def test_a_job_that_saves_between_its_failures_goes_on_without_a_pause(gaps):
    attempts = attempts_that_fail_at(itertools.accumulate(gaps), 10, resumes=True)
    assert (reason_to_give_up(attempts), pause_before_next(attempts)) == (None, 0)


@given(st.lists(st.integers(10, 40), min_size=1, max_size=8))
def test_the_time_lost_is_the_repeated_steps_and_the_restarts(gaps):
    steps = list(itertools.accumulate(gaps))
    lost = sum(step % 10 for step in steps) + 3 * (len(steps) - 1)
    assert seconds_lost(attempts_that_fail_at(steps, 10, resumes=True)) == lost


def test_the_pause_doubles_up_to_its_limit():
    pauses = [pause_before_next(attempts_that_fail_at([0] * count, 10, resumes=True)) for count in (1, 2, 3, 4, 999)]
    assert pauses == [0, 1, 2, 4, LONGEST_PAUSE]


@given(st.integers(1, 99), st.integers(0, 10**6), st.sampled_from(["Epoch {}: step {}", "epoch={}, global_step={}/9"]))
def test_the_last_printed_position_is_read(epoch, step, form):
    assert printed_position(f"epoch 0 iter 5\n{form.format(epoch, step)}\nKilled".encode()) == (epoch, step)


P2P_OFF = Workaround(cause="platform.p2p", change={"NCCL_P2P_DISABLE": "1"}, cost="slower")
YES, HOPELESS, VETO = RestartVote(), RestartVote(hopeless="no further"), RestartVote(veto="no GPU")


@pytest.mark.parametrize(
    ("votes", "reason", "proposal"),
    [
        ([YES], None, None),
        ([HOPELESS], "no further", None),
        ([VETO], "no GPU", None),
        ([HOPELESS, YES], None, None),
        ([HOPELESS, HOPELESS], "no further", None),
        ([YES, VETO], "on node1, no GPU", None),
        ([HOPELESS, RestartVote(proposal=P2P_OFF)], None, P2P_OFF),
        ([RestartVote(replaces_gpu=True), RestartVote(proposal=P2P_OFF)], None, None),
    ],
)
def test_one_node_or_many_restart_together_with_one_change_at_a_time(votes, reason, proposal):
    decision = decide_restart([(f"node{index}", vote) for index, vote in enumerate(votes)])
    assert (decision.reason, decision.proposal) == (reason, proposal)


def test_a_job_does_not_restart_without_one_of_its_nodes():
    assert decide_restart([("a", YES)], lost=["b"], left=["c"]).reason == "b is lost"
    assert decide_restart([("a", YES)], left=["c"]).reason == "the supervisor on c has ended"


def test_a_wish_to_end_the_limit_and_a_survivor_each_forbid_a_restart():
    def veto(count=1, **last):
        return reason_to_veto([Attempt(began_at=0, ended_at=1, status=1, **last)] * count, max_restarts=2)

    assert (veto(2), veto(3)) == (None, "--max-restarts 2 is used up")
    assert veto(ended_on_purpose="it was ended with SIGINT") == "it was ended with SIGINT"
    assert veto(survivor="python (pid 7)") == "python (pid 7) of this attempt is still there"
