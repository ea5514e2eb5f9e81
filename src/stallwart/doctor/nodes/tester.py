"""This node's side of the all-reduces in pairs."""

import os
import socket
from collections.abc import Callable, Sequence

import psutil

from stallwart.diagnose.fleet.traits import nccl_interface
from stallwart.diagnose.machine import busy_reason
from stallwart.doctor.active import offers_gpus, visible_gpus
from stallwart.doctor.children import START_DEADLINE
from stallwart.doctor.nodes.messages import LONGEST_TEST, Call, Half, Match
from stallwart.doctor.nodes.ranks import Ranks, Report
from stallwart.doctor.nodes.seat import Agenda
from stallwart.evidence.fleet import Node, Readiness

_NO_PARTNER = Half(outcome="skipped", detail="the partner did not begin the test")


class Tester:
    def __init__(self, node: Node | None, python: str, agenda: Agenda) -> None:
        self._node, self._python, self._agenda = node, python, agenda
        self._ranks: Ranks | None = None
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
            self._ranks = ranks = Ranks(self._python)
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

    def test(self, match: Match, tell: Callable[[Call], None], hear: Callable[[], Call | None]) -> Half:
        """The two nodes call each other first, so that a slow folder never counts against the network."""
        assert self._ranks
        ranks = self._ranks
        ordinals: Sequence[int | None] = self._ordinals if match.backend == "nccl" else [None]
        places = list(enumerate(ordinals, match.first_rank))
        try:
            if match.first_rank:
                if not (call := hear()) or not call.port:
                    return _NO_PARTNER
                self._start(places, match, call)
                tell(Call())
            else:
                self._start(places[:1], match, Call(address=(address := self._address(match))))
                report = ranks.wait(match.timeout, lambda: ranks.port)
                if not ranks.port:
                    tell(Call())
                    return _half(report, match, ranks.quiet)
                self._start(places[1:], match, call := Call(address=address, port=ranks.port))
                tell(call)
                if not hear():
                    return _NO_PARTNER
            return _half(ranks.wait(match.timeout), match, ranks.quiet)
        finally:
            ranks.end()

    def _start(self, places: Sequence[tuple[int, int | None]], match: Match, call: Call) -> None:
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

    def _interface(self, match: Match) -> str | None:
        """Gloo stands in for NCCL, so it takes NCCL's interface unless it was given its own."""
        named = os.environ.get("GLOO_SOCKET_IFNAME") if match.backend == "gloo" else None
        return named or (nccl_interface(self._node.machine) if self._node else None)

    def _address(self, match: Match) -> str:
        addresses = psutil.net_if_addrs().get((self._interface(match) or "").partition(",")[0], [])
        routable = (
            each.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for each in addresses
            if each.family == family and "%" not in each.address
        )
        return next(routable, socket.gethostname())


def _half(report: Report, match: Match, quiet: float) -> Half:
    no_room = report.outcome == "error" and "out of memory" in (report.detail or "")
    return Half(
        outcome="skipped" if no_room else report.outcome or "hung",
        detail=report.detail if report.outcome else f"still {report.stage} after {match.timeout:g} s",
        gigabytes_per_second=report.gigabytes_per_second,
        quiet=quiet,
    )
