"""One worker process: its reports, its deadlines and how it ended."""

import contextlib
import io
import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import IO, Any, Literal

import msgspec

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.stress import Ending, StressResult, StressRun, StressTest
from stallwart.util.process import Helper, end_groups, kill_group, start_helper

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
        self._pending = b""
        self._errors: IO[bytes] = io.BytesIO()
        self._process: Helper | None = None
        environment = {name: value for name, value in os.environ.items() if name not in _SPOILING_VARIABLES}
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `close`)
            self._process = start_helper(
                [python, "-c", _BOOTSTRAP, str(Path(__file__).parent), json.dumps(orders)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                bufsize=0,
                env=environment | _ONE_THREAD,
            )
        except OSError as error:
            self._end("unable", f"{python} could not be started: {error.strerror or error}")
        else:
            assert self._process.stdout
            os.set_blocking(self._process.stdout.fileno(), False)

    @property
    def is_starting(self) -> bool:
        return self.ending is None and self.report.state in ("loading", "preparing")

    def release(self) -> None:
        """Let the tests begin."""
        self.was_released, self._silence = True, 0.0
        if self._process and self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(b"go\n")

    def stop(self, reason: str | None = None) -> None:
        """Ask for the results so far."""
        if self.ending is None and self._stop_at is None and self._process and self._process.stdin:
            self._stop_at, self.reason = time.monotonic() + STOP_GRACE * self.was_released, reason
            self._process.stdin.close()

    def poll(self, waited: float) -> None:
        """Read the reports, and end the child if its time is up. `waited` is the time since the last call."""
        if self.ending or not self._process:
            return
        status = self._process.poll()
        before = (self.report.state, self.report.progress)
        self._read()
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

    def close(self, deadline: float) -> None:
        """Wait, at most until the monotonic `deadline`, for the memory to be given back."""
        if self._process:
            end_groups([self._process], deadline - time.monotonic())
        self._errors.close()

    def _read(self) -> None:
        assert self._process
        assert self._process.stdout
        while chunk := self._process.stdout.read(1 << 16):
            *lines, self._pending = (self._pending + chunk).split(b"\n")
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a wrapper script's greeting
                    self.report = msgspec.json.decode(line, type=WorkerReport)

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
        self.kill()

    def kill(self) -> None:
        if self._process:
            kill_group(self._process)
