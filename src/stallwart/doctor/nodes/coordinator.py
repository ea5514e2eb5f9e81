"""The elected task of `doctor --nodes`: it waits for the others, assigns the tests and collects their results."""

import contextlib
import secrets
import sys
import threading
from collections.abc import Collection, Iterator
from typing import Literal, TypeVar

from stallwart.diagnose.fleet.links import choose_backend, most_rounds, pairs_for
from stallwart.doctor.children import START_DEADLINE
from stallwart.doctor.nodes.messages import (
    LONGEST_TEST,
    CheckCommand,
    DirectoryError,
    NodeResult,
    PairAssignment,
    Registration,
    RoundState,
    SharedDirectory,
    polls,
)
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.evidence.fleet import Attendance, Backend, Fleet, FleetNode, Pair, PairTest, Readiness, fleet_of
from stallwart.util.background import BackgroundCall
from stallwart.util.hostlist import host_order
from stallwart.util.text import printable

T = TypeVar("T")
HEARTBEAT_INTERVAL = 1.0


class Superseded(Exception):
    """The others took this coordinator for dead, and have elected another."""


class CheckCoordinator:
    """Collects the nodes' snapshots and runs the tests, in the background so that its task can take part too."""

    def __init__(self, directory: SharedDirectory, term: int, placement: TaskPlacement, options: CheckOptions) -> None:
        self._directory, self._term, self._placement, self._options = directory, term, placement, options
        self._state, self._lock, self._closed = RoundState(chair=placement.host), threading.Lock(), threading.Event()
        self._tokens: dict[str, str] = {}
        self._nodes: dict[str, FleetNode] = {}
        self._missed_tasks: list[int] = []
        self._heartbeat = BackgroundCall(self._send_heartbeats)
        self.work = BackgroundCall(self._run)

    def close(self, state: Literal["reported", "abandoned"], status: int = 0) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        with contextlib.suppress(DirectoryError):
            with self._lock:
                self._state = RoundState(
                    chair=self._placement.host, state=state, status=status, missed_tasks=self._missed_tasks
                )
            self._publish()
            self._directory.remove(str(self._term))

    def _publish(self) -> None:
        with self._lock:
            self._state.beat += 1
            self._directory.publish(self._term, self._state)

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(HEARTBEAT_INTERVAL):
            self._raise_if_superseded()
            self._publish()

    def _raise_if_superseded(self) -> None:
        if self._directory.state_of(self._term + 1):
            raise Superseded

    def _run(self) -> Fleet:
        fleet = self._gather()
        if self._options.active:
            self._test(fleet)
        self._raise_if_superseded()
        return fleet

    def _collect(self, name: str, kind: type[T], found: dict[str, T]) -> bool:
        """Read the files that are new, and say whether there were any."""
        if self._heartbeat.done:
            self._heartbeat.result()
            raise Superseded
        before = len(found)
        for token in self._directory.names(f"{self._term}/{name}"):
            if token not in found and (message := self._directory.read(f"{self._term}/{name}/{token}", kind)):
                found[token] = message
        return len(found) > before

    def _gather(self) -> Fleet:
        """Wait until all tasks have registered, or no new one has for `--wait` seconds."""
        members: dict[str, Registration] = {}
        while any(self._collect("members", Registration, members) for _ in polls(self._options.wait)):
            for token, member in members.items():  # a task that was started again replaces its earlier self
                if member.node:
                    self._tokens[member.node.host], self._nodes[member.node.host] = token, member.node
            if self._attendance(members.values()).is_complete:
                break
        attendance = self._attendance(members.values())
        self._missed_tasks = attendance.absent_tasks
        return fleet_of([self._nodes[host] for host in sorted(self._nodes, key=host_order)], attendance)

    def _attendance(self, members: Collection[Registration]) -> Attendance:
        placement, tasks = self._placement, {member.task for member in members}
        names = {*self._nodes, *(host.partition(".")[0] for host in self._nodes)}
        return Attendance(
            folder=str(self._directory.path.parent),
            waited=self._options.wait,
            absent_hosts=[
                host for host in placement.hosts if host not in names and host.partition(".")[0] not in self._nodes
            ],
            absent_tasks=[task for task in range(placement.tasks) if task not in tasks],
            unnamed=max(0, placement.nodes - len(self._nodes)),
        )

    def _ask(self, commands: dict[str, CheckCommand], kind: type[T], seconds: float) -> dict[str, T]:
        """Return each host's answer. One that gives none is lost."""
        step, answers = self._state.step + 1, dict[str, T]()
        for host, command in commands.items():
            self._directory.write(f"{self._term}/{step}/orders/{self._tokens[host]}", command)
        self._state.step = step
        self._publish()
        for _ in polls(seconds):
            self._collect(f"{step}/answers", kind, answers)
            if len(answers) >= len(commands):
                break
        for host in commands:
            self._nodes[host].lost = self._tokens[host] not in answers
        return {host: answers[self._tokens[host]] for host in commands if not self._nodes[host].lost}

    def _test(self, fleet: Fleet) -> None:
        options = self._options
        if len(fleet.nodes) > 1:
            _announce(f"loading PyTorch on {len(fleet.nodes)} nodes")
            seconds = START_DEADLINE + options.timeout + options.wait
            for host, readiness in self._ask(dict.fromkeys(self._nodes, CheckCommand()), Readiness, seconds).items():
                self._nodes[host].readiness = readiness
        fleet.backend, round_number = choose_backend(fleet.nodes), 0
        for index in range(most_rounds(fleet, options.rounds)):
            if pairs := pairs_for(index, fleet, options.rounds):
                round_number += 1
                which = " ".join(map("+".join, pairs)) if len(pairs) <= 4 else f"{len(pairs)} pairs"
                _announce(f"round {round_number}, {which}")
                commands = dict(each for pair in pairs for each in self._commands(pair, fleet.backend))
                results = self._ask(commands, NodeResult, 2 * options.wait + (1 + LONGEST_TEST) * options.timeout)
                fleet.tests += [_join(pair, round_number, results, options.timeout) for pair in pairs]

    def _commands(self, pair: Pair, backend: Backend) -> Iterator[tuple[str, CheckCommand]]:
        ready = [self._nodes[host].readiness for host in pair]
        ranks = [each.gpus if each and backend == "nccl" else 1 for each in ready]
        seed = secrets.randbits(30)
        for side, host in enumerate(pair):
            assignment = PairAssignment(
                partner=self._tokens[pair[1 - side]],
                backend=backend,
                first_rank=side * ranks[0],
                world_size=sum(ranks),
                seed=seed,
                timeout=self._options.timeout,
            )
            yield host, CheckCommand(match=assignment)


def _announce(text: str) -> None:
    print(f"Testing: {printable(text)}", file=sys.stderr, flush=True)


def _join(pair: Pair, number: int, results: dict[str, NodeResult], timeout: float) -> PairTest:
    if silent := [host for host in pair if host not in results]:
        return PairTest(hosts=pair, round=number, outcome="skipped", detail=f"{silent[0]} stopped answering")

    def priority(host: str) -> int:
        """The end of one side causes an error or a hang on the other, which is only a consequence."""
        result = results[host]
        late = result.outcome == "error" and result.quiet > timeout / 2
        return ("wrong", "error", "skipped", "hung", "late", "ok").index("late" if late else result.outcome)

    host = min(reversed(pair), key=priority)
    result = results[host]
    return PairTest(
        hosts=pair,
        round=number,
        outcome=result.outcome,
        detail=result.detail and f"on {host}, {result.detail}",
        gigabytes_per_second=result.gigabytes_per_second,
    )
