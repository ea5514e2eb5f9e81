"""The task that gathers the others, orders the tests and collects their results."""

import contextlib
import secrets
import sys
import threading
from collections.abc import Collection
from typing import Literal, TypeVar

from stallwart.diagnose.fleet.links import choose_backend, most_rounds, pairs_for
from stallwart.doctor.children import START_DEADLINE
from stallwart.doctor.nodes.directory import DirectoryError, SharedDirectory, polls
from stallwart.doctor.nodes.messages import (
    LONGEST_TEST,
    NodeResult,
    PairAssignment,
    Registration,
    RoundState,
    TestCommand,
)
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.evidence.fleet import Attendance, Backend, Fleet, FleetNode, Pair, PairTest, Readiness, fleet_of
from stallwart.util.background import BackgroundCall
from stallwart.util.hostlist import host_order
from stallwart.util.text import printable

T = TypeVar("T")
_BEAT = 1.0


class Superseded(Exception):
    """The others took this chair for dead, and have begun another meeting."""


class CheckCoordinator:
    """Works in the background, so that its task can take part like any other."""

    def __init__(self, folder: SharedDirectory, meeting: int, seat: TaskPlacement, agenda: CheckOptions) -> None:
        self._folder, self._meeting, self._seat, self._agenda = folder, meeting, seat, agenda
        self._minutes, self._lock, self._closed = RoundState(chair=seat.host), threading.Lock(), threading.Event()
        self._tokens: dict[str, str] = {}
        self._nodes: dict[str, FleetNode] = {}
        self._missed_tasks: list[int] = []
        self._beating = BackgroundCall(self._beat)
        self.holding = BackgroundCall(self._hold)

    def close(self, state: Literal["reported", "abandoned"], status: int = 0) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with contextlib.suppress(DirectoryError):
            with self._lock:
                self._minutes = RoundState(
                    chair=self._seat.host, state=state, status=status, missed_tasks=self._missed_tasks
                )
            self._publish()
            self._folder.remove(str(self._meeting))

    def _publish(self) -> None:
        with self._lock:
            self._minutes.beat += 1
            self._folder.write(f"{self._meeting}.json", self._minutes)

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT):
            self._require_office()
            self._publish()

    def _require_office(self) -> None:
        if self._folder.read(f"{self._meeting + 1}.json", RoundState):
            raise Superseded

    def _hold(self) -> Fleet:
        fleet = self._gather()
        if self._agenda.active:
            self._test(fleet)
        self._require_office()
        return fleet

    def _collect(self, name: str, kind: type[T], found: dict[str, T]) -> bool:
        """Read the files that are new, and say whether there were any."""
        if self._beating.done:
            self._beating.result()
            raise Superseded
        before = len(found)
        for token in self._folder.names(f"{self._meeting}/{name}"):
            if token not in found and (message := self._folder.read(f"{self._meeting}/{name}/{token}", kind)):
                found[token] = message
        return len(found) > before

    def _gather(self) -> Fleet:
        """Wait until all have come, or none has for a while."""
        members: dict[str, Registration] = {}
        while any(self._collect("members", Registration, members) for _ in polls(self._agenda.wait)):
            for token, member in members.items():  # a task that was started again replaces its earlier self
                if member.node:
                    self._tokens[member.node.host], self._nodes[member.node.host] = token, member.node
            if not _lacks_any(self._attendance(members.values())):
                break
        attendance = self._attendance(members.values())
        self._missed_tasks = attendance.absent_tasks
        return fleet_of([self._nodes[host] for host in sorted(self._nodes, key=host_order)], attendance)

    def _attendance(self, members: Collection[Registration]) -> Attendance:
        seat, tasks = self._seat, {member.task for member in members}
        names = {*self._nodes, *(host.partition(".")[0] for host in self._nodes)}
        return Attendance(
            folder=str(self._folder.path.parent),
            waited=self._agenda.wait,
            absent_hosts=[
                host for host in seat.hosts if host not in names and host.partition(".")[0] not in self._nodes
            ],
            absent_tasks=[task for task in range(seat.tasks) if task not in tasks],
            unnamed=max(0, seat.nodes - len(self._nodes)),
        )

    def _ask(self, orders: dict[str, TestCommand], kind: type[T], seconds: float) -> dict[str, T]:
        """Return each host's answer. One that gives none is lost."""
        step, answers = self._minutes.step + 1, dict[str, T]()
        for host, order in orders.items():
            self._folder.write(f"{self._meeting}/{step}/orders/{self._tokens[host]}", order)
        self._minutes.step = step
        self._publish()
        for _ in polls(seconds):
            self._collect(f"{step}/answers", kind, answers)
            if len(answers) >= len(orders):
                break
        for host in orders:
            self._nodes[host].lost = self._tokens[host] not in answers
        return {host: answers[self._tokens[host]] for host in orders if not self._nodes[host].lost}

    def _test(self, fleet: Fleet) -> None:
        agenda = self._agenda
        if len(fleet.nodes) > 1:
            _announce(f"loading PyTorch on {len(fleet.nodes)} nodes")
            seconds = START_DEADLINE + agenda.timeout + agenda.wait
            for host, readiness in self._ask(dict.fromkeys(self._nodes, TestCommand()), Readiness, seconds).items():
                self._nodes[host].readiness = readiness
        fleet.backend, held = choose_backend(fleet.nodes), 0
        for number in range(most_rounds(fleet, agenda.rounds)):
            if pairs := pairs_for(number, fleet, agenda.rounds):
                held += 1
                which = " ".join(map("+".join, pairs)) if len(pairs) <= 4 else f"{len(pairs)} pairs"
                _announce(f"round {held}, {which}")
                orders = {host: order for pair in pairs for host, order in self._orders(pair, fleet.backend).items()}
                halves = self._ask(orders, NodeResult, 2 * agenda.wait + (1 + LONGEST_TEST) * agenda.timeout)
                fleet.tests += [_join(pair, held, halves, agenda.timeout) for pair in pairs]

    def _orders(self, pair: Pair, backend: Backend) -> dict[str, TestCommand]:
        ready = [self._nodes[host].readiness for host in pair]
        ranks = [each.gpus if each and backend == "nccl" else 1 for each in ready]
        seed = secrets.randbits(30)
        return {
            host: TestCommand(
                match=PairAssignment(
                    partner=self._tokens[pair[1 - side]],
                    backend=backend,
                    first_rank=side * ranks[0],
                    world_size=sum(ranks),
                    seed=seed,
                    timeout=self._agenda.timeout,
                )
            )
            for side, host in enumerate(pair)
        }


def _announce(text: str) -> None:
    print(f"Testing: {printable(text)}", file=sys.stderr, flush=True)


def _lacks_any(attendance: Attendance) -> bool:
    return bool(attendance.absent_hosts or attendance.absent_tasks or attendance.unnamed)


def _join(pair: Pair, number: int, halves: dict[str, NodeResult], timeout: float) -> PairTest:
    if silent := [host for host in pair if host not in halves]:
        return PairTest(hosts=pair, round=number, outcome="skipped", detail=f"{silent[0]} stopped answering")

    def rank(host: str) -> int:
        """The end of one side causes an error or a hang on the other, which says less."""
        half = halves[host]
        late = half.outcome == "error" and half.quiet > timeout / 2
        return ("wrong", "error", "skipped", "hung", "late", "ok").index("late" if late else half.outcome)

    host = min(reversed(pair), key=rank)
    half = halves[host]
    return PairTest(
        hosts=pair,
        round=number,
        outcome=half.outcome,
        detail=half.detail and f"on {host}, {half.detail}",
        gigabytes_per_second=half.gigabytes_per_second,
    )
