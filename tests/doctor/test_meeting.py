"""How the tasks of `doctor --nodes` meet. Each is a thread here, on a real directory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwart.doctor.nodes import coordinator, rendezvous, session
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement, place_task
from stallwart.errors import UserError
from stallwart.evidence.machine import blank_machine
from stallwart.util import files

SRUN = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NODELIST": "n[1-2]",
    "SLURMD_NODENAME": "n2",
}


@pytest.fixture
def meet(monkeypatch):
    """Return a function that runs tasks to their end, and returns the reports and the exit statuses."""
    monkeypatch.setattr(session, "take_snapshot", lambda **_: blank_machine("live"))
    monkeypatch.setattr(session, "find_python", lambda _: "absent-python")

    def run(seats, wait=60, **options):
        reports = []

        def task(seat):
            agenda = CheckOptions(wait=wait, **options)
            return session.check_nodes(seat, agenda, None, None, lambda fleet: reports.append(fleet) or 7)

        with ThreadPoolExecutor(len(seats)) as pool:
            return reports, list(pool.map(task, seats))

    return run


def by_hand(folder, count, expected=None):
    return [TaskPlacement(host=f"n{n}", folder=folder, nodes=expected or count) for n in range(count)]


def launched(folder, count):
    hosts = tuple(f"n{n}" for n in range(count))
    return [
        TaskPlacement(host=hosts[n], folder=folder, task=n, tasks=count, hosts=hosts, own_folder=True)
        for n in range(count)
    ]


def hosts(fleet):
    return [node.host for node in fleet.nodes]


def test_runs_in_one_folder_know_nothing_of_each_other_and_leave_little(meet, tmp_path):
    for count in (4, 3, 2):
        (report,), statuses = meet(by_hand(tmp_path, count))
        assert (hosts(report), statuses) == ([f"n{n}" for n in range(count)], [7] * count)
    assert sorted(os.listdir(tmp_path)) == ["2.json", "3.json"]


@pytest.mark.parametrize("minutes", [b'{"chair": "gone", "beat": 9, "step": 3}', b"", b"\xff"])
def test_a_dead_chair_or_what_a_killed_run_left_is_passed_over(meet, tmp_path, monkeypatch, minutes):
    monkeypatch.setattr(rendezvous, "_LEAST_PATIENCE", 1.5)
    monkeypatch.setattr(coordinator, "_BEAT", 0.1)
    files.replace(tmp_path / "5.json", minutes)
    ghost = b'{"task": null, "node": {"host": "ghost", "machine": {"schema": 1, "kind": "", "origin": "live"}}}'
    files.replace(tmp_path / "5" / "members" / "0123", ghost)
    (report,), _ = meet(by_hand(tmp_path, 2), wait=4)
    assert hosts(report) == ["n0", "n1"]


def test_a_silent_node_is_named_even_if_it_is_the_first_and_adds_no_report_later(meet, tmp_path, capsys):
    first, *others = launched(tmp_path, 3)
    (report,), _ = meet(others, wait=2)
    assert (report.attendance.absent_hosts, hosts(report)) == (["n0"], ["n1", "n2"])
    assert meet([first]) == ([], [7])
    assert "n0 came too late" in capsys.readouterr().err


def test_a_folder_that_is_not_shared_gives_one_report(meet, tmp_path, capsys):
    (report,), statuses = meet([launched(tmp_path / str(n), 3)[n] for n in range(3)], wait=2)
    assert (report.attendance.absent_hosts, statuses) == (["n1", "n2"], [7, 1, 1])
    assert capsys.readouterr().err.count("Is it shared?") == 2


def test_a_stalled_folder_is_given_up(meet, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "names_in", lambda _: over.wait())
    over = threading.Event()
    try:
        (report,), statuses = meet(launched(tmp_path, 2), wait=0.2)
    finally:
        over.set()
    assert (hosts(report), report.attendance.trouble, statuses) == (["n0"], "it did not answer within 0.2 s", [7, 3])


def test_a_folder_that_cannot_be_made_is_reported(meet, tmp_path):
    (tmp_path / "file").touch()
    (report,), _ = meet(by_hand(tmp_path / "file" / "job", 1))
    assert report.attendance.trouble == "Not a directory"


def test_a_node_that_stops_answering_is_lost_and_the_rest_go_on(meet, tmp_path, monkeypatch):
    def obey(self, step, token):
        if self.seat.host != "n1":
            real(self, step, token)

    real = rendezvous.Participant._obey
    monkeypatch.setattr(rendezvous.Participant, "_obey", obey)
    monkeypatch.setattr(coordinator, "START_DEADLINE", 0)
    (report,), _ = meet(by_hand(tmp_path, 3), wait=3, timeout=0, active=True)
    assert [node.lost for node in report.nodes] == [False, True, False]
    assert "absent-python" in report.nodes[0].readiness.reason


def test_the_files_that_are_touched_grow_as_the_nodes_do(meet, tmp_path, monkeypatch):
    """Polls of the minutes are left out: each task makes them at its own pace, whatever the number of nodes."""
    touched = []
    for name in ("read", "replace"):
        real = getattr(files, name)
        monkeypatch.setattr(files, name, lambda path, *rest, real=real: touched.append(path) or real(path, *rest))
    meet(by_hand(tmp_path, 40))
    assert len([path for path in touched if path.suffix != ".json"]) == 2 * 40


def test_srun_gives_the_seat(tmp_path, state_home):
    seat = place_task(SRUN, None, None)
    assert (seat.host, seat.hosts, seat.task, seat.tasks, seat.speaks_for_host) == ("n2", ("n1", "n2"), 3, 4, False)
    assert seat.folder.is_relative_to(state_home)
    folders = {place_task(SRUN | change, tmp_path, None).folder for change in ({}, {"SLURM_STEP_ID": "1"})}
    assert (len(folders), {folder.parents[1] for folder in folders}) == (2, {tmp_path})


@pytest.mark.parametrize(
    ("environment", "folder", "expect", "message"),
    [
        ({}, True, None, "start it with srun or mpirun"),
        ({"SLURM_JOB_ID": "7"}, False, None, "start it with srun or mpirun"),
        ({}, False, "3", "needs --job-dir"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, False, None, "needs --job-dir"),
        *(({}, True, text, "--expect takes") for text in ("0", "-1", "1.5", "", "node[1-", "99999999")),
    ],
)
def test_a_task_that_cannot_find_the_others_is_told_why(tmp_path, environment, folder, expect, message):
    with pytest.raises(UserError, match=message):
        place_task(environment, tmp_path if folder else None, expect)
