"""This node's side of the all-reduces in pairs. It drives `pair_worker.py`, which holds PyTorch."""

import contextlib
import json
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

import msgspec
import psutil

from stallwart.diagnose.fleet.differences import nccl_interface
from stallwart.diagnose.machine import busy_reason
from stallwart.doctor.active import offers_gpus, visible_gpus
from stallwart.doctor.children import START_DEADLINE, worker_command
from stallwart.doctor.nodes.messages import LONGEST_TEST, ListenerAddress, NodeResult, PairAssignment
from stallwart.doctor.nodes.placement import CheckOptions
from stallwart.evidence.fleet import FleetNode, Readiness
from stallwart.evidence.machine import Outcome
from stallwart.util.process import end_groups, start_helper

_NO_PARTNER = NodeResult(outcome="skipped", detail="the partner did not begin the test")


class WorkerMessage(msgspec.Struct, kw_only=True):
    test: int = 0
    rank: int = 0
    stage: str = "starting"
    port: int | None = None
    outcome: Outcome | None = None
    detail: str | None = None
    gigabytes_per_second: float | None = None
    uuids: list[str] = []


class PairWorker:
    """At first there is one task: to load PyTorch."""

    def __init__(self, python: str) -> None:
        # NCCL_COMM_ID would send every pair to one address.
        environment = {name: value for name, value in os.environ.items() if name != "NCCL_COMM_ID"}
        self._process = start_helper(
            worker_command(python, "pair_worker.py"),
            env={**environment, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )
        self._test, self._unread = 0, b""
        self._reports = {0: WorkerMessage()}
        self.port: int | None = None
        self.quiet = 0.0

    def start(self, rank: int, **task: object) -> None:
        self._reports[rank] = WorkerMessage()
        self._send({**task, "rank": rank, "test": self._test})

    def end(self) -> None:
        self._test, self._reports, self.port = self._test + 1, {}, None
        self._send(None)

    def _send(self, order: dict[str, object] | None) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `wait` tells
            self._process.stdin.write(json.dumps(order).encode() + b"\n")

    def wait(self, seconds: float, enough: Callable[[], object] = lambda: False) -> WorkerMessage:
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
                return WorkerMessage(outcome="error", detail="the process that holds PyTorch ended")
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):  # Python's start-up files may print
                    self._note(msgspec.json.decode(line, type=WorkerMessage))

    def _note(self, report: WorkerMessage) -> None:
        if report.test == self._test and not self._reports[report.rank].outcome:
            self._reports[report.rank], self.port = report, self.port or report.port

    def close(self) -> None:
        end_groups([self._process], 2)


class PairTester:
    def __init__(self, node: FleetNode | None, python: str, agenda: CheckOptions) -> None:
        self._node, self._python, self._agenda = node, python, agenda
        self._ranks: PairWorker | None = None
        self._readiness: Readiness | None = None
        self._ordinals: list[int] = []

    def close(self) -> None:
        if self._ranks:
            self._ranks.close()

    def get_ready(self) -> Readiness:
        self._readiness = self._readiness or self._load()
        return self._readiness

    def _load(self) -> Readiness:
        if not (self._agenda.active and self._node):  # only its own user can allow it to listen
            return Readiness(torch=False, reason="it was started without --active")
        try:
            self._ranks = ranks = PairWorker(self._python)
        except OSError as error:
            return Readiness(torch=False, reason=f"{self._python} cannot be run: {error.strerror}")
        if (loaded := ranks.wait(START_DEADLINE)).outcome != "ok":
            return Readiness(torch=False, reason=loaded.detail or f"PyTorch did not load within {START_DEADLINE:g} s")
        ranks.end()
        ranks.start(0, kind="devices", lifetime=int(self._agenda.timeout) + 10, settings={})
        found, machine = ranks.wait(self._agenda.timeout), self._node.machine
        ranks.end()
        if found.outcome != "ok":
            reason = found.detail or f"CUDA did not start within {self._agenda.timeout:g} s"
            if not offers_gpus(machine):
                return Readiness(torch=True)
            return Readiness(torch=True, reason=reason, broken=found.outcome != "skipped")
        visible, reasons = visible_gpus(machine, found.uuids), []
        for index in dict.fromkeys(self._agenda.chosen or sorted(visible)):
            if index not in visible:
                reasons.append(f"PyTorch does not see GPU {index}")
            elif not self._agenda.force and (busy := busy_reason(visible[index][1])):
                reasons.append(f"GPU {index} is {busy}")
            else:
                self._ordinals.append(visible[index][0])
        return Readiness(torch=True, gpus=len(self._ordinals), reason=reasons[0] if reasons else None)

    def test(
        self, match: PairAssignment, tell: Callable[[ListenerAddress], None], hear: Callable[[], ListenerAddress | None]
    ) -> NodeResult:
        """The two nodes call each other first, so that a slow directory never counts against the network."""
        assert self._ranks
        ranks = self._ranks
        ordinals: Sequence[int | None] = self._ordinals if match.backend == "nccl" else [None]
        places = list(enumerate(ordinals, match.first_rank))
        try:
            if match.first_rank:
                if not (call := hear()) or not call.port:
                    return _NO_PARTNER
                self._start(places, match, call)
                tell(ListenerAddress())
            else:
                self._start(places[:1], match, ListenerAddress(address=(address := self._address(match))))
                report = ranks.wait(match.timeout, lambda: ranks.port)
                if not ranks.port:
                    tell(ListenerAddress())
                    return _half(report, match, ranks.quiet)
                self._start(places[1:], match, call := ListenerAddress(address=address, port=ranks.port))
                tell(call)
                if not hear():
                    return _NO_PARTNER
            return _half(ranks.wait(match.timeout), match, ranks.quiet)
        finally:
            ranks.end()

    def _start(self, places: Sequence[tuple[int, int | None]], match: PairAssignment, call: ListenerAddress) -> None:
        """Each place is a rank, and CUDA's number for its GPU."""
        assert self._ranks
        interface = self._interface(match)
        for rank, ordinal in places:
            self._ranks.start(
                rank,
                kind="all_reduce",
                ordinal=ordinal,
                backend=match.backend,
                world_size=match.world_size,
                seed=match.seed,
                address=call.address,
                port=call.port,
                lifetime=int((1 + LONGEST_TEST) * match.timeout + self._agenda.wait) + 10,
                settings={"GLOO_SOCKET_IFNAME": interface} if interface and match.backend == "gloo" else {},
            )

    def _interface(self, match: PairAssignment) -> str | None:
        """Gloo stands in for NCCL, so it takes NCCL's interface unless it was given its own."""
        named = os.environ.get("GLOO_SOCKET_IFNAME") if match.backend == "gloo" else None
        return named or (nccl_interface(self._node.machine) if self._node else None)

    def _address(self, match: PairAssignment) -> str:
        addresses = psutil.net_if_addrs().get((self._interface(match) or "").partition(",")[0], [])
        routable = (
            each.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in addresses
            if each.family == family and "%" not in each.address
        )
        return next(routable, socket.gethostname())


def _half(report: WorkerMessage, match: PairAssignment, quiet: float) -> NodeResult:
    no_room = report.outcome == "error" and "out of memory" in (report.detail or "")
    return NodeResult(
        outcome="skipped" if no_room else report.outcome or "hung",
        detail=report.detail if report.outcome else f"still {report.stage} after {match.timeout:g} s",
        gigabytes_per_second=report.gigabytes_per_second,
        quiet=quiet,
    )
