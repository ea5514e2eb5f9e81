"""Plans and searches that run no trial."""

import pytest

from stallwart.bisect import runner
from stallwart.bisect.conclusion import conclude
from stallwart.bisect.journal import SearchJournal
from stallwart.bisect.plan import make_plan
from stallwart.bisect.search import BisectSettings
from stallwart.bisect.session import BisectSession
from stallwart.bisect.switches import built_in_switches
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.machine import blank_machine


@pytest.fixture
def plan_for():
    def make(machine=None, environment=None, own=(), only=(), skip=()):
        machine, environment = machine or blank_machine("root"), environment or {}
        machine.environment |= environment
        built_in = built_in_switches(machine, environment)
        return make_plan(list(own), built_in, built_in_knowledge(), environment, only=list(only), skip=list(skip))

    return make


@pytest.fixture
def search(plan_for, monkeypatch):
    """Return a function that carries out a whole search, with a function of the switch in place of each trial."""

    def carry_out(job, **plan):
        monkeypatch.setattr(runner, "run_trial", lambda _settings, switch, *_: job(switch))
        monkeypatch.setattr(SearchJournal, "save", lambda _: None)
        journal = SearchJournal("0" * 16, ["job"], fresh=True)
        journal.contents.seed = 1
        session = BisectSession(BisectSettings(command=["job"]), plan_for(**plan), journal)
        return conclude(session, session.run(lambda _: None, lambda _: None), built_in_knowledge())

    return carry_out
