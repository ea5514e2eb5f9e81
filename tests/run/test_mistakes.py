"""Real jobs whose advice must name the mistake, and not only the operation."""

import json
import sys

import pytest

from tests.support.supervised import JOB_PYTHON, JOBS, free_port

pytestmark = pytest.mark.skipif(sys.executable != JOB_PYTHON, reason="needs Gloo's flight recorder")
on_both = pytest.mark.parametrize(
    "device", [pytest.param([], id="gloo"), pytest.param(["--cuda"], id="nccl", marks=pytest.mark.gpu)]
)


def advice(outcome):
    cause = outcome.incident["causes"][0]
    return f"{cause['summary']} {cause['remedy']}"


def run(bench, job, device, options=""):
    return bench.run(
        [JOB_PYTHON, JOBS / "mistakes.py", *job.split(), *device], options, env={"MASTER_PORT": free_port()}
    )


@on_both
@pytest.mark.parametrize(
    ("job", "ranks", "words"),
    [
        ("uneven_data --ranks 3 --buffers", [1, 2], "probably had fewer batches"),
        ("early_stop", [1], "probably stopped early at mistakes.py:"),
        ("skip_after_error", [1], "probably skipped a batch at mistakes.py:"),
        ("barrier_in_branch", [0], "in the branch `if trainer.rank == 0`"),
        ("evaluate_alone --buffers", [0], "model.module"),
        ("unused_layer", [0], "find_unused_parameters"),
        ("group_alone", [1], "Call new_group on every rank"),
        ("barrier_from_thread", [1], "A background thread of rank 1"),
    ],
)
def test_a_mismatch_is_traced_to_its_mistake(bench, device, job, ranks, words):
    if device and job == "unused_layer":
        pytest.skip("with NCCL the rank gets to its next step, where DDP raises its own error")
    outcome = run(bench, job, device, "--hang-timeout 4")
    assert words in advice(outcome)
    (culprit,) = outcome.party("culprit")
    assert (culprit["ranks"], culprit["location"].split()[-1]) == (ranks, job.split()[0])
    assert f"{culprit['steps'][0]} steps" in outcome.stderr
    assert next(filter(None, culprit["source"])) in outcome.stderr


@pytest.mark.parametrize(
    ("job", "function", "words"),
    [
        ("return_early", "load_index", "early return at"),
        ("uneven_generation --buffers", "uneven_generation", "synced_gpus"),
        ("epoch_alone --buffers", "step", "model.module"),
        ("forget_the_group --ranks 3", "forget_the_group", "pass their group as group="),
    ],
)
def test_the_way_by_which_the_ranks_parted_is_read_from_the_source(bench, job, function, words):
    outcome = run(bench, job, [])
    assert (outcome.verdict[2:], words in advice(outcome)) == ((0, function), True)


@on_both
def test_a_circle_of_sends_and_receives_in_a_subgroup_is_proven_by_their_peers(bench, device):
    outcome = run(bench, "send_past_a_stage --ranks 4", device)
    assert outcome.verdict == ("hang", "code.collective_mismatch", 1, "send_past_a_stage")
    states = [party["state"] for party in outcome.incident["parties"]]
    assert {"send to rank 3 in group 1", "recv from rank 1 in group 1", "recv from rank 2 in group 1"} < {*states}


def test_ranks_that_are_equally_wrong_share_a_line_and_none_is_blamed(bench):
    assert run(bench, "both_send", []).verdict == ("hang", "code.collective_mismatch", None, "both_send")


def test_ranks_that_name_different_roots_are_told_so(bench):
    outcome = run(bench, "own_root --ranks 3", [], "--hang-timeout 3")
    assert outcome.verdict == ("hang", "code.collective_mismatch", 2, "own_root")
    assert "different roots" in advice(outcome)


@pytest.mark.gpu
def test_groups_in_two_orders_are_a_mismatch_although_every_call_has_been_issued(bench):
    outcome = run(bench, "groups_in_two_orders --ranks 3", ["--cuda"], "--hang-timeout 6")
    assert outcome.verdict == ("hang", "code.collective_mismatch", 2, "groups_in_two_orders")


@on_both
def test_waits_are_followed_through_two_kinds_of_group_live_and_in_the_dumps(bench, stallwart, device):
    outcome = run(bench, "stage_stops --ranks 4", device, "--hang-timeout 5")
    assert outcome.verdict == ("hang", "code.deadlock", 3, "stage_stops")
    states = {party["ranks"][0]: party["state"].partition(" in group")[0] for party in outcome.party("waiting")}
    assert states == {0: "recv from rank 2", 1: "recv from rank 3", 2: "all_reduce #6"}
    if device:  # Gloo records no sends and receives
        dumped = json.loads(stallwart("explain", "--json", *sorted(bench.folder.glob("trace_*"))).stdout)
        assert [party["ranks"] for party in dumped["parties"] if party["role"] == "culprit"] == [[3]]


@on_both
def test_a_member_that_comes_late_to_a_new_group_or_a_send_is_no_deadlock(bench, device):
    outcome = run(bench, "slow_but_right --ranks 3", device)
    assert (outcome.status, outcome.report["incidents"]) == (0, [])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        ("pool_loses_worker", "ProcessPoolExecutor"),
        ("wait_without_reading", "communicate()"),
        ("join_before_get", "before you join"),
        ("retry_for_ever", "to try again after an error: FileNotFoundError"),
        ("wait_for_own_childs_lock", "cache.lock, which python"),
        ("read_one_pipe_of_two", "stderr too"),
        ("fill_queue", "full queue"),
        ("use_parents_executor", "did not survive the fork"),
    ],
)
def test_a_local_hang_is_traced_to_its_mistake(bench, function, words):
    outcome = bench.run([JOB_PYTHON, JOBS / "local_mistakes.py", function], "--hang-timeout 3")
    assert words in advice(outcome)
    assert "sacct" not in outcome.stderr
    if "communicate()" in advice(outcome):
        assert outcome.verdict[3] == function  # the parent's line, whatever the child runs


def test_two_processes_that_ask_for_one_rank_are_told_apart(bench):
    job = bench.script(f"""
        import torch, torch.distributed as dist
        def join(index):
            dist.init_process_group("gloo", "tcp://127.0.0.1:{free_port()}", rank=min(index, 1), world_size=4)
        torch.multiprocessing.start_processes(join, nprocs=3, start_method="fork")
    """)
    outcome = bench.run(job, "--hang-timeout 3")
    assert outcome.verdict == ("hang", "config.rendezvous", 1, "join")
    assert [party["ranks"] for party in outcome.party("culprit")] == [[1], [1]]


def test_a_shell_loop_that_says_it_waits_is_stopped_and_one_that_counts_is_not(bench):
    assert (
        bench.run(
            ["sh", "-c", "for n in `seq 14`; do echo waiting for file $n; sleep 0.5; done"], "--hang-timeout 3"
        ).status
        == 0
    )
    assert (
        bench.run(["sh", "-c", "until [ -e go ]; do echo still waiting; sleep 0.5; done"], "--hang-timeout 3").status
        == 124
    )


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


@pytest.mark.gpu
def test_a_rank_that_the_watchdog_aborts_for_a_lost_peer_is_not_blamed(bench, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "100")  # or it waits for a minute first
    outcome = run(bench, "exit_with_a_queued_collective", ["--cuda"])
    assert outcome.verdict[:3] == ("comm_error", "code.collective_mismatch", 0)
    assert "destroy_process_group" in outcome.incident["causes"][0]["remedy"]
