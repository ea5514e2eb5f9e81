"""Asks NVML through a child process. A faulty GPU can hang any call, so each has a deadline."""

import json
import os
import select
import time
from subprocess import DEVNULL, PIPE
from typing import Literal, TypeVar

import msgspec

from stallwart.evidence.gpu import GpuIdentity, GpuProcess, GpuSample, XidEvent
from stallwart.util.process import Helper, close_pipes, end_helper, python_running, start_helper

T = TypeVar("T")
DEADLINE = 5.0
_ABSENT_CODES = (9, 12)  # driver not loaded, library not found


class NvmlUnavailable(Exception):
    """NVML gave no answer: there is none on this machine, it hangs, or it failed with `code`."""

    def __init__(self, state: Literal["absent", "hung", "failed"], reason: str, code: int | None = None) -> None:
        super().__init__(reason)
        self.state = state
        self.code = code


class Nvml:
    """Sends queries to the NVML worker, which starts on first use. For one thread at a time."""

    def __init__(self) -> None:
        self._worker: Helper | None = None
        self._failure: NvmlUnavailable | None = None

    def __enter__(self) -> "Nvml":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def worker_pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    def gpus(self, deadline: float = DEADLINE) -> list[GpuIdentity]:
        return self.ask("nvml_queries.gpus", list[GpuIdentity], deadline)

    def samples(self, deadline: float = DEADLINE) -> list[GpuSample]:
        return self.ask("nvml_queries.samples", list[GpuSample], deadline)

    def processes(self, deadline: float = DEADLINE) -> list[GpuProcess]:
        return self.ask("nvml_queries.processes", list[GpuProcess], deadline)

    def new_xids(self, deadline: float = DEADLINE) -> list[XidEvent]:
        """Return the Xids since the last call. The first call subscribes: NVML keeps nothing from before."""
        return self.ask("nvml_queries.new_xids", list[XidEvent], deadline)

    def ask(self, query: str, result: type[T], deadline: float = DEADLINE) -> T:
        """Run one of the queries that `nvml_worker` lists. After a hang or a failed start, always raises."""
        if self._failure:
            raise self._failure
        try:
            reply = json.loads(self._exchange(query, deadline))
        except (OSError, ValueError) as error:  # the latter if another thread has closed us meanwhile
            raise self._give_up(NvmlUnavailable("failed", f"NVML could not be asked: {error}")) from None
        if "error" not in reply:
            return msgspec.convert(reply["result"], result)
        failure = NvmlUnavailable(
            "absent" if reply["code"] in _ABSENT_CODES else "failed", f"NVML: {reply['error']}", reply["code"]
        )
        raise self._give_up(failure) if reply["fatal"] else failure

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            end_helper(worker)
            close_pipes(worker)

    def _give_up(self, failure: NvmlUnavailable) -> NvmlUnavailable:
        self._failure = failure
        self.close()
        return failure

    def _exchange(self, query: str, deadline: float) -> bytes:
        worker = self._worker = self._worker or start_helper(
            python_running("stallwart.machine.nvml_worker"), stdin=PIPE, stdout=PIPE, stderr=DEVNULL, bufsize=0
        )
        assert worker.stdin
        assert worker.stdout
        worker.stdin.write(query.encode() + b"\n")
        end = time.monotonic() + deadline
        reply = b""
        while not reply.endswith(b"\n"):
            if not select.select([worker.stdout], [], [], max(0, end - time.monotonic()))[0]:
                raise self._give_up(NvmlUnavailable("hung", f"NVML did not answer within {deadline:g} s"))
            chunk = os.read(worker.stdout.fileno(), 1 << 16)
            if not chunk:
                raise self._give_up(NvmlUnavailable("failed", "NVML crashed the process that called it"))
            reply += chunk
        return reply
