"""Asks NVML through a child process. A faulty GPU can hang any call, so each has a deadline."""

import json
from subprocess import DEVNULL
from typing import Literal, TypeVar

import msgspec

from stallwart.evidence.gpu import GpuIdentity, GpuProcess, GpuSample, XidEvent
from stallwart.util.process import LineWorker, close_pipes, end_helper, python_running

T = TypeVar("T")
DEADLINE = 5.0
_COMMAND = python_running("stallwart.machine.nvml_worker")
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
        self._worker: LineWorker | None = None
        self._failure: NvmlUnavailable | None = None

    def __enter__(self) -> "Nvml":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def worker_pid(self) -> int | None:
        return self._worker.process.pid if self._worker else None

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
            worker = self._worker = self._worker or LineWorker(_COMMAND, stderr=DEVNULL)
            worker.stdin.write(query.encode() + b"\n")
            if not (lines := worker.read_lines(deadline)):
                raise self._give_up(NvmlUnavailable("hung", f"NVML did not answer within {deadline:g} s"))
            reply = json.loads(b"\n".join(lines))
        except EOFError:
            raise self._give_up(NvmlUnavailable("failed", "NVML crashed the process that called it")) from None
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
            end_helper(worker.process)
            close_pipes(worker.process)

    def _give_up(self, failure: NvmlUnavailable) -> NvmlUnavailable:
        self._failure = failure
        self.close()
        return failure
