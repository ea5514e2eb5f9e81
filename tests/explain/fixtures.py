"""The fixtures that both tiers of tests for `explain` use."""

import textwrap

import pytest

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.inputs import collect


@pytest.fixture(scope="session")
def knowledge():
    return built_in_knowledge()


@pytest.fixture
def explain(tmp_path, monkeypatch, knowledge):
    """Return a function that diagnoses files, given as one log or as a dict of names and contents."""
    monkeypatch.chdir(tmp_path)

    def run(files, hung=False):
        files = files if isinstance(files, dict) else {"job.log": files}
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        evidence, notes = collect(list(files), knowledge, hung=hung)
        diagnosis = diagnose(evidence, knowledge)
        diagnosis.notes += notes
        return diagnosis

    return run
