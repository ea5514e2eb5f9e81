"""A worker's entry point: prepare the tests, wait for the start, run them, and report in lines of JSON.

The supervisor writes one line to start the tests. It closes standard input, or dies, to stop them.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import threading
import time
from typing import Any, Callable

from .task import Task, Test, Unable

REPORT_INTERVAL = 0.25
ORPHAN_GRACE = 10.0
_NO_FAULT = re.compile(
    r"out of memory|ALLOC_FAILED|NOT_INITIALIZED|NOT_SUPPORTED|ARCH_MISMATCH|busy or unavailable|no kernel image"
    r"|unsupported toolchain|driver version is insufficient|invalid (argument|device)|not (supported|permitted)"
)


class Worker:
    """Runs the tests of this process, each on a thread, and reports their progress."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self.orders = orders
        self._go, self._stop = threading.Event(), threading.Event()
        self.tasks = {name: Task(orders, self._stop, self.report) for name in orders["tests"]}
        self._status: dict[str, Any] = {"state": "loading", "progress": 0}
        self._lock = threading.RLock()
        self._channel = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)  # whatever a library prints must not break into a report

    def report(self, **changes: Any) -> None:
        with self._lock, contextlib.suppress(BrokenPipeError):
            self._status.update(changes)
            tallies = {name: task.tally for name, task in self.tasks.items()}
            core = next((task.core for task in self.tasks.values()), None)
            self._channel.write("\n" + json.dumps({**self._status, "tests": tallies, "core": core}) + "\n")
            self._channel.flush()

    def live(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        self._guarded(self._prepare_and_run)
        self._exit(state="finished")

    def _listen(self) -> None:
        if os.read(0, 64):
            self._go.set()
            while os.read(0, 64):
                pass
        self._stop.set()
        self._go.set()
        time.sleep(ORPHAN_GRACE)
        os._exit(1)

    def _prepare_and_run(self) -> None:
        tests = self._prepare_host() if "host-memory" in self.tasks else self._prepare_gpu()
        self.report(state="ready")
        self._go.wait()
        if self._stop.is_set():
            return
        threads = {}
        for name, test in tests.items():
            self.tasks[name].start_clock()
            threads[name] = threading.Thread(target=self._guarded, args=(test.run,), daemon=True)
            threads[name].start()
        while running := [name for name, thread in threads.items() if thread.is_alive()]:
            # Progress means that every test has moved, so that one which hangs cannot hide behind the others.
            if all(self.tasks[name].has_progressed for name in running):
                self._status["progress"] += 1
                for name in running:
                    self.tasks[name].has_progressed = False
            self.report(state="running")
            threads[running[0]].join(REPORT_INTERVAL)

    def _prepare_host(self) -> dict[str, Test]:
        from .host_memory import HostCores, HostMemory

        os.nice(5)  # the supervisor, the GPU workers and the desktop go first
        return {"host-memory": (HostCores if "cores" in self.orders else HostMemory)(self.tasks["host-memory"])}

    def _prepare_gpu(self) -> dict[str, Test]:
        from . import card

        self.report(state="preparing")
        if not self.tasks:
            self._exit(state="finished", cards=card.list_cards())
        from .compute import Compute
        from .gpu_memory import GpuMemory
        from .transfer import Transfer

        gpu = card.Card(self.orders["ordinal"])
        # The memory test comes last, as it takes what the others leave.
        makers: dict[str, Callable[[Task, card.Card], Test]]
        makers = {"compute": Compute, "transfer": Transfer, "gpu-memory": GpuMemory}
        return {name: make(self.tasks[name], gpu) for name, make in makers.items() if name in self.tasks}

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001 (whatever it is, it is this worker's result)
            state, reason = judge_error(error)
            self._exit(state=state, reason=reason)

    def _exit(self, **status: Any) -> None:
        with self._lock:  # no other thread may report after this
            self.report(**status)
            os._exit(0)  # an orderly exit would wait for a GPU that may be dead


def judge_error(error: Exception) -> tuple[str, str]:
    """Distinguish a fault of the GPU from a test that could not run."""
    text = str(error).strip().partition("\n")[0]
    if isinstance(error, Unable):
        return "unable", text
    is_fault = isinstance(error, RuntimeError) and re.search("CUDA|CUBLAS", text) and not _NO_FAULT.search(text)
    return ("crashed", text) if is_fault else ("unable", f"{type(error).__name__}: {text}")


def main() -> None:
    # If memory runs out after all, the kernel should end this process and no other.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    Worker(json.loads(sys.argv[1])).live()
