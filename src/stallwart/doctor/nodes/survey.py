"""Describes this node: its snapshot, and what else of its network should be as on the others."""

from pathlib import Path

from stallwart.evidence.fleet import Adapter, Node, RdmaPort
from stallwart.evidence.machine import Machine
from stallwart.machine.files import Files
from stallwart.machine.root import named_root


def describe_node(host: str, machine: Machine) -> Node:
    files = Files(named_root() or Path("/"))
    names = [interface.name for interface in machine.interfaces or [] if interface.usable]
    if "the network" in machine.unfinished:  # a sick adapter would hang us as it did the snapshot
        return Node(host=host, machine=machine)
    ports = [_port(files, path) for path in files.glob("/sys/class/infiniband/*/ports/*")]
    return Node(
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
