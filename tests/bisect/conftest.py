import json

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
from tests.support.supervised import STALLWART, Bench


class BisectBench(Bench):
    def command(self, job, options=""):
        return [*STALLWART, "bisect", "--report", str(self.report), *options.split(), "--", *map(str, job)]

    def under_switch(self, job, switch):
        """Run a job once, as a trial does, and return what it printed as JSON and what the probe noted."""
        folder = self.folder / (switch or "unchanged")
        folder.mkdir()
        trial = {"STALLWART_BISECT": str(folder), "STALLWART_BISECT_SWITCH": switch}
        (self.folder / "stdout").unlink(missing_ok=True)
        outcome = self.finish(self.start([*STALLWART, "run", "--", *job], trial))
        assert outcome.status == 0, outcome.stderr
        return json.loads(outcome.stdout), set((folder / "probe-notes").read_text().split())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    for name in ("CUDA_LAUNCH_BLOCKING", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    bench = BisectBench(tmp_path)
    yield bench
    bench.clear()
    print(bench.read("stderr")[-6000:], bench.read("stdout")[-3000:])  # shown when the test fails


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
