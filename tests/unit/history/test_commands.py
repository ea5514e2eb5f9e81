"""`stallwart history` and `stallwart diff`."""

import io
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from stallwart.evidence.bundle import Evidence
from stallwart.history import store
from stallwart.history.recall import overview
from stallwart.terminal.history import show_overview
from tests.history.made_up import record


def test_the_differences_that_matter_come_first(two_machines, ask):
    comparison = ask("diff", "--json", *two_machines).json
    assert [(row["name"], row["importance"]) for row in comparison["differences"]] == [
        ("driver", "high"),
        ("setting.NCCL_SHM_DISABLE", "high"),
        ("kernel", "medium"),
        ("package.numpy", "low"),
    ]
    assert (comparison["first"]["findings"], comparison["same"]) == ([], ["torch", "gpus"])
    assert "p2p.driver" in [finding["check"] for finding in comparison["second"]["findings"]]
    assert "NCCL_SHM_DISABLE none 1 (in /etc/nccl.conf)" in ask("diff", *two_machines).text
    assert "No difference" in ask("diff", two_machines[0], two_machines[0]).text


def test_what_one_side_has_not_seen_is_no_difference(two_machines, ask, tmp_path):
    store.save(record(0, fingerprint={"kernel": "6.5.0-14"}))
    (tmp_path / "run.json").write_text(ask("history", "1", "--json").stdout)
    for name in ("1", tmp_path / "run.json"):
        comparison = ask("diff", "--json", name, two_machines[0]).json
        assert (comparison["differences"], comparison["first"]["unknown"][0]) == ([], "driver")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("history 7", "there is no run 7"),
        ("history 1';--", "there is no run"),
        ("history --forget", "--forget needs the run"),
        ("history 1 --repair", "only one of"),
        ("history --note x --when tomorrow", "a time in the past"),
        ("history --note x --when 2999-01-01", "a time in the past"),
        ("history --note x --host tpyo", "no host of that name"),
        ("history --note=", "--note takes"),
        ("diff", "no run has been recorded"),
        ("diff a b c", "two things"),
        ("diff missing.json", "neither a file"),
        ("diff .", "holds no evidence.json"),
        ("diff cut.json", "damaged snapshot"),
        ("diff newer.json", "format 2"),
        ("diff binary", "not a whole snapshot"),
        ("diff bare.json", "says nothing of its machine"),
    ],
)
def test_bad_input(arguments, complaint, ask, two_machines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = two_machines[1].read_text()
    Path("cut.json").write_text(whole[:200])
    Path("newer.json").write_text(whole.replace('"schema":1', '"schema":2'))
    Path("binary").write_bytes(bytes(range(255, 0, -1)))
    Path("bare.json").write_bytes(msgspec.json.encode(Evidence()))
    answer = ask(*arguments.split())
    assert (answer.status, answer.stdout, complaint in " ".join(answer.stderr.split())) == (2, "", True)


def test_a_jobs_text_stays_text(ask):
    nasty = "\x1b]0;title\x07[bold red]'); DROP TABLE runs; --\u202e"
    for day in (0, 1):
        made = record(day, nasty, host=nasty, failure={"steps": day + 1}, summary=nasty, directory=nasty)
        made.fingerprint = {"driver": f"{nasty}{day}", f"package.{nasty}": "1"}
        store.save(made)
    for arguments in (["history"], ["history", "1"], ["diff", "1", "2"]):
        text = ask(*arguments).stdout
        assert ("[bold red]" in text, "\x1b" in text, "\u202e" in text) == (True, False, False)


def test_a_job_of_many_hosts_is_one_row_and_fits_a_narrow_terminal():
    failure = {"host": "node2", "steps": 5}
    records = [record(0, host=f"node{n}", failure=failure, shared_folder="/job", number=n) for n in (1, 2, 3)]
    console = Console(file=io.StringIO(), width=50)
    show_overview(console, overview(store.StoredRuns(records), last=1, host=None))
    text = console.file.getvalue()
    assert (text.count("python train.py"), "node2 +2" in text, text.count("Crashes of")) == (1, True, 1)
    assert max(map(len, text.splitlines())) <= 50


def test_a_note_can_be_dated_and_taken_back(ask):
    assert "swapped the RAM" in ask("history", "--note", "swapped the RAM", "--when", "2026-03-03 14:00").text
    assert "2026-03-03 14:00" in ask("history", "1").text
    assert ask("history", "--forget", "1").text == "Forgot note 1."
    assert b"swapped" not in store.database_path().read_bytes()
    assert "No runs are recorded" in ask("history").text
