"""`doctor --nodes` in one task, from its snapshot to its exit status."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from stallwart.diagnose.knowledge import Knowledge
from stallwart.doctor.nodes.directory import DirectoryError, SharedDirectory
from stallwart.doctor.nodes.pair_test import PairTester
from stallwart.doctor.nodes.placement import CheckOptions, TaskPlacement
from stallwart.doctor.nodes.rendezvous import Participant
from stallwart.evidence.fleet import Adapter, Attendance, Fleet, FleetNode, RdmaPort, fleet_of
from stallwart.evidence.machine import Machine
from stallwart.machine.files import Files, named_root
from stallwart.machine.interpreter import find_python
from stallwart.machine.snapshot import take_snapshot
from stallwart.terminal.stderr import say
from stallwart.util.text import duration


def check_nodes(
    seat: TaskPlacement, agenda: CheckOptions, python: str | None, knowledge: Knowledge, report: Callable[[Fleet], int]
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
    folder = SharedDirectory(seat.folder, agenda.wait)
    try:
        with contextlib.closing(PairTester(node, python, agenda)) as tester:
            minutes = Participant(
                folder=folder, seat=seat, agenda=agenda, node=node, tester=tester, report=report_once
            ).attend()
    except DirectoryError as trouble:
        attendance = Attendance(folder=str(seat.folder.parent), waited=agenda.wait, trouble=str(trouble))
        return report_once(fleet_of(nodes, attendance))
    if seat.task in minutes.missed_tasks:
        say(f"{seat.host} came too late for the report; raise --wait")
    elif not reported and seat.task is None:
        say(f"{minutes.chair} has printed the report")
    return minutes.status


def describe_node(host: str, machine: Machine) -> FleetNode:
    files = Files(named_root() or Path("/"))
    names = [interface.name for interface in machine.interfaces or [] if interface.usable]
    if "the network" in machine.unfinished:  # a sick adapter would hang us as it did the snapshot
        return FleetNode(host=host, machine=machine)
    ports = [_port(files, path) for path in files.glob("/sys/class/infiniband/*/ports/*")]
    return FleetNode(
        host=host,
        machine=machine,
        adapters={name: _adapter(files, f"/sys/class/net/{name}") for name in names},
        ports=None if machine.rdma_devices is None else ports,
    )


def _adapter(files: Files, path: str) -> Adapter:
    megabits = files.number(f"{path}/speed") or -1  # as a virtual interface says
    return Adapter(mtu=files.number(f"{path}/mtu"), megabits=megabits if megabits > 0 else None)


def _port(files: Files, path: str) -> RdmaPort:
    device, _, number = path.rpartition("/ports/")
    return RdmaPort(
        name=f"{device.rpartition('/')[2]}:{number}",
        state=(files.line(f"{path}/state") or "").rpartition(" ")[2] or None,  # "4: ACTIVE"
        rate=files.line(f"{path}/rate"),
        link_layer=files.line(f"{path}/link_layer"),
        firmware=files.line(f"{device}/fw_ver"),
    )
