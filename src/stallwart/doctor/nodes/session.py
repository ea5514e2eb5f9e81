"""`doctor --nodes` in one task, from its snapshot to its exit status."""

import contextlib
from collections.abc import Callable

from stallwart.diagnose.knowledge import Knowledge
from stallwart.doctor.nodes.folder import Folder, FolderTrouble
from stallwart.doctor.nodes.meeting import Attendee
from stallwart.doctor.nodes.seat import Agenda, Seat
from stallwart.doctor.nodes.survey import describe_node
from stallwart.doctor.nodes.tester import Tester
from stallwart.evidence.fleet import Attendance, Fleet, fleet_of
from stallwart.machine.interpreter import find_python
from stallwart.machine.snapshot import take_snapshot
from stallwart.terminal.stderr import say
from stallwart.terminal.text import duration


def check_nodes(
    seat: Seat, agenda: Agenda, python: str | None, knowledge: Knowledge, report: Callable[[Fleet], int]
) -> int:
    """`report` prints the outcome and returns the exit status, which all tasks then share."""
    python = find_python(python)
    node = describe_node(seat.host, take_snapshot(python=python, knowledge=knowledge)) if seat.speaks_for_host else None
    nodes, reported = [node] if node else [], []

    def report_once(fleet: Fleet) -> int:
        """A launcher's tasks that are cut off from the others would each add a report to the true one."""
        reported.append(fleet)
        attendance = fleet.attendance
        if not (seat.task and attendance):
            return report(fleet)
        if attendance.trouble:
            say(f"{seat.host} cannot use {attendance.folder}: {attendance.trouble}")
            return 3
        if len(fleet.nodes) < 2 and 0 in attendance.absent_tasks:
            say(f"{seat.host} met no other node in {attendance.folder} within {duration(agenda.wait)}. Is it shared?")
            return 1
        return report(fleet)

    if seat.folder is None:
        alone = fleet_of(nodes)
        alone.backend = "gloo" if agenda.active else None
        return report(alone)
    folder = Folder(seat.folder, agenda.wait)
    try:
        with contextlib.closing(Tester(node, python, agenda)) as tester:
            minutes = Attendee(
                folder=folder, seat=seat, agenda=agenda, node=node, tester=tester, report=report_once
            ).attend()
    except FolderTrouble as trouble:
        attendance = Attendance(folder=str(seat.folder.parent), waited=agenda.wait, trouble=str(trouble))
        return report_once(fleet_of(nodes, attendance))
    if seat.task in minutes.missed_tasks:
        say(f"{seat.host} came too late for the report; raise --wait")
    elif not reported and seat.task is None:
        say(f"{minutes.chair} has printed the report")
    return minutes.status
