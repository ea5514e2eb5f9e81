"""Runs the processes of several active checks side by side, and ends them at a deadline."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from stallwart.evidence.machine import Outcome
from stallwart.privacy import gate
from stallwart.util.process import Helper, end_groups, start_helper
from stallwart.util.text import shorten

Report = TypeVar("Report", bound="CheckResult")
START_DEADLINE = 180.0
"""For loading PyTorch, which can take minutes from a cold network file system."""
_KILL_DEADLINE = 10.0
_POLL = 0.02
_TRANSPORT = re.compile(r" via (P2P|SHM|NET|direct shared memory)")
# -c would put the working directory on the search path, and a script its own directory.
_LAUNCH = """
import sys
sys.path[:] = filter(None, sys.path)
import runpy
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""


class CheckTask(Struct, kw_only=True):
    """One active check to run."""

    kind: str
    ordinals: list[int] = []
    """CUDA's numbers for the GPUs."""
    settings: dict[str, str | None] = {}
    """Changes to the environment. None removes a variable."""
    through_host: bool = False


class CheckResult(Struct, kw_only=True):
    """A worker's report on an active check, or the combined result of its workers."""

    outcome: Outcome | None = None
    ready: bool = False
    detail: str | None = None
    gigabytes_per_second: float | None = None
    transports: list[str] = []
    uuids: list[str] = []
    unkillable: bool = False

    @property
    def verdict(self) -> Outcome | None:
        """The outcome, except that a GPU without room has failed no check."""
        return "skipped" if self.outcome == "error" and "out of memory" in (self.detail or "") else self.outcome


def worker_command(python: str, script: str, *arguments: str) -> list[str]:
    return [python, "-c", _LAUNCH, *arguments, str(Path(__file__).with_name(script))]


def deciding_report(reports: Collection[Report]) -> Report:
    """Return the worst failure of any rank, since its peers only wait for it; else a rank that is not done, if any."""
    order = {"wrong": 0, None: 2, "ok": 3}
    return min(reports, key=lambda report: order.get(report.outcome, 1))


def run_together(
    tasks: Sequence[CheckTask], python: str, deadline: float, pause: Callable[[float], None] = time.sleep
) -> list[CheckResult]:
    with tempfile.TemporaryDirectory(prefix="stallwart-doctor-") as directory, contextlib.ExitStack() as stack:
        groups = []
        for position, task in enumerate(tasks):
            groups.append(group := _Group(task, Path(directory, str(position)), deadline))
            stack.callback(group.end)
            group.start(python)
        while not all([group.poll() for group in groups]):  # noqa: C419 - every group must be polled
            pause(_POLL)
        return [group.result for group in groups]


class _Group:
    """The processes of one check."""

    def __init__(self, task: CheckTask, directory: Path, deadline: float) -> None:
        self.result = CheckResult()
        self._task, self._directory, self._deadline = task, directory, deadline
        self._ranks = range(len(task.ordinals) if task.kind == "all_reduce" else 1)
        self._processes: list[Helper] = []
        self._deadline_at, self._ready = time.monotonic() + START_DEADLINE, False

    def start(self, python: str) -> None:
        self._directory.mkdir()
        shared = {
            **msgspec.structs.asdict(self._task),
            "world_size": len(self._task.ordinals),
            "seed": secrets.randbits(30),
            "store": str(self._directory / "store"),
            "lifetime": int(START_DEADLINE + self._deadline + _KILL_DEADLINE),
        }
        for rank in self._ranks:
            task = json.dumps({**shared, "rank": rank, "report": str(self._directory / f"{rank}.json")})
            command, environment = worker_command(python, "worker.py", task), self._environment(rank)
            with open(self._directory / f"{rank}.log", "wb") as log:
                process = start_helper(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._processes.append(process)

    def _environment(self, rank: int) -> dict[str, str]:
        changes = {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_SUBSYS": "INIT,P2P,SHM,NET",
            "NCCL_DEBUG_FILE": str(self._directory / f"{rank}.nccl"),
            "OMP_NUM_THREADS": "2",
            **self._task.settings,
        }
        if len(set(self._task.ordinals)) < len(self._task.ordinals):
            changes["NCCL_HOSTID"] = f"stallwart-{rank}"  # NCCL lets ranks share a GPU only from different hosts
        return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}

    def poll(self) -> bool:
        """Return whether the check is over."""
        if self.result.outcome:
            return True
        states = [self._state(rank) for rank in self._ranks]
        if not self._ready and all(state.ready or state.outcome for state in states):
            self._deadline_at, self._ready = time.monotonic() + self._deadline, True
        if (deciding := deciding_report(states)).outcome:
            self.result = deciding
        elif time.monotonic() < self._deadline_at:
            return False
        elif self._ready:
            self.result = CheckResult(outcome="hung", detail=f"no end within {self._deadline:g} s")
        else:
            self.result = CheckResult(outcome="skipped", detail=f"PyTorch did not load within {START_DEADLINE:g} s")
        self.end()
        self._add_nccl_log()
        return True

    def _state(self, rank: int) -> CheckResult:
        status = self._processes[rank].poll()
        lines = self._read(f"{rank}.json").split("\n")[:-1]
        state = msgspec.json.decode(lines[-1], type=CheckResult) if lines else CheckResult()
        if state.outcome or status is None:
            return state
        ending = f"Exited with status {status}"
        if status < 0:
            ending = f"Killed by signal {-status} ({signal.strsignal(-status)})"
        last_line = gate.clean_text(self._read(f"{rank}.log").strip().rpartition("\n")[2])
        return CheckResult(outcome="error", detail=f"{ending}: {shorten(last_line, 300)}" if last_line else ending)

    def _read(self, name: str) -> str:
        try:
            with open(self._directory / name, errors="replace") as file:
                return file.read(1 << 22)
        except FileNotFoundError:
            return ""

    def _add_nccl_log(self) -> None:
        log = "".join(self._read(f"{rank}.nccl") for rank in self._ranks)
        found = {"SHM" if name.startswith("direct") else name for name in _TRANSPORT.findall(log)}
        self.result.transports = self.result.transports or sorted(found)
        warnings = re.findall(r"NCCL WARN .{1,300}", log)
        if self.result.outcome == "error" and warnings:
            self.result.detail = f"{shorten(self.result.detail or '', 600)}\n{warnings[-1]}"

    def end(self) -> None:
        processes, self._processes = self._processes, []
        if not end_groups(processes, _KILL_DEADLINE):
            self.result.unkillable = True
