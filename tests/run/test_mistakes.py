"""Real jobs whose advice must name the mistake, and not only the operation."""

import sys

import pytest

from tests.support.supervised import JOB_PYTHON, JOBS, free_port

pytestmark = pytest.mark.skipif(sys.executable != JOB_PYTHON, reason="needs Gloo's flight recorder")


def advice(outcome):
    cause = outcome.incident["causes"][0]
    return f"{cause['summary']} {cause['remedy']}"


@pytest.mark.parametrize(
    ("job", "ranks", "words"),
    [
        ("uneven_data --ranks 3 --buffers", [1, 2], "probably had fewer batches"),
        ("early_stop", [1], "probably stopped early at mistakes.py:"),
        ("skip_after_error", [1], "probably skipped a batch at mistakes.py:"),
        ("barrier_in_branch", [0], "in the branch `if trainer.rank == 0`"),
        ("evaluate_alone --buffers", [0], "model.module"),
        ("unused_layer", [0], "find_unused_parameters"),
        ("barrier_from_thread", [1], "A background thread of rank 1"),
    ],
)
def test_a_mismatch_is_traced_to_its_mistake(bench, job, ranks, words):
    command = [JOB_PYTHON, JOBS / "mistakes.py", *job.split()]
    outcome = bench.run(command, "--hang-timeout 4", env={"MASTER_PORT": free_port()})
    assert words in advice(outcome)
    (culprit,) = outcome.party("culprit")
    assert (culprit["ranks"], culprit["location"].split()[-1]) == (ranks, job.split()[0])
    assert f"{culprit['steps'][0]} steps" in outcome.stderr
    assert next(filter(None, culprit["source"])) in outcome.stderr


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("pool_loses_worker", "ProcessPoolExecutor"),
        ("wait_without_reading", "communicate()"),
        ("join_before_get", "before you join"),
        ("fill_queue", "full queue"),
        ("use_parents_executor", "did not survive the fork"),
    ],
)
def test_a_local_hang_is_traced_to_its_mistake(bench, function, words):
    outcome = bench.run([JOB_PYTHON, JOBS / "local_mistakes.py", function], "--hang-timeout 3")
    assert words in advice(outcome)
    assert "sacct" not in outcome.stderr


def test_the_source_lines_of_a_verdict_lose_their_secrets_and_nothing_else(bench, tmp_path):
    secret = "q7Zr41Lk" + "P0vXa93TmWc8"
    (tmp_path / "job.py").write_text(
        f"import queue\ndef refresh_token(api_key):\n    queue.Queue().get()\nrefresh_token(api_key={secret!r})\n"
    )
    outcome = bench.run([JOB_PYTHON, tmp_path / "job.py"], "--hang-timeout 3")
    assert "queue.Queue().get()" in outcome.party("culprit")[0]["source"]
    assert "refresh_token(api_key=" in outcome.stderr
    saved = [file.read_bytes() for file in tmp_path.rglob("*.json")]
    assert any(b"refresh_token(api_key=" in text for text in saved)
    assert secret.encode() not in b"".join([*saved, outcome.stderr.encode()])
