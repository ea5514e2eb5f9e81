"""The store: its lock, its limits, damage, and the files of earlier releases."""

import errno
import os
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.history import database, store
from stallwart.history.drafts import scrubbed_output
from stallwart.privacy.secrets import Scrubber
from tests.history.fixtures import fill, query
from tests.history.made_up import record
from tests.support.stored import losses

STORED = Path(__file__).parents[2] / "stored"


def test_a_lock_of_another_host_is_respected_until_it_is_old():
    fill(1)
    lock = store.database_path().with_suffix(".lock")
    lock.write_text("another-boot 1 1")
    store.save(record(2), patience=0)
    assert [each.number for each in store.read(patience=0).records] == [1, None]
    os.utime(lock, (time.time() - 100,) * 2)
    assert [each.number for each in store.list_runs()] == [2, 1]


def test_a_full_or_read_only_store_can_still_be_read(monkeypatch, ask):
    fill(2)
    real_open = os.open

    def full(path, flags, *mode, **options):
        if flags & os.O_CREAT:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, flags, *mode, **options)

    monkeypatch.setattr(os, "open", full)
    assert len(ask("history", "--json").json["runs"]) == 2
    refused = ask("history", "--note", "new RAM")
    assert (refused.status, "No space left on device" in refused.stderr) == (1, True)


@pytest.mark.parametrize("place", [0, 100, 4096 * 2, 4096 * 9])
def test_a_damaged_store_is_kept_and_can_be_repaired(place, ask):
    fill(40)
    path = store.database_path()
    data = path.read_bytes()
    path.write_bytes(damaged := data[:place] + b"\xff" * 2000 + data[place + 2000 :])
    listing = ask("history", "--all")
    assert (listing.status, "--repair" in listing.stderr) == (1, True)
    assert path.read_bytes() == damaged
    store.deposit(record(2, "since.py"))

    assert "The damaged file is now" in ask("history", "--repair").text
    assert [file.read_bytes() for file in path.parent.glob("damaged-*")] == [damaged]
    records = store.list_runs()
    assert len(records) > 32
    assert (records[0].command[1], all(each.number for each in records)) == ("since.py", True)
    assert "Nothing is damaged" in ask("history", "--repair").text


def test_a_newer_store_is_refused_and_left_as_it_is(ask):
    fill(1)
    query("PRAGMA user_version = 2")
    before = store.database_path().read_bytes()
    store.save(record(3))
    for arguments in (["history"], ["history", "--repair"], ["history", "--note", "x"], ["diff"]):
        answer = ask(*arguments)
        assert (answer.status, "has format 2" in answer.stderr) == (1, True)
    assert store.database_path().read_bytes() == before


def test_sudo_leaves_no_files_of_root_in_the_users_directory(state_home, monkeypatch):
    if os.geteuid() == 0:
        os.chown(state_home, 1000, 1000)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("SUDO_UID", "1000")
    store.save_if_possible(record(0))
    assert (store.list_runs(), list(state_home.iterdir())) == ([], [])


def test_saved_output_loses_its_secrets_and_nothing_else():
    steps = b"".join(b"\x1b[1mstep %d\xff\r" % step for step in range(100))
    logins = b"".join(b"https://me:pa55word%d@example.invalid\n" % number for number in range(3))
    assert (
        scrubbed_output(steps + logins + steps, Scrubber({})) == steps + b"https://me:***@example.invalid\n" * 3 + steps
    )


def test_it_prunes_itself_but_remembers_when_a_command_last_worked(monkeypatch):
    monkeypatch.setattr(database, "KEPT_RECORDS", 10)
    monkeypatch.setattr(database, "KEPT_TRIALS", 2)
    monkeypatch.setattr(database, "KEPT_DETAIL_BYTES", 300)
    made = [record(-1000), record(-999), record(-998, kind="note", outcome="unknown")]
    made += [record(day, failure={}) for day in range(20)] + [record(20 + day / 9, kind="trial") for day in range(17)]
    for each in made:
        store.deposit(each)
    store.take_in()
    assert sorted(each.number for each in store.read_all().records) == [2, 3, *range(14, 24), 39, 40]
    assert 0 < query("SELECT sum(bytes) FROM details")[0][0] <= 300


def test_a_run_of_another_host_is_lost_once_it_stops_writing():
    for silent in (100, 1000):
        store.deposit(record(1 / silent, outcome="running", writer="another-boot 1 1", written_at=time.time() - silent))
    assert [each.outcome for each in store.list_runs()] == ["running", "lost"]


def test_what_was_saved_before_there_was_a_database_is_listed(state_home, ask):
    (folder := state_home / "runs/20260301-120000-4101/incident-1").mkdir(parents=True)
    for name in ("diagnosis.json", "evidence.json"):
        shutil.copy(STORED / f"device-assert.{name}", folder / name)
    (state_home / "runs/20260301-130000-4102/incident-1").mkdir(parents=True)
    (state_home / "stress").mkdir()
    shutil.copy(STORED / "flipped-bit.evidence.json", state_home / "stress/20260302-090000-pc.json")
    causes = [run["failures"][0]["cause"] for run in ask("history", "--json").json["runs"]]
    assert causes == ["code.device_assert", "hardware.host"]
    assert "[code.device_assert]" in ask("history", "1").text
    query("DELETE FROM runs")
    with pytest.raises(UserError, match="no run has been recorded"):
        store.find_run(None)


def test_the_first_format_opens_whole(ask):
    store.database_path().parent.mkdir()
    shutil.copy(STORED / "history-1.sqlite", store.database_path())
    rows = query("SELECT number, outline, json FROM runs JOIN details USING (number)")
    assert len(rows) == 6
    for number, outline, details in rows:
        stored = msgspec.json.decode(outline) | msgspec.json.decode(details) | {"number": number}
        read = ask("history", number, "--json").json
        assert losses(stored, read) == []
        assert ask("history", number).status == 0


def test_stored_evidence_with_history_is_diagnosed_again(ask):
    file = STORED / "history.evidence.json"
    assert msgspec.json.decode(file.read_bytes(), type=Evidence).history.last_worked
    assert ask("explain", "--json", file).json["causes"][0]["id"] == "hardware.host"
