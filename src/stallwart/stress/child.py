"""One worker process: its reports, its deadlines and how it ended."""

import contextlib
import io
import json
import os
import signal
import tempfile
import time
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.stress import Ending, StressResult, StressRun, StressTest
from stallwart.util.process import LineWorker, end_groups, kill_group

START_UP_SECONDS = 120.0
"""What a worker gets at least to load PyTorch, and again to prepare."""
STOP_GRACE = 3.0
EXIT_GRACE = 10.0
_FAULT_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGBUS, signal.SIGABRT, signal.SIGTRAP)
# The user's directory must not shadow PyTorch, nor our own modules anything that PyTorch imports.
_BOOTSTRAP = (
    "import sys; rest = list(filter(None, sys.path)); sys.path[:] = [sys.argv.pop(1)]; import workers; "
    "sys.path[:] = rest; import workers.main; workers.main.main()"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SPOILING_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUDA_LAUNCH_BLOCKING")


class WorkerReport(msgspec.Struct):
    """One line of a worker's output: its state and its results so far."""

    state: Literal["loading", "preparing", "ready", "running", "finished", "crashed", "unable"]
    progress: int
    tests: dict[StressTest, StressResult]
    core: int | None = None
    reason: str | None = None
    cards: list[GpuIdentity] = []
    """From a worker without tests. `index` is CUDA's."""


class WorkerProcess:
    """Starts one worker, reads its reports, and ends it when it hangs or is told to stop."""

    def __init__(self, python: str, orders: dict[str, Any], hang_timeout: float, gpu: int | None = None) -> None:
        self.orders, self.gpu = orders, gpu
        self.report = WorkerReport("loading", 0, {test: StressResult() for test in orders["tests"]}, orders.get("core"))
        self.ending: Ending | None = None
        self.reason: str | None = None
        self.was_released = False
        self._hang_timeout = hang_timeout
        self._silence = 0.0
        self._stop_at: float | None = None
        self._errors: IO[bytes] = io.BytesIO()
        self._worker: LineWorker | None = None
        environment = {name: value for name, value in os.environ.items() if name not in _SPOILING_VARIABLES}
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close_all`)
            command = [python, "-c", _BOOTSTRAP, str(Path(__file__).parent), json.dumps(orders)]
            self._worker = LineWorker(command, stderr=self._errors, env=environment | _ONE_THREAD)
        except OSError as error:
            self._end("unable", f"{python} could not be started: {error.strerror or error}")

    @property
    def is_starting(self) -> bool:
        return self.ending is None and self.report.state in ("loading", "preparing")

    def release(self) -> None:
        """Let the tests begin."""
        self.was_released, self._silence = True, 0.0
        if self._worker and not self._worker.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                self._worker.stdin.write(b"go\n")

    def stop(self, reason: str | None = None) -> None:
        """Ask for the results so far."""
        if self.ending is None and self._stop_at is None and self._worker:
            self._stop_at, self.reason = time.monotonic() + STOP_GRACE * self.was_released, reason
            self._worker.stdin.close()

    def poll(self, waited: float) -> None:
        """Read the reports, and end the child if its time is up. `waited` is the time since the last call."""
        if self.ending or not self._worker:
            return
        status = self._worker.process.poll()
        before = (self.report.state, self.report.progress)
        with contextlib.suppress(EOFError):
            for line in self._worker.read_lines():
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a wrapper script's greeting
                    self.report = msgspec.json.decode(line, type=WorkerReport)
        is_idle = self.report.state == "ready" and not self.was_released
        has_advanced = before != (self.report.state, self.report.progress)
        self._silence = 0.0 if is_idle or has_advanced else self._silence + waited
        if self.report.state == "finished":
            self._end("finished" if self._stop_at is None else "stopped", self.reason)
        elif self.report.state == "crashed" or self.report.state == "unable":
            self._end(self.report.state, self.report.reason)
        elif status is not None:
            self._end(*self._explain_exit(status))
        elif self._stop_at is not None and time.monotonic() >= self._stop_at:
            self._end("stopped", "it did not stop when asked, and may have hung" if self.was_released else self.reason)
        elif self._silence > (limit := max(self._hang_timeout, START_UP_SECONDS * self.is_starting)):
            if self.report.state == "loading":
                self._end("unable", f"Python did not load the test's libraries within {limit:g} s")
            else:
                self._end("hung", f"no progress for {limit:g} s{' while preparing' * self.is_starting}")

    def result(self) -> StressRun:
        return StressRun(
            tests=self.report.tests,
            together=self.orders["together"],
            gpu=self.gpu,
            core=self.report.core,
            ending=self.ending or "stopped",
            reason=self.reason,
        )

    @staticmethod
    def close_all(children: list["WorkerProcess"]) -> None:
        """Kill them, and wait a while for their memory to be given back."""
        end_groups([child._worker.process for child in children if child._worker], EXIT_GRACE)
        for child in children:
            child._errors.close()

    def _explain_exit(self, status: int) -> tuple[Ending, str]:
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 2000))
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        said = f": {last_line}" if last_line else ""
        number = -status if status < 0 else status - 128  # a wrapper script reports a signal as a shell does
        if number not in set(signal.Signals):
            return "unable", f"the worker exited with status {status}{said}"
        name = signal.Signals(number).name
        # A library that crashes as it loads is a broken install far more often than a broken machine.
        if number in _FAULT_SIGNALS and self.report.state != "loading":
            return "crashed", f"{name}{said}"
        hint = ", perhaps for lack of memory" if number == signal.SIGKILL else said
        return "unable", f"the worker was ended by {name}{hint}"

    def _end(self, ending: Ending, reason: str | None) -> None:
        self.ending, self.reason = ending, reason
        if self._worker:
            kill_group(self._worker.process)
