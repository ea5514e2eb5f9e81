import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.bisect.progress import Baseline, PrintedProgress
from stallwart.bisect.records import Reach, Trial, TrialFailure


def failing_at(*reaches, seconds=15.0):
    fixed = {"number": 1, "phase": "baseline", "switch": None, "change": None, "began_at": 0, "output": ""}
    failed = {"outcome": "failed", "exit_status": 1, "failure": TrialFailure(headline="It failed"), "seconds": seconds}
    return Baseline([Trial(**fixed, **failed, reach=reach) for reach in reaches], hang_timeout=30)


def test_a_switch_that_slows_the_job_must_still_make_the_steps():
    baseline = failing_at(*[Reach(steps=100, seconds=10, first_step_after=8)] * 3)
    assert not baseline.has_outlasted(Reach(steps=299, seconds=500, first_step_after=8), 500)
    assert baseline.has_outlasted(Reach(steps=300, seconds=12, first_step_after=8), 12)
    assert not baseline.has_outlasted(Reach(steps=300, seconds=11, first_step_after=8), 11)
    assert [baseline.is_too_slow(seconds) for seconds in (500, 1000)] == [False, True]


def test_few_or_scattered_failures_move_the_goal_out():
    assert not failing_at(Reach(steps=100)).has_outlasted(Reach(steps=900), 100)
    assert not failing_at(Reach(steps=10), Reach(steps=20), Reach(steps=500)).has_outlasted(Reach(steps=700), 100)
    assert not failing_at().has_outlasted(Reach(steps=10**6), 10**6)


def test_a_job_that_shows_no_progress_passes_only_once_a_hang_would_have_been_seen():
    baseline = failing_at(*[Reach(seconds=1)] * 3, seconds=1)
    assert [baseline.has_outlasted(Reach(), seconds) for seconds in (60, 80)] == [False, True]
    assert baseline.has_outlasted(Reach(steps=20, seconds=4), 4)
    after_banners = failing_at(*[Reach(repeated_lines=8, seconds=1)] * 3, seconds=1)
    assert after_banners.has_outlasted(Reach(repeated_lines=8, seconds=1), 80)
    assert not after_banners.has_outlasted(Reach(repeated_lines=7, seconds=70), 80)


@pytest.mark.parametrize(
    ("failure", "finish", "outcome"),
    [
        (Reach(steps=30), Reach(steps=29), "ended_early"),
        (Reach(steps=30), Reach(steps=30), "passed"),
        (Reach(printed_steps=5), Reach(), "ended_early"),
        (Reach(repeated_lines=8), Reach(repeated_lines=1), "ended_early"),
        (Reach(printed_steps=1, seconds=60), Reach(), "passed"),
        (Reach(repeated_lines=30), Reach(steps=5), "passed"),
    ],
)
def test_a_job_that_ends_well_must_have_reached_the_failure_point(failure, finish, outcome):
    assert failing_at(failure, failure).judge_finished(finish) == outcome


def counted(*pieces):
    printed = PrintedProgress()
    for piece in pieces:
        printed.feed(piece)
    return printed.steps, printed.repeated_lines


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("max_iter: 9000\nepoch: 100\nstep 510 loss 0.3\nstep 520 error nan\nstep 530 loss 1e-3\n", (3, 1)),
        ("[rank0] step 1\n[rank1] step 1\n[rank1] step 2\n[rank0] step 2\n", (2, 0)),
        ("Epoch 0:  50%|##  | 5/10 [00:01<00:01, 5it/s]\rEpoch 1:   0%|    | 0/10\rEpoch 1:  30%|#   | 3/10\n", (8, 0)),
        ("Loading shards: 100%|####| 40/40 [00:01<00:00]\nMap: 100%|####| 900/900 [00:01, 9 examples/s]\n", (0, 0)),
        ("retrying 1\nretrying 2\nNCCL INFO Channel 00\nNCCL INFO Channel 01\nRuntimeError: at step 7\n", (0, 0)),
        (
            "tick\n\n\n\n\ntick 2\ntick 3\nTraceback (most recent call last):\n"
            + "".join(f"a.py {n}\n" for n in range(9)),
            (0, 3),
        ),
    ],
)
def test_printed_progress_is_told_from_settings_chores_and_errors(output, expected):
    assert counted(output.encode()) == expected


@given(
    st.lists(st.sampled_from([b"step ", b"7", b"12", b"\n", b"\r", b"%|#| ", b"/", b"\xff", b"x"])), st.integers(0, 80)
)
def test_the_count_does_not_depend_on_how_the_output_arrives(words, cut):
    output = b"".join(words)
    assert counted(output[:cut], output[cut:]) == counted(output)
