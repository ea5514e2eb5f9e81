"""This node's side of the all-reduces in pairs. It drives `pair_worker.py`, which holds PyTorch."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

import msgspec
import psutil

from stallwart.diagnose.fleet.differences import nccl_interface
from stallwart.diagnose.machine import busy_reason
from stallwart.doctor.active import offers_gpus, visible_gpus
from stallwart.doctor.children import START_DEADLINE, CheckResult, deciding_report, worker_command
from stallwart.doctor.nodes.messages import LONGEST_TEST, ListenerAddress, NodeResult, PairAssignment
from stallwart.doctor.nodes.placement import CheckOptions
from stallwart.evidence.fleet import FleetNode, Readiness
from stallwart.util.process import LineWorker, end_groups

_NO_PARTNER = NodeResult(outcome="skipped", detail="the partner did not begin the test")


class WorkerMessage(CheckResult, kw_only=True):
    """One line of output from `pair_worker.py`: how far a rank has come, or its result."""

    test: int = 0
    rank: int = 0
    stage: str = "starting"
    port: int | None = None


class PairWorker(LineWorker):
    """The running `pair_worker.py`. Its first task, which needs no `start`, is to load PyTorch."""

    def __init__(self, python: str) -> None:
        # NCCL_COMM_ID would send every pair to one address.
        environment = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"}
        environment["OMP_NUM_THREADS"] = "1"
        super().__init__(worker_command(python, "pair_worker.py"), env=environment, stderr=subprocess.DEVNULL)
        self._test = 0
        self._reports = {0: WorkerMessage()}
        self.port: int | None = None
        self.quiet = 0.0

    def start(self, rank: int, **task: object) -> None:
        self._reports[rank] = WorkerMessage()
        self._send({**task, "rank": rank, "test": self._test})

    def end(self) -> None:
        self._test, self._reports, self.port = self._test + 1, {}, None
        self._send(None)

    def _send(self, task: dict[str, object] | None) -> None:
        with contextlib.suppress(BrokenPipeError):  # `wait` reports that it has ended
            self.stdin.write(json.dumps(task).encode() + b"\n")

    def wait(self, seconds: float, enough: Callable[[], object] = lambda: False) -> WorkerMessage:
        """Return the report that decides the test, or else that of a rank which has been stuck for so long."""
        last_read = started = time.monotonic()
        while not (deciding := deciding_report(self._reports.values())).outcome and not enough():
            try:
                lines = self.read_lines(min(last_read + seconds, started + LONGEST_TEST * seconds) - time.monotonic())
            except EOFError:
                self.quiet = time.monotonic() - last_read
                return WorkerMessage(outcome="error", detail="the process that holds PyTorch ended")
            if not lines:
                break
            self.quiet, last_read = time.monotonic() - last_read, time.monotonic()
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # Python's start-up files may print
                    self._record(msgspec.json.decode(line, type=WorkerMessage))
        return deciding

    def result(self, seconds: float, enough: Callable[[], object] = lambda: False) -> NodeResult:
        report = self.wait(seconds, enough)
        return NodeResult(
            outcome=report.verdict or "hung",
            detail=report.detail if report.outcome else f"still {report.stage} after {seconds:g} s",
            gigabytes_per_second=report.gigabytes_per_second,
            quiet=self.quiet,
        )

    def _record(self, report: WorkerMessage) -> None:
        if report.test == self._test and not self._reports[report.rank].outcome:
            self._reports[report.rank], self.port = report, self.port or report.port


class PairTester:
    """Runs the coordinator's commands on this node: get ready, or take one side of a test."""

    def __init__(self, node: FleetNode | None, python: str, options: CheckOptions) -> None:
        self._node, self._python, self._options = node, python, options
        self._worker: PairWorker | None = None
        self._ordinals: list[int] = []

    def close(self) -> None:
        if self._worker:
            end_groups([self._worker.process], 2)

    @functools.cached_property
    def readiness(self) -> Readiness:
        """Load PyTorch and choose the GPUs, once for all terms."""
        if not (self._options.active and self._node):  # only its own user can allow it to listen
            return Readiness(torch=False, reason="it was started without --active")
        try:
            self._worker = worker = PairWorker(self._python)
        except OSError as error:
            return Readiness(torch=False, reason=f"{self._python} cannot be run: {error.strerror}")
        if (loaded := worker.wait(START_DEADLINE)).outcome != "ok":
            return Readiness(torch=False, reason=loaded.detail or f"PyTorch did not load within {START_DEADLINE:g} s")
        worker.end()
        worker.start(0, kind="devices", lifetime=int(self._options.timeout) + 10, settings={})
        found, machine = worker.wait(self._options.timeout), self._node.machine
        worker.end()
        if found.outcome != "ok":
            reason = found.detail or f"CUDA did not start within {self._options.timeout:g} s"
            if not offers_gpus(machine):
                return Readiness(torch=True)
            return Readiness(torch=True, reason=reason, broken=found.outcome != "skipped")
        visible, reasons = visible_gpus(machine, found.uuids), []
        for index in dict.fromkeys(self._options.chosen or sorted(visible)):
            if index not in visible:
                reasons.append(f"PyTorch does not see GPU {index}")
            elif not self._options.force and (busy := busy_reason(visible[index][1])):
                reasons.append(f"GPU {index} is {busy}")
            else:
                self._ordinals.append(visible[index][0])
        return Readiness(torch=True, gpus=len(self._ordinals), reason=reasons[0] if reasons else None)

    def test(
        self,
        assignment: PairAssignment,
        send: Callable[[ListenerAddress], None],
        receive: Callable[[], ListenerAddress | None],
    ) -> NodeResult:
        """The two nodes exchange addresses first, so that a slow directory never counts against the network."""
        assert self._worker
        worker = self._worker
        ordinals: Sequence[int | None] = self._ordinals if assignment.backend == "nccl" else [None]
        places = list(enumerate(ordinals, assignment.first_rank))
        try:
            if assignment.first_rank:
                if not (listener := receive()) or not listener.port:
                    return _NO_PARTNER
                self._start(places, assignment, listener)
                send(ListenerAddress())
            else:
                self._start(places[:1], assignment, ListenerAddress(address=(address := self._address(assignment))))
                result = worker.result(assignment.timeout, lambda: worker.port)
                if not worker.port:
                    send(ListenerAddress())
                    return result
                self._start(places[1:], assignment, listener := ListenerAddress(address=address, port=worker.port))
                send(listener)
                if not receive():
                    return _NO_PARTNER
            return worker.result(assignment.timeout)
        finally:
            worker.end()

    def _start(
        self, places: Sequence[tuple[int, int | None]], assignment: PairAssignment, listener: ListenerAddress
    ) -> None:
        """Each place is a rank, and CUDA's number for its GPU."""
        assert self._worker
        interface = self._interface(assignment)
        for rank, ordinal in places:
            self._worker.start(
                rank,
                kind="all_reduce",
                ordinal=ordinal,
                backend=assignment.backend,
                world_size=assignment.world_size,
                seed=assignment.seed,
                address=listener.address,
                port=listener.port,
                lifetime=int((1 + LONGEST_TEST) * assignment.timeout + self._options.wait) + 10,
                settings={"GLOO_SOCKET_IFNAME": interface} if interface and assignment.backend == "gloo" else {},
            )

    def _interface(self, assignment: PairAssignment) -> str | None:
        """Gloo stands in for NCCL, so it takes NCCL's interface unless it was given its own."""
        named = os.environ.get("GLOO_SOCKET_IFNAME") if assignment.backend == "gloo" else None
        return named or (nccl_interface(self._node.machine) if self._node else None)

    def _address(self, assignment: PairAssignment) -> str:
        addresses = psutil.net_if_addrs().get((self._interface(assignment) or "").partition(",")[0], [])
        routable = (
            each.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in addresses
            if each.family == family and "%" not in each.address
        )
        return next(routable, socket.gethostname())
