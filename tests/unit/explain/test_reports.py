"""Kinds of log from public reports, where the last or the loudest error is not the answer."""

import pytest

from tests.explain.texts import CLOSED, OUT_OF_MEMORY, launcher_exit, steps, traceback, verdict

BUSY_GPU = "| 30%   45C    P2    92W / 300W |  2100MiB / 49140MiB |    100%      Default |\n"
SYMBOL = "libextra.so: undefined symbol: fused_step"
ASSERTION = "RuntimeError: CUDA error: device-side assert triggered"


def thread(file, error):
    return (
        "Exception in thread Thread-3:\nTraceback (most recent call last):\n"
        '  File "/usr/lib/python3.11/threading.py", line 1045, in _bootstrap_inner\n'
        f'  File "/opt/env/site-packages/{file}", line 20, in run\n{error}\n'
    )


HEALTHY = {
    "a logger's thread": steps(0, 5) + thread("tensorboardX/event_file_writer.py", "EOFError"),
    "a thread, before the end": thread("feeder.py", "ValueError: closed") + "Training finished\n",
    "a library that is done without": f"Could not import {SYMBOL}. Falling back to PyTorch.\n",
    "a library, before a step": f"{SYMBOL}\n" + steps(0, 1),
    "a search for the batch size": "CUDA out of memory. Tried to allocate 2 GiB\nReducing batch size to 8\n",
    "a traceback as a warning": traceback("RuntimeError: no", "W0101 10:00:00.1 7 frame.py:11] ", caught=True),
    "a probe by NCCL": "a:1:1 [0] NCCL INFO Cuda failure 'peer access is not supported between these two devices'\n",
    "a late master": (
        "[W socket.cpp:697] [c10d] The client socket has failed to connect to [a]:29500 (errno: 111)\n"
        "All distributed processes registered. Starting with 2 processes\n"
    ),
}


@pytest.mark.parametrize("log", HEALTHY.values(), ids=HEALTHY)
def test_an_error_that_the_job_got_past_is_no_failure(explain, log):
    assert verdict(explain(log)) == ("none", None, None)


def test_a_smaller_batch_that_fails_too_is_the_failure(explain):
    log = HEALTHY["a search for the batch size"] + traceback(OUT_OF_MEMORY)
    assert verdict(explain(log))[1] == "resource.gpu_memory"


def test_a_full_disk_counts_in_a_loggers_thread_too(explain):
    log = thread("tensorboardX/event_file_writer.py", "OSError: [Errno 28] No space left on device")
    assert verdict(explain(log))[1] == "resource.storage"


def test_a_library_that_did_not_load_does_not_explain_a_kill(explain):
    assert verdict(explain(f"{SYMBOL}\nLoading the model\nKilled\n"))[:2] == ("killed", "resource.host_memory")


def test_an_error_that_ends_in_its_place_is_not_taken_for_a_frame(explain):
    assert explain("worker: CUDA error: unspecified launch failure (src/net.cc:789)\n").symptom == "cuda_fault"


def test_a_wrapper_yields_to_the_reason_below_it(explain):
    log = traceback("OSError: In user code:\n\n    ExternalError: CUBLAS_STATUS_INVALID_VALUE")
    assert verdict(explain(log))[:2] == ("cuda_fault", "install.library_conflict")


def test_busy_gpus_before_the_first_step_point_to_peer_access(explain):
    assert verdict(explain(BUSY_GPU * 2, hung=True))[1] == "platform.p2p"
    assert verdict(explain(BUSY_GPU, hung=True))[1] != "platform.p2p"


@pytest.mark.parametrize(
    ("library", "cause"), [("libamdhip64.so.5", "install.arch_unsupported"), ("libcuda.so.1", "platform.driver_bug")]
)
def test_the_place_of_a_crash_counts(explain, library, cause):
    log = f"Program received signal SIGSEGV, Segmentation fault.\n#0  0x00007fff in ?? () from /usr/lib/{library}\n"
    assert verdict(explain(log))[:2] == ("native_crash", cause)


@pytest.mark.parametrize(("replica", "confidence"), [(0, "confirmed"), (1, "likely")])
def test_an_assertion_that_spares_the_first_replica_may_be_a_bad_copy(explain, replica, confidence):
    log = traceback(f"RuntimeError: Caught RuntimeError in replica {replica} on device {replica}.") + ASSERTION
    first = explain(log).causes[0]
    assert (first.id, first.confidence) == ("code.device_assert", confidence)


@pytest.mark.parametrize("label", ["[rank0]: ", ""])
@pytest.mark.parametrize(("code", "symptom"), [(-6, "native_crash"), (-15, "killed")])
def test_a_rank_that_a_signal_ended_is_why_its_peer_lost_the_connection(explain, label, code, symptom):
    assert verdict(explain(traceback(CLOSED, label) + launcher_exit(1, code)))[::2] == (symptom, 1)


def test_a_rank_that_the_launcher_does_not_list_has_left_early(explain):
    summary = "  host      : a\n  rank      : 0 (local_rank: 0)\n  exitcode  : 1 (pid: 4100)\n"
    log = "rank 1 step 5 loss 0.5\n" + traceback(CLOSED, "[rank0]: ") + launcher_exit(0, 1) + summary
    assert verdict(explain(log)) == ("comm_error", "code.collective_mismatch", 1)


def test_steps_that_the_launcher_relays_after_their_own_ranks_error_are_no_restart(explain):
    late = "".join(f"[default{rank}]:{line}\n" for rank in (1, 0) for line in steps(0, 8).splitlines())
    log = traceback("ValueError: no", "[default1]:[rank1]: ") + late + traceback(CLOSED, "[default0]:[rank0]: ")
    assert explain(log + launcher_exit(1, 1)).headline == "Exception in rank 1: ValueError: no"
