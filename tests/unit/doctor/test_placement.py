import pytest

from stallwart.doctor.nodes.placement import place_task
from stallwart.errors import UserError

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURMD_NODENAME": "n2",
}


def test_srun_gives_the_placement(tmp_path, state_home):
    placement = place_task(SRUN, None, None)
    assert (placement.host, placement.hosts, placement.task, placement.tasks, placement.first_on_host) == (
        "n2",
        ("n1", "n2"),
        3,
        4,
        False,
    )
    assert placement.directory.is_relative_to(state_home)
    directories = {place_task(SRUN | change, tmp_path, None).directory for change in ({}, {"SLURM_STEP_ID": "1"})}
    assert (len(directories), {directory.parents[1] for directory in directories}) == (2, {tmp_path})


@pytest.mark.parametrize(
    ("environment", "directory", "expect", "message"),
    [
        ({}, True, None, "start it with srun or mpirun"),
        ({"SLURM_JOB_ID": "7"}, False, None, "start it with srun or mpirun"),
        ({}, False, "3", "needs --job-dir"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, False, None, "needs --job-dir"),
        *(({}, True, text, "--expect takes") for text in ("0", "-1", "1.5", "", "node[1-", "99999999")),
    ],
)
def test_a_task_that_cannot_find_the_others_is_told_why(tmp_path, environment, directory, expect, message):
    with pytest.raises(UserError, match=message):
        place_task(environment, tmp_path if directory else None, expect)
