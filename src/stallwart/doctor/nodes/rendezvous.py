"""One task's way through a meeting: find it or open it, do as ordered, and learn the outcome.

Meetings are numbered, and whoever creates the next number's minutes is its chair. An earlier run's minutes are either
closed or no longer change, which each task judges by its own clock. So does a chair's death show.
"""

import contextlib
import math
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from stallwart.doctor.nodes.coordinator import CheckCoordinator, Superseded
from stallwart.doctor.nodes.directory import DirectoryError, SharedDirectory, polls
from stallwart.doctor.nodes.messages import ListenerAddress, Registration, RoundState, TestCommand
from stallwart.doctor.nodes.pair_test import PairTester
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.evidence.fleet import Fleet, FleetNode

_MOST_MEETINGS = 4
_LEAST_PATIENCE = 5.0


@dataclass(kw_only=True)
class Participant:
    folder: SharedDirectory
    seat: TaskPlacement
    agenda: CheckOptions
    node: FleetNode | None
    tester: PairTester
    report: Callable[[Fleet], int]
    """Called in the chair alone, before any task ends: a launcher may kill the rest when one fails."""

    def attend(self) -> RoundState:
        """Return the minutes of the meeting that reported. Raises FolderTrouble."""
        meeting = 0
        for _ in range(_MOST_MEETINGS):
            meeting, chairs = self._find_meeting(meeting)
            chair = CheckCoordinator(self.folder, meeting, self.seat, self.agenda) if chairs else None
            try:
                with contextlib.suppress(Superseded):
                    if minutes := self._take_part(meeting, chair):
                        return minutes
            finally:
                if chair:
                    chair.close("abandoned")
        raise DirectoryError("what one node writes there does not reach the others in time")

    def _find_meeting(self, failed: int) -> tuple[int, bool]:
        names = {name: match for name in self.folder.names() if (match := re.fullmatch(r"([0-9]{1,9})(\.json)?", name))}
        last = max((int(match[1]) for match in names.values() if match[2]), default=0)
        if last > failed:
            minutes = self.folder.read(f"{last}.json", RoundState)
            late = (
                minutes
                and minutes.state == "reported"
                and self.seat.own_folder
                and self.seat.task in minutes.missed_tasks
            )
            if failed or late or minutes is None or minutes.state == "open":
                return last, False
        meeting = max(last, failed) + 1
        if not self.folder.create(f"{meeting}.json", RoundState(chair=self.seat.host)):
            return meeting, False
        for name, match in names.items():
            if int(match[1]) < last:  # a slow task of the last one may not have read its minutes yet
                self.folder.remove(name)
        return meeting, True

    def _take_part(self, meeting: int, chair: CheckCoordinator | None) -> RoundState | None:
        """Return None if the meeting came to nothing."""
        token, done = secrets.token_hex(8), 0
        self.folder.write(f"{meeting}/members/{token}", Registration(task=self.seat.task, node=self.node))
        last, changed = None, time.monotonic()
        while True:
            for _ in polls(math.inf):
                if chair and chair.holding.done:
                    return self._conclude(chair)
                asked = time.monotonic()
                minutes = self.folder.read(f"{meeting}.json", RoundState)
                if minutes and minutes.state != "open":
                    return minutes if minutes.state == "reported" else None
                if minutes and minutes != last:
                    last, changed = minutes, time.monotonic()
                elif not chair and asked - changed > max(_LEAST_PATIENCE, self.agenda.wait / 3):
                    return None
                if minutes and minutes.step > done:
                    done = minutes.step
                    break
            self._obey(f"{meeting}/{done}", token)

    def _conclude(self, chair: CheckCoordinator) -> RoundState:
        fleet, status = chair.holding.result(), 2
        try:
            status = self.report(fleet)
        finally:  # after a closed pipe or a full disk, another chair would only report again
            chair.close("reported", status)
        return RoundState(chair=self.seat.host, state="reported", status=status)

    def _obey(self, step: str, token: str) -> None:
        order = self.folder.read(f"{step}/orders/{token}", TestCommand)
        if order is None:
            return
        if (match := order.match) is None:
            self.folder.write(f"{step}/answers/{token}", self.tester.get_ready())
            return

        def tell(call: ListenerAddress) -> None:
            self.folder.write(f"{step}/calls/{match.partner}", call)

        def hear() -> ListenerAddress | None:
            calls = (self.folder.read(f"{step}/calls/{token}", ListenerAddress) for _ in polls(self.agenda.wait))
            return next(filter(None, calls), None)

        self.folder.write(f"{step}/answers/{token}", self.tester.test(match, tell, hear))
