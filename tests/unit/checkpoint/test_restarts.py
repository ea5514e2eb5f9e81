"""How a restart reads the steps that a Checkpointer reports."""

import dataclasses

from stallwart.policy.restart import Attempt, got_further, seconds_lost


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
