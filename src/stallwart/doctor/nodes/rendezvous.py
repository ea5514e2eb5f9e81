"""One task of `doctor --nodes`: it joins or wins the election, runs the coordinator's commands, and gets the outcome.

An earlier run's term is either closed or has no heartbeat, just like that of a coordinator that has died.
"""

import contextlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from stallwart.diagnose.knowledge import Knowledge
from stallwart.doctor.nodes.coordinator import HEARTBEAT_INTERVAL, CheckCoordinator, Superseded
from stallwart.doctor.nodes.messages import (
    CheckCommand,
    DirectoryError,
    ListenerAddress,
    Registration,
    RoundState,
    SharedDirectory,
    polls,
)
from stallwart.doctor.nodes.pair_test import PairTester
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.doctor.nodes.snapshots import describe_node
from stallwart.evidence.fleet import Attendance, Fleet, FleetNode, fleet_of
from stallwart.machine.interpreter import find_python
from stallwart.machine.snapshot import take_snapshot
from stallwart.terminal.stderr import say
from stallwart.util.text import duration

_MOST_TERMS = 4
_LEAST_TIMEOUT = 5.0


def check_nodes(
    placement: TaskPlacement,
    options: CheckOptions,
    python: str | None,
    knowledge: Knowledge,
    report: Callable[[Fleet], int],
) -> int:
    """`report` prints the outcome and returns the exit status, which all tasks then share."""
    python, host = find_python(python), placement.host
    node = describe_node(host, take_snapshot(python=python, knowledge=knowledge)) if placement.first_on_host else None
    nodes, reported = [node] if node else [], []

    def report_once(fleet: Fleet) -> int:
        """A launcher's tasks that are cut off from the others would each add a report to the true one."""
        reported.append(fleet)
        attendance = fleet.attendance
        if not (placement.task and attendance):
            return report(fleet)
        if attendance.trouble:
            say(f"{host} cannot use {attendance.folder}: {attendance.trouble}")
            return 3
        if len(fleet.nodes) < 2 and 0 in attendance.absent_tasks:
            say(f"{host} found no other node in {attendance.folder} within {duration(options.wait)}. Is it shared?")
            return 1
        return report(fleet)

    if placement.directory is None:
        alone = fleet_of(nodes)
        alone.backend = "gloo" if options.active else None
        return report(alone)
    directory = SharedDirectory(placement.directory, options.wait)
    try:
        with contextlib.closing(PairTester(node, python, options)) as tester:
            outcome = Participant(directory, placement, options, node, tester, report_once).run()
    except DirectoryError as error:
        attendance = Attendance(folder=str(placement.directory.parent), waited=options.wait, trouble=str(error))
        return report_once(fleet_of(nodes, attendance))
    if placement.task in outcome.missed_tasks:
        say(f"{host} came too late for the report; raise --wait")
    elif not reported and placement.task is None:
        say(f"{outcome.chair} has printed the report")
    return outcome.status


@dataclass
class Participant:
    """One task's side of the rendezvous, whether or not it is also the coordinator."""

    directory: SharedDirectory
    placement: TaskPlacement
    options: CheckOptions
    node: FleetNode | None
    tester: PairTester
    report: Callable[[Fleet], int]
    """Called only in the coordinator, before any task ends: a launcher may kill the rest when one fails."""

    def run(self) -> RoundState:
        """Return the last state of the term that reported. Raises DirectoryError."""
        term = 0
        for _ in range(_MOST_TERMS):
            term, has_won = self._join_or_claim(term)
            coordinator = CheckCoordinator(self.directory, term, self.placement, self.options) if has_won else None
            try:
                with contextlib.suppress(Superseded):
                    if outcome := self._follow(term, coordinator):
                        return outcome
            finally:
                if coordinator:
                    coordinator.close("abandoned")
        raise DirectoryError("what one node writes there does not reach the others in time")

    def _join_or_claim(self, failed_term: int) -> tuple[int, bool]:
        """Return the term to take part in, and whether this task is its coordinator."""
        latest, placement = self.directory.latest_term(), self.placement
        if latest > failed_term:
            state = self.directory.state_of(latest)
            if failed_term or state is None or state.state == "open":
                return latest, False
            if state.state == "reported" and placement.own_directory and placement.task in state.missed_tasks:
                return latest, False  # this run has reported without us
        term = max(latest, failed_term) + 1
        return term, self.directory.claim(term, RoundState(chair=placement.host))

    def _follow(self, term: int, coordinator: CheckCoordinator | None) -> RoundState | None:
        """Run the commands of each step. Return None if the term ended without a report."""
        token, step, beat = secrets.token_hex(8), 0, 0
        self.directory.write(f"{term}/members/{token}", Registration(task=self.placement.task, node=self.node))
        while True:
            since = time.monotonic()  # no heartbeat could be seen while a command ran
            for _ in polls(math.inf):
                if coordinator and coordinator.work.done:
                    return self._conclude(coordinator)
                asked, state = time.monotonic(), self.directory.state_of(term)
                if state and state.state != "open":
                    return state if state.state == "reported" else None
                beat = state.beat if state else beat
                heartbeat = self.directory.election.follow(term, beat, HEARTBEAT_INTERVAL, asked - since)
                since = asked if heartbeat.silent_for else time.monotonic()  # a slow read is no silence
                if state and state.step > step:
                    step = state.step
                    break
                if not coordinator and heartbeat.has_stopped(max(_LEAST_TIMEOUT, self.options.wait / 3)):
                    return None
            self._run_command(f"{term}/{step}", token)

    def _conclude(self, coordinator: CheckCoordinator) -> RoundState:
        fleet, status = coordinator.work.result(), 2
        try:
            status = self.report(fleet)
        finally:  # after a closed pipe or a full disk, another coordinator would only report again
            coordinator.close("reported", status)
        return RoundState(chair=self.placement.host, state="reported", status=status)

    def _run_command(self, step: str, token: str) -> None:
        command = self.directory.read(f"{step}/orders/{token}", CheckCommand)
        if command is None:
            return
        if (assignment := command.match) is None:
            self.directory.write(f"{step}/answers/{token}", self.tester.readiness)
            return

        def send(address: ListenerAddress) -> None:
            self.directory.write(f"{step}/calls/{assignment.partner}", address)

        def receive() -> ListenerAddress | None:
            reads = (self.directory.read(f"{step}/calls/{token}", ListenerAddress) for _ in polls(self.options.wait))
            return next(filter(None, reads), None)

        self.directory.write(f"{step}/answers/{token}", self.tester.test(assignment, send, receive))
