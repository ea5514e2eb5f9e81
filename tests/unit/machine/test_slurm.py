"""What the Slurm gateway answers when it has no command to run."""

import time

import pytest

from stallwart.scheduler import slurm as gateway


@pytest.mark.parametrize(
    ("left", "warned", "expected"),
    [
        (-20, False, "time_limit"),
        (90, False, "time_limit"),
        (600, True, "time_limit"),
        (600, False, None),
        (7200, True, None),
        (-7200, False, None),
    ],
)
def test_without_scontrol_only_the_time_limit_shows(tmp_path, left, warned, expected):
    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(int(time.time()) + left)}
    assert gateway.why_ending(environment, warned=warned) == expected
    assert gateway.requeue(environment, []) == "there is no scontrol on the PATH"


def test_outside_a_job_nothing_is_asked():
    assert gateway.why_ending({"SLURM_JOB_ID": "--all"}) is None
    assert gateway.requeue({}, ["node0"]) == "this is not a Slurm job"
