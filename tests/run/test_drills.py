"""Real distributed jobs that go wrong, or only look as if they had: with Gloo, and on a GPU with NCCL."""

import sys

import pytest

from tests.support.supervised import JOB_PYTHON, JOBS, LOGGED, ddp, forked, free_port, torchrun, wait_until

SOON = "--hang-timeout 4"
ON_GPU = pytest.param(["--cuda"], id="nccl", marks=pytest.mark.gpu)
recent = pytest.mark.skipif(sys.executable != JOB_PYTHON, reason="needs Python 3.10 and Gloo's flight recorder")
on_both = pytest.mark.parametrize("device", [pytest.param([], id="gloo"), ON_GPU])


def assert_ended(outcome, verdict, status=None):
    assert outcome.verdict == verdict
    assert outcome.status == status if status else outcome.status != 0
    assert outcome.report["exit_status"] == outcome.status
    assert not outcome.leftovers


def assert_unharmed(outcome):
    assert (outcome.status, outcome.report["incidents"]) == (0, [])
    assert outcome.stdout.count("finished") == 2


@on_both
def test_a_deadlock_is_found_amid_heartbeats_and_unrelated_work(bench, device):
    outcome = bench.run(ddp("deadlock_amid_noise", *device), SOON)
    assert_ended(outcome, ("hang", "code.deadlock", 1, "take_lock_twice"), 124)
    assert outcome.incident["causes"][0]["confidence"] == "confirmed"
    assert [party["ranks"] for party in outcome.party("waiting")] == [[0]]
    assert "for rank 1, which is waiting for a lock at ddp.py:" in outcome.stderr


@pytest.mark.parametrize(
    ("scenario", "cause", "function"),
    [
        ("hold_gil", "code.deadlock", "hold_gil"),
        ("freeze", "scheduler.stopped", "freeze"),
        ("stuck_child", "code.deadlock", "stuck_child"),
        ("stuck_download", "code.deadlock", "stuck_download"),
        ("dataset_sleeps", "code.dataloader", "__getitem__"),
        ("dead_prefetcher", "code.exception", "dead_prefetcher"),
        ("never_joins", "code.deadlock", "take_lock_twice"),
    ],
)
def test_the_rank_that_is_waited_for_is_blamed(bench, scenario, cause, function):
    assert_ended(bench.run(forked(scenario), SOON), ("hang", cause, 1, function), 124)


@on_both
def test_a_stuck_loader_is_followed_into_its_worker(bench, device):
    outcome = bench.run(forked("loader_blocks", *device), SOON)
    assert_ended(outcome, ("hang", "code.dataloader", 1, "take_lock_twice"), 124)


@on_both
def test_waits_are_followed_through_a_subgroup(bench, device):
    outcome = bench.run(forked("late_in_subgroup", *device, ranks=3), SOON)
    assert_ended(outcome, ("hang", "code.deadlock", 2, "take_lock_twice"), 124)
    assert ["in group" in party["state"] for party in outcome.party("waiting")] == [False, True]


@pytest.mark.parametrize(
    ("scenario", "device", "rank", "function"),
    [
        ("extra_barrier", [], 1, "extra_barrier"),
        pytest.param("crossed_groups", [], None, "reduce_one", marks=recent),
        ("both_receive", [], None, "both_receive"),
        pytest.param("crossed_groups", ["--cuda"], None, "reduce_one", marks=pytest.mark.gpu),
        pytest.param("different_sizes", ["--cuda"], None, "reduce_one", marks=pytest.mark.gpu),
        pytest.param("capture_then_mismatch", ["--cuda"], None, "reduce_one", marks=pytest.mark.gpu),
    ],
)
def test_a_mismatch_ends_the_job_with_no_option_set(bench, scenario, device, rank, function):
    outcome = bench.run(forked(scenario, *device))
    assert_ended(outcome, ("hang", "code.collective_mismatch", rank, function), 124)
    assert outcome.incident["causes"][0]["confidence"] == "confirmed"


@on_both
def test_a_rank_that_runs_out_of_batches_is_blamed_and_not_its_victim(bench, device):
    outcome = bench.run(ddp("finish_early", *device))
    assert outcome.verdict[1:3] == ("code.collective_mismatch", 1)
    assert not outcome.leftovers


@pytest.mark.parametrize(
    ("scenario", "verdict"),
    [
        ("raise_then_tidy_slowly", ("exception", "code.exception", 1, "raise_in_one")),
        pytest.param("raise_then_hang_in_finally", ("exception", "code.exception", 1, "raise_in_one"), marks=recent),
        ("raise_then_exit_hard", ("exception", "code.exception", 1, "raise_in_one")),
        ("loader_raises", ("exception", "code.exception", 1, "__getitem__")),
        ("segfault", ("native_crash", "code.exception", 1, "segfault")),
        ("get_terminated", ("killed", "scheduler.stopped", 1, "")),
        ("extra_reduction", ("comm_error", "code.collective_mismatch", 1, "reduce_one")),
    ],
)
def test_the_first_failure_is_kept(bench, scenario, verdict):
    assert_ended(bench.run(ddp(scenario)), verdict)


def test_a_native_crash_is_shown_with_its_source_line(bench):
    (culprit, *_) = bench.run(forked("segfault")).incident["parties"]
    shown = dict(zip(culprit["stack"], culprit["source"], strict=True))
    assert [code for frame, code in shown.items() if frame.endswith(" in segfault")] == ["ctypes.string_at(0)"]


def test_a_killed_worker_is_not_put_down_to_memory_if_the_kernel_killed_nothing(bench):
    assert bench.run(forked("loader_is_killed")).verdict[:3] == ("killed", "code.dataloader", 1)


@on_both
def test_a_failure_under_mp_spawn_is_the_ranks_and_not_the_parents(bench, device):
    job = [JOB_PYTHON, JOBS / "ddp.py", "raise_in_one", "--spawn", "2", *device]
    outcome = bench.run(job, env={"MASTER_PORT": free_port()})
    assert_ended(outcome, ("exception", "code.exception", 1, "raise_in_one"))


@on_both
def test_a_kill_is_found_when_no_launcher_ends_the_others(bench, device):
    one = f"{JOB_PYTHON} {JOBS / 'ddp.py'} get_killed {' '.join(device)}"
    script = f"RANK=0 {one} & first=$!; RANK=1 {one} & wait $first"
    outcome = bench.run(["sh", "-c", script], env={"MASTER_PORT": free_port(), "WORLD_SIZE": "2"})
    assert (outcome.verdict[0], outcome.verdict[2], outcome.leftovers) == ("killed", 1, [])


@on_both
def test_the_groups_own_time_out_is_foretold_and_blamed_on_the_slow_rank(bench, device):
    outcome = bench.run(
        ddp("endless_loop", "--timeout", "14", *device), env={"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
    )
    assert_ended(outcome, ("comm_timeout", "code.slow_rank", 1, "spin"))
    assert "the process group's own timeout (14 s) will end the job" in outcome.stderr


def test_the_hard_limit_ends_a_busy_loop(bench):
    outcome = bench.run(forked("endless_loop"), "--hard-timeout 15")
    assert_ended(outcome, ("hang", "code.slow_rank", 1, "spin"), 124)


def test_a_launcher_is_left_to_restart_its_workers(bench):
    job = [*torchrun(2, "--max-restarts", "1"), JOBS / "ddp.py", "raise_once"]
    outcome = bench.run(job)
    assert (outcome.status, outcome.stdout.count("finished")) == (0, 2)
    assert outcome.verdict == ("exception", "code.exception", 1, "raise_once")


@pytest.mark.parametrize(
    "scenario",
    [
        "compute_in_pool",
        "compute_while_polled",
        "download_slowly",
        "evaluate_slowly",
        "run_short_commands",
        "wait_for_child_beside_a_collective",
    ],
)
def test_work_is_never_stopped(bench, scenario):
    assert_unharmed(bench.run(forked(scenario), SOON))


@on_both
def test_it_is_said_who_is_waited_for(bench, device):
    outcome = bench.run(forked("compute", *device), SOON)
    assert_unharmed(outcome)
    assert "for rank 1, which is computing at ddp.py:" in outcome.stderr


def test_an_error_that_will_be_caught_is_no_failure(bench):
    assert_unharmed(bench.run(forked("retry_after_error"), env={"PAUSE": "10"}))


@pytest.mark.parametrize("scenario", ["thread_sends_later", "meet_at_exit", "begin_a_new_world"])
def test_what_only_looks_like_a_proof_of_deadlock_is_left_alone(bench, scenario):
    assert_unharmed(bench.run(ddp(scenario), env={"PAUSE": "9"}))


def test_a_node_never_stops_for_ranks_that_it_cannot_see(bench):
    world = {"MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    job = [JOB_PYTHON, JOBS / "ddp.py", "nap_until_told"]
    elsewhere = bench.start(job, env={**world, "RANK": "1"})
    supervisor = bench.start(bench.command(job, "--hang-timeout 3"), {**world, "RANK": "0", **LOGGED})
    wait_until(lambda: "rank 1 cannot be seen from here" in bench.read("stderr") and bench.read("napping"))
    (bench.folder / "decisions.log").write_text("")  # of the start-up, which may have been slow
    bench.wait_for_pause(7)
    (bench.folder / "go").touch()
    outcome = bench.finish(supervisor)
    assert (elsewhere.wait(60), outcome.status, outcome.report["incidents"]) == (0, 0, [])
    assert "rank 1 cannot be seen from here" in outcome.stderr


def test_ranks_are_found_without_the_probe(bench):
    outcome = bench.run(ddp("deadlock"), f"{SOON} --no-probe")
    assert_ended(outcome, ("hang", "code.deadlock", 1, "take_lock_twice"), 124)
    assert "watched from outside" in outcome.stderr


def test_lightnings_own_launcher_with_a_hang(bench):
    outcome = bench.run([JOB_PYTHON, JOBS / "frameworks.py", "lightning"], SOON)
    assert_ended(outcome, ("hang", "code.deadlock", 1, "forward_pass"), 124)


def test_lightnings_own_launcher_with_an_exception(bench):
    outcome = bench.run([JOB_PYTHON, JOBS / "frameworks.py", "lightning", "raise"])
    assert_ended(outcome, ("exception", "code.exception", 1, "training_step"))


def test_accelerate(bench):
    launch = [JOB_PYTHON, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    job = [*launch, "--main_process_port", free_port(), JOBS / "frameworks.py", "accelerate"]
    assert_ended(bench.run(job, SOON), ("hang", "code.deadlock", 1, "forward_pass"), 124)


def test_a_compiled_optimizer_step_is_built_as_often_as_without_us(bench):
    job = [JOB_PYTHON, JOBS / "frameworks.py", "compiled_optimizer"]
    assert bench.start(job).wait(180) == 0
    bare, supervised = bench.run(job).stdout.split()
    assert supervised == bare


@pytest.mark.gpu
def test_a_device_side_assert_names_the_physical_gpu(bench):
    outcome = bench.run(ddp("index_out_of_range", "--cuda"))
    assert_ended(outcome, ("cuda_fault", "code.device_assert", 1, "index_out_of_range"))
    assert outcome.incident["culprit"]["gpu"].startswith("GPU-")


@pytest.mark.gpu
def test_spinning_in_a_cuda_wait_is_not_work(bench):
    outcome = bench.run(ddp("endless_kernel", "--cuda", ranks=1), SOON)
    assert_ended(outcome, ("hang", "code.kernel_bug", 0, "endless_kernel"), 124)


@pytest.mark.gpu
def test_a_long_wait_for_real_gpu_work_is_left_alone(bench):
    assert_unharmed(bench.run(ddp("compute_on_gpu", "--cuda"), SOON, env={"PAUSE": "10"}))


@pytest.mark.gpu
def test_a_deadlock_in_a_backward_hook_is_found_on_the_engines_thread(bench):
    outcome = bench.run(ddp("deadlock_in_backward", "--cuda"), SOON)
    assert_ended(outcome, ("hang", "code.deadlock", 1, "take_lock_twice"), 124)


@pytest.mark.gpu
def test_python_work_in_a_backward_hook_is_left_alone(bench):
    assert_unharmed(bench.run(ddp("compute_in_backward", "--cuda"), SOON, env={"PAUSE": "12"}))


@pytest.mark.gpu
@pytest.mark.parametrize("blocking_wait", ["0", "1"])
def test_a_finished_batch_of_sends_and_receives_proves_nothing(bench, blocking_wait):
    outcome = bench.run(ddp("ring_then_long_kernel", "--cuda"), env={"TORCH_NCCL_BLOCKING_WAIT": blocking_wait})
    assert_unharmed(outcome)


@pytest.mark.gpu
def test_nor_does_it_hide_the_collective_that_a_rank_waits_in(bench):
    outcome = bench.run(ddp("ring_then_deadlock", "--cuda"), SOON)
    assert_ended(outcome, ("hang", "code.deadlock", 1, "take_lock_twice"), 124)
    assert outcome.party("waiting")[0]["state"].startswith("all_reduce #")


@pytest.mark.gpu
def test_a_slow_capture_of_collectives_is_not_disturbed(bench):
    outcome = bench.run(ddp("capture_slowly", "--cuda"))
    assert_unharmed(outcome)
    assert "CUDA" not in outcome.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("options", [SOON, f"{SOON} --no-probe"])
@pytest.mark.parametrize("library", ["jax", "cupy"])
def test_a_loop_of_short_gpu_calls_without_pytorch_is_alive(bench, library, options):
    pytest.importorskip(library)
    outcome = bench.run([JOB_PYTHON, JOBS / "other_libraries.py", library], options)
    assert (outcome.status, outcome.report["incidents"]) == (0, [])


@pytest.mark.gpu
def test_data_parallel(bench):
    outcome = bench.run([JOB_PYTHON, JOBS / "frameworks.py", "data_parallel"], SOON)
    assert_ended(outcome, ("hang", "code.kernel_bug", None, "forward"), 124)
