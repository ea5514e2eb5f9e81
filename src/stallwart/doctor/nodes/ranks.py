"""Drives `pair_worker.py`, which holds PyTorch and forks the ranks of each test."""

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable

import msgspec

from stallwart.doctor.children import worker_command
from stallwart.doctor.nodes.messages import LONGEST_TEST
from stallwart.evidence.machine import Outcome


class Report(msgspec.Struct, kw_only=True):
    test: int = 0
    rank: int = 0
    stage: str = "starting"
    port: int | None = None
    outcome: Outcome | None = None
    detail: str | None = None
    gigabytes_per_second: float | None = None
    uuids: list[str] = []


class Ranks:
    """At first there is one task: to load PyTorch."""

    def __init__(self, python: str) -> None:
        # NCCL_COMM_ID would send every pair to one address.
        environment = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"}
        self._process = subprocess.Popen(
            worker_command(python, "pair_worker.py"),
            env={**environment, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._test, self._unread = 0, b""
        self._reports = {0: Report()}
        self.port: int | None = None
        self.quiet = 0.0

    def start(self, rank: int, **task: object) -> None:
        self._reports[rank] = Report()
        self._send({**task, "rank": rank, "test": self._test})

    def end(self) -> None:
        self._test, self._reports, self.port = self._test + 1, {}, None
        self._send(None)

    def _send(self, order: dict[str, object] | None) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `wait` tells
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def wait(self, seconds: float, enough: Callable[[], object] = lambda: False) -> Report:
        """Return the report that settles the test, or else that of a rank which has been stuck for so long."""
        assert self._process.stdout
        heard = started = time.monotonic()
        while True:
            reports = self._reports.values()
            if failed := [report for report in reports if report.outcome not in (None, "ok")]:
                return min(failed, key=lambda report: report.outcome != "wrong")
            telling = min(reports, key=lambda report: report.outcome == "ok")
            if telling.outcome or enough():
                return telling
            left = min(heard + seconds, started + LONGEST_TEST * seconds) - time.monotonic()
            if not select.select([self._process.stdout], [], [], max(0, left))[0]:
                return telling
            self.quiet, heard = time.monotonic() - heard, time.monotonic()
            if not (data := self._process.stdout.read(1 << 16)):
                return Report(outcome="error", detail="the process that holds PyTorch ended")
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # Python's start-up files may print
                    self._note(msgspec.json.decode(line, type=Report))

    def _note(self, report: Report) -> None:
        if report.test == self._test and not self._reports[report.rank].outcome:
            self._reports[report.rank], self.port = report, self.port or report.port

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=2)
