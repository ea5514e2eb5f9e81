"""The status and the events that callbacks get."""

import pytest

from stallwart.callbacks import Callback, CallbackList, Run
from stallwart.collect.messages import ProbeReport, Progress
from stallwart.diagnosis import RunReport
from stallwart.evidence.status import JobStatus, RankStatus
from stallwart.settings import RunSettings


def status(*ranks):
    """Each is a rank, a pid and its steps."""
    ranks = tuple(RankStatus(rank=rank, pid=pid, started_at=pid, steps=steps) for rank, pid, steps in ranks)
    return JobStatus(began_at=0, last_progress=0, ranks=ranks)


def test_a_status_cannot_be_changed():
    with pytest.raises(AttributeError):
        status().trains = True
    with pytest.raises(AttributeError):
        status((0, 1, 5)).ranks[0].steps = 6


def test_steps_are_counted_by_rank_across_a_restart():
    before, restarted = status((0, 10, 50), (1, 11, 49)), status((0, 10, 52), (0, 20, 3), (1, 21, 0))
    assert before.steps_since(None) == {0: 50, 1: 49}
    assert restarted.steps_since(before) == {0: 5, 1: 0}
    assert status((None, 5, 7), (None, 6, 0)).steps_since(None) == {0: 7}


def test_each_rank_has_its_own_step_times():
    report = ProbeReport(main_ident=1)
    for steps, time in ((1, 100), (3, 101), (3, 101), (4, 104), (6, 105)):
        report.take(Progress(steps=steps, last_step_at=time))
    assert list(report.step_times) == [0.5, 3, 0.5]
    assert RankStatus(rank=0, pid=1, started_at=0, step_times=tuple(report.step_times)).step_seconds == 0.5


def test_a_callback_that_fails_is_named_once_and_the_others_go_on():
    heard, errors = [], []

    class Broken(Callback):
        def run_ended(self, report):
            raise KeyError

    class Sound(Callback):
        def run_ended(self, report):
            heard.append(report.exit_status)

    factories = {"a": lambda _: 1 / 0, "b": lambda _: Broken(), "c": lambda _: None, "d": lambda _: Sound()}
    run = Run(command=["true"], settings=RunSettings(), environment={})
    callbacks = CallbackList(run, lambda name, error: errors.append((name, type(error))), factories)
    for exit_status in (1, 2):
        callbacks.call(lambda each, exit_status=exit_status: each.run_ended(RunReport(exit_status=exit_status)))
    assert (heard, errors) == ([1, 2], [("a", ZeroDivisionError), ("b", KeyError)])
