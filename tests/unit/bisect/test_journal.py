import json
import shutil
from pathlib import Path

import msgspec
import pytest

from stallwart.bisect import journal as journals
from stallwart.bisect.conclusion import conclude
from stallwart.bisect.journal import SearchJournal, identify, read_contents
from stallwart.bisect.search import BisectSettings
from stallwart.bisect.session import BisectSession
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.errors import UserError
from tests.support.stored import losses

STORED = Path(__file__).parents[2] / "stored" / "bisect.journal.json"
KEY = "0123456789abcdef"


@pytest.fixture
def stored(state_home):
    directory = state_home / "bisect" / f"20260101-000000-000000-{KEY}"
    directory.mkdir(parents=True)
    return Path(shutil.copy(STORED, directory / "journal.json"))


def test_the_stored_journal_opens_whole_and_gives_its_verdict(stored, plan_for):
    whole = json.loads(STORED.read_text())
    assert losses(whole, msgspec.to_builtins(read_contents(STORED))) == []
    stored.write_text(json.dumps({**whole, "finished": False}))
    session = BisectSession(BisectSettings(command=["false"]), plan_for(), SearchJournal(KEY, ["false"], fresh=False))
    report = conclude(session, session.run(pytest.fail, pytest.fail), built_in_knowledge())
    assert report.verdict.change == "NCCL_SHM_DISABLE=1"


def test_a_finished_search_is_not_taken_up_again_and_one_under_way_is_not_shared(stored):
    journal = SearchJournal(KEY, ["job"], fresh=False)
    assert (journal.contents.trials, journal.directory != stored.parent) == ([], True)
    with pytest.raises(UserError, match="another `stallwart bisect`"):
        SearchJournal(KEY, ["job"], fresh=True)


@pytest.mark.parametrize(("text", "message"), [('{"schema": 2, "trials": 7}', "has schema 2"), ('{"sch', "damaged")])
def test_a_newer_or_damaged_journal_is_refused_and_left_alone(stored, text, message):
    stored.write_text(text)
    with pytest.raises(UserError, match=message):
        SearchJournal(KEY, ["job"], fresh=False)
    assert stored.read_text() == text


def test_old_searches_are_removed_unless_they_are_under_way(stored, monkeypatch):
    monkeypatch.setattr(journals, "KEPT_SEARCHES", 1)
    running, newest = SearchJournal("a" * 16, ["job"], fresh=False), SearchJournal("b" * 16, ["job"], fresh=False)
    assert sorted(stored.parents[1].iterdir()) == [running.directory, newest.directory]


def test_an_edited_script_begins_a_new_search_but_another_budget_does_not(tmp_path, plan_for):
    script, plan = tmp_path / "train.py", plan_for()
    script.write_text("one")
    command = ["python", str(script)]
    before = identify(BisectSettings(command=command), plan, {})
    assert identify(BisectSettings(command=command, budget=1), plan, {}) == before
    script.write_text("two")
    assert identify(BisectSettings(command=command), plan, {}) != before
