import json

import pytest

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
