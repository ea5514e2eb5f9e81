"""The rendezvous of `doctor --nodes`. Each task is a thread here, on a real directory."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stallwart.doctor.nodes import coordinator, rendezvous
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.evidence.machine import blank_machine
from stallwart.util import files


@pytest.fixture
def run_tasks(monkeypatch):
    """Return a function that runs tasks to their end, and returns the reports and the exit statuses."""
    monkeypatch.setattr(rendezvous, "take_snapshot", lambda **_: blank_machine("live"))
    monkeypatch.setattr(rendezvous, "find_python", lambda _: "absent-python")

    def run(placements, wait=60, **options):
        reports = []

        def task(placement):
            given = CheckOptions(wait=wait, **options)
            return rendezvous.check_nodes(placement, given, None, None, lambda fleet: reports.append(fleet) or 7)

        with ThreadPoolExecutor(len(placements)) as pool:
            return reports, list(pool.map(task, placements))

    return run


def by_hand(directory, count, expected=None):
    return [TaskPlacement(host=f"n{n}", directory=directory, nodes=expected or count) for n in range(count)]


def launched(directory, count):
    hosts = tuple(f"n{n}" for n in range(count))
    return [
        TaskPlacement(host=hosts[n], directory=directory, task=n, tasks=count, hosts=hosts, own_directory=True)
        for n in range(count)
    ]


def hosts(fleet):
    return [node.host for node in fleet.nodes]


def test_runs_in_one_directory_know_nothing_of_each_other_and_leave_little(run_tasks, tmp_path):
    for count in (4, 3, 2):
        (report,), statuses = run_tasks(by_hand(tmp_path, count))
        assert (hosts(report), statuses) == ([f"n{n}" for n in range(count)], [7] * count)
    assert sorted(os.listdir(tmp_path)) == ["2.json", "3.json"]


@pytest.mark.parametrize("state", [b'{"chair": "gone", "beat": 9, "step": 3}', b"", b"\xff"])
def test_a_dead_coordinator_or_what_a_killed_run_left_is_passed_over(run_tasks, tmp_path, monkeypatch, state):
    monkeypatch.setattr(rendezvous, "_LEAST_TIMEOUT", 1.5)
    for module in (coordinator, rendezvous):
        monkeypatch.setattr(module, "HEARTBEAT_INTERVAL", 0.1)
    files.replace(tmp_path / "5.json", state)
    ghost = b'{"task": null, "node": {"host": "ghost", "machine": {"schema": 1, "kind": "", "origin": "live"}}}'
    files.replace(tmp_path / "5" / "members" / "0123", ghost)
    (report,), _ = run_tasks(by_hand(tmp_path, 2), wait=4)
    assert hosts(report) == ["n0", "n1"]


def test_a_silent_node_is_named_even_if_it_is_the_first_and_adds_no_report_later(run_tasks, tmp_path, capsys):
    first, *others = launched(tmp_path, 3)
    (report,), _ = run_tasks(others, wait=2)
    assert (report.attendance.absent_hosts, hosts(report)) == (["n0"], ["n1", "n2"])
    assert run_tasks([first]) == ([], [7])
    assert "n0 came too late" in capsys.readouterr().err


def test_a_directory_that_is_not_shared_gives_one_report(run_tasks, tmp_path, capsys):
    (report,), statuses = run_tasks([launched(tmp_path / str(n), 3)[n] for n in range(3)], wait=2)
    assert (report.attendance.absent_hosts, statuses) == (["n1", "n2"], [7, 1, 1])
    assert capsys.readouterr().err.count("Is it shared?") == 2


def test_a_stalled_directory_is_given_up(run_tasks, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "names_in", lambda _: over.wait())
    over = threading.Event()
    try:
        (report,), statuses = run_tasks(launched(tmp_path, 2), wait=0.2)
    finally:
        over.set()
    assert (hosts(report), report.attendance.trouble, statuses) == (["n0"], "it did not answer within 0.2 s", [7, 3])


def test_a_directory_that_cannot_be_made_is_reported(run_tasks, tmp_path):
    (tmp_path / "file").touch()
    (report,), _ = run_tasks(by_hand(tmp_path / "file" / "job", 1))
    assert report.attendance.trouble == "Not a directory"


def test_a_node_that_stops_answering_is_lost_and_the_rest_go_on(run_tasks, tmp_path, monkeypatch):
    def run_command(self, step, token):
        if self.placement.host != "n1":
            real(self, step, token)

    real = rendezvous.Participant._run_command
    monkeypatch.setattr(rendezvous.Participant, "_run_command", run_command)
    monkeypatch.setattr(coordinator, "START_DEADLINE", 0)
    (report,), _ = run_tasks(by_hand(tmp_path, 3), wait=3, timeout=0, active=True)
    assert [node.lost for node in report.nodes] == [False, True, False]
    assert "absent-python" in report.nodes[0].readiness.reason


def test_the_files_that_are_touched_grow_as_the_nodes_do(run_tasks, tmp_path, monkeypatch):
    """Polls of the heartbeat are left out: each task makes them at its own pace, whatever the number of nodes."""
    touched = []
    for name in ("read", "replace"):
        real = getattr(files, name)
        monkeypatch.setattr(files, name, lambda path, *rest, real=real: touched.append(path) or real(path, *rest))
    run_tasks(by_hand(tmp_path, 40))
    assert len([path for path in touched if path.suffix != ".json"]) == 2 * 40
