"""The same failure, spelled or pasted in another way, gets the same diagnosis."""

import msgspec
import pytest

from stallwart.diagnose.knowledge import cuda_codes
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.logs.lines import unwrap
from tests.explain.texts import ILLEGAL_ACCESS, OUT_OF_MEMORY, steps, traceback, verdict, watchdog

NOTHING = ("none", None, None)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("panic: Unknown CUresult: 700", "code.kernel_bug"),
        ("cudaStreamSynchronize failed with error code 214", "hardware.gpu_memory"),
        ("OSError: (External) CUDA error(35)", "install.driver_mismatch"),
        ("CUDA error at a.cu:130 code=802(cudaErrorSystemNotReady)", "platform.fabric_manager"),
        ("CUDA error DRIVER: '702' in func 'run'", "platform.display_watchdog"),
        ("hipErrorAssert", "code.device_assert"),
        ("CUDA_ERROR_MAP_FAILED", "platform.p2p"),
    ],
)
def test_a_cuda_error_is_known_by_its_number_or_name(explain, line, cause):
    assert verdict(explain(steps(0, 400) + line))[1] == cause


def test_every_cuda_code_leads_to_a_rule_of_its_own(knowledge):
    for number, _, message in cuda_codes._ERRORS:
        assert not knowledge.match(f"CUDA error {number}")[0].last_resort, message


@pytest.mark.parametrize(
    "line", ["if (status == cudaErrorIllegalAddress) {", "cuda error 3: an older meaning", "cuda error: 2.5e-4"]
)
def test_a_mention_or_a_number_of_another_kind_is_not_spelled_out(line):
    assert cuda_codes.in_words(line.lower()) is None


def test_a_library_status_says_more_than_the_words_around_it(explain):
    status = "CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"
    answers = [verdict(explain(opening + status)) for opening in ("", "CUDA error: ", "  what():  CUDA error: ")]
    assert answers == [("cuda_fault", "code.device_assert", None)] * 3


def test_a_clean_up_counts_as_the_xid_that_it_names(explain):
    line = "NVRM: Xid (PCI:0000:01:00): 45, pid=2100, name=python, Ch 00000010"
    assert verdict(explain(line)) == NOTHING
    assert verdict(explain(f"{line} caused by previous Xid 79"))[1] == "hardware.gpu_lost"


def test_a_traceback_on_one_line(explain):
    diagnosis = explain(" ".join(traceback(OUT_OF_MEMORY).split()))
    assert verdict(diagnosis)[:2] == ("out_of_memory", "resource.gpu_memory")
    assert diagnosis.culprit.location == "/srv/train.py:40 in train"


@pytest.mark.parametrize("width", [80, 132])
def test_lines_that_a_terminal_broke(explain, width):
    log = watchdog(0, 7) + watchdog(1, 7, "BROADCAST") + watchdog(2, 7)
    rows = [line[start : start + width] for line in log.splitlines() for start in range(0, len(line), width)]
    diagnosis = explain("\n".join(rows))
    assert verdict(diagnosis) == ("comm_timeout", "code.collective_mismatch", 1)
    assert rows[diagnosis.causes[0].evidence[0].line - 1].startswith("[rank1]")


def test_rows_that_are_merely_equally_long_stay_apart():
    rows = [f"[  10{n}.000000] NVRM: {word}".ljust(90, "x") for n, word in enumerate(["one", "two", "six"])]
    for text in ("\n".join(rows), f"| {'name':90} |\n| {'temperature':90} |\nend"):
        assert unwrap(text.encode()) == text.encode()


def test_a_docker_build_step_is_no_frame_of_gdb(explain):
    assert verdict(explain(traceback(ILLEGAL_ACCESS, "#12 3.456 ")))[0] == "cuda_fault"


def test_the_workers_of_vllm_and_sglang_are_ranks(explain):
    assert verdict(explain(traceback(OUT_OF_MEMORY, "(Worker_TP1 pid=77) ")))[2] == 1
    assert verdict(explain("[2025-05-01 10:00:00 TP3] Scheduler hit an exception: " + traceback(OUT_OF_MEMORY)))[2] == 3


def test_an_unknown_error_in_pythons_housekeeping_is_no_failure(explain):
    log = 'Traceback (most recent call last):\n  File "multiprocessing/util.py", line 300, in _run_finalizers\n'
    assert verdict(explain(log + "OSError: [Errno 39] Directory not empty: '/tmp/pymp-1'")) == NOTHING
    assert verdict(explain(log + "OSError: [Errno 28] No space left on device"))[1] == "resource.storage"


def test_an_epoch_that_was_only_announced_is_no_training(explain):
    log = "Number of devices: 2\nEpoch 1/10\n"
    assert verdict(explain(log, hung=True))[1] == "platform.p2p"
    assert verdict(explain(log + steps(0, 5), hung=True))[1] == "code.collective_mismatch"


def test_a_connection_that_closes_as_ranks_finish_is_no_failure(explain):
    closed = "n1:12:40 [0] misc/socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer n1<4000>\n"
    assert verdict(explain(closed))[0] == "comm_error"
    assert verdict(explain(closed + "[INFO] [launch.py:347:main] Process 13 exits successfully.\n")) == NOTHING


def test_nccl_on_a_windows_host_runs_in_wsl(explain):
    line = ":2852:3596 [0] include/alloc.h:112 NCCL WARN Cuda failure 999 'unknown error'"
    assert verdict(explain(f"DESKTOP-1AB2CDE{line}"))[1] == "platform.wsl"
    assert verdict(explain(f"node07{line}"))[1] == "hardware.gpu"


def test_saved_evidence_that_was_cut_short_is_not_a_healthy_log(explain):
    with pytest.raises(UserError, match="cut short"):
        explain(msgspec.json.encode(Evidence())[:-5])


@pytest.mark.parametrize(
    "prefix",
    [" 2025-02-18 12:54 ", "  | 2024-11-28T07:42:14.532Z | ", "123.4s\t51\t", "[NeMo E 2025-04-21 20:55:48 log:393] "],
)
def test_the_prefixes_of_consoles_hide_no_error(explain, prefix):
    assert explain(f"start\n{prefix}Killed\n").symptom == "killed"
