"""Makes sure that nothing of the last attempt stands in the way of the next."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable

from stallwart.collect.gpus import Telemetry
from stallwart.doctor.children import CheckTask, run_together
from stallwart.evidence.gpu import GpuIdentity
from stallwart.policy.restart import Attempt
from stallwart.util.text import shorten

Pause = Callable[[float], None]
TIMEOUT = 60.0
_NVML_SECONDS = 25.0
_COMPUTE_SECONDS = 30.0
_POLL_SECONDS = 0.1
_FALL_BYTES = 64 << 20


def remove_stale_stores(attempt: Attempt, *, all_nodes_ended: bool = False) -> None:
    """PyTorch deletes a file:// store when its last user leaves in order. One that is left has dead addresses."""
    for path in () if attempt.spans_nodes and not all_nodes_ended else attempt.store_files:
        with contextlib.suppress(OSError):
            if os.path.isfile(path):
                os.unlink(path)


def busy_port(attempt: Attempt, pause: Pause) -> int | None:
    """Wait for the store's ports, and return one that stays taken."""
    end = time.monotonic() + TIMEOUT
    while (port := next(filter(_is_taken, sorted(attempt.ports)), None)) and time.monotonic() < end:
        pause(_POLL_SECONDS)
    return port


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as PyTorch's store does
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False


def wait_for_gpu_memory(attempt: Attempt, telemetry: Telemetry, pause: Pause) -> str | None:
    """Return what is wrong if the driver does not answer, or does not give the memory back."""
    end, before = time.monotonic() + TIMEOUT, None
    while True:
        asked_at = time.time()
        telemetry.refresh(_NVML_SECONDS)
        if telemetry.failure:
            return "the GPU driver has stopped answering" if telemetry.failure.state == "hung" else None
        held = [process for process in telemetry.processes if process.pid in attempt.pids]
        # In a container NVML's pids are not ours, so also wait for the amount to stop falling.
        used = sum(each.memory_used or 0 for each in telemetry.latest_since(asked_at) if each.index in attempt.gpus)
        falling = used > (1 << 30) if before is None else used < before - _FALL_BYTES
        if not (held or falling) or time.monotonic() > end:
            return f"the memory of pid {held[0].pid} on GPU {held[0].index} has not been freed" if held else None
        before = used
        pause(_POLL_SECONDS)


def reported_faults(telemetry: Telemetry) -> dict[int, str]:
    return {sample.index: sample.fault for sample in telemetry.latest_since(0) if sample.fault}


def test_gpus(gpus: list[GpuIdentity], python: str, pause: Pause) -> tuple[dict[int, str], list[int]]:
    """Run a checked computation on each. Return those that failed, with how, and those that could not be tested."""
    tasks = [
        CheckTask(kind="compute", ordinals=[0], settings={"CUDA_VISIBLE_DEVICES": gpu.uuid or str(gpu.index)})
        for gpu in gpus
    ]
    failed, untested = {}, []
    for gpu, result in zip(gpus, run_together(tasks, python, _COMPUTE_SECONDS, pause), strict=True):
        detail = shorten((result.detail or result.outcome or "").partition("\n")[0], 160)
        excused = any(text in detail for text in ("ModuleNotFoundError", "out of memory", "not compiled with CUDA"))
        if result.outcome == "skipped" or excused:
            untested.append(gpu.index)
        elif result.outcome != "ok":
            failed[gpu.index] = f"it failed a test computation ({detail})"
    return failed, untested
