"""What should be alike on the nodes of one job. Each reader returns a node's value in words, or None if not known."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from stallwart.diagnose.machine.facts import dotted, nccl_version
from stallwart.diagnose.machine.nccl_network import chosen_interface
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.evidence.fleet import Adapter, Node, RdmaPort
from stallwart.evidence.machine import Machine
from stallwart.findings import Status

NONE = "none"


class Trait(NamedTuple):
    check: str
    name: str
    read: Callable[[Node], str | None]
    why: str
    remedy: str
    cause: str | None = None
    status: Status = "warn"
    explain: Callable[[Node], str | None] = lambda _: None
    """Says more of a node that differs."""


def nccl_interface(machine: Machine) -> str | None:
    return chosen_interface(machine, resolve(machine)[0])


def _counted(values: Iterable[str]) -> str:
    return " + ".join(f"{count} x {value}" for value, count in sorted(Counter(values).items())) or NONE


def _sees_gpus(machine: Machine) -> bool:
    failure = machine.nvml_failure
    return "the GPUs" not in machine.unfinished and (failure is None or failure.state == "absent")


def _driver(node: Node) -> str | None:
    return node.machine.driver or (NONE if _sees_gpus(node.machine) else None)


def _gpus(node: Node) -> str | None:
    machine = node.machine
    return _counted(gpu.name or "unnamed GPU" for gpu in machine.gpus) if machine.gpus or _sees_gpus(machine) else None


def _of_python(field: str) -> Callable[[Node], str | None]:
    def read(node: Node) -> str | None:
        values = {getattr(python, field) for python in node.machine.pythons} - {None}
        return None if "Python" in node.machine.unfinished else ", ".join(sorted(values)) or NONE

    return read


def _nccl(node: Node) -> str | None:
    machine = node.machine
    packages = [name for python in machine.pythons for name in python.packages] + [
        each.name for each in machine.libraries
    ]
    unclear = any("nccl" in name for name in packages) or {"Python", "the libraries"} & machine.unfinished.keys()
    return dotted(nccl_version(machine)) or (None if unclear else NONE)


def _interface(node: Node) -> str | None:
    return None if node.machine.interfaces is None else nccl_interface(node.machine) or NONE


def _adapter(node: Node) -> Adapter:
    return node.adapters.get(nccl_interface(node.machine) or "", Adapter())


def _mtu(node: Node) -> str | None:
    return str(mtu) if (mtu := _adapter(node).mtu) else None


def _speed(node: Node) -> str | None:
    return f"{megabits / 1000:g} Gb/s" if (megabits := _adapter(node).megabits) else None


def _active_ports(node: Node) -> list[RdmaPort]:
    return [port for port in node.ports or [] if port.state == "ACTIVE"]


def _ports(node: Node) -> str | None:
    rates = (f"{port.link_layer or 'RDMA'} at {port.rate or 'an unknown rate'}" for port in _active_ports(node))
    return None if node.ports is None else _counted(rates)


def _odd_ports(node: Node) -> str | None:
    usual = Counter(port.rate for port in _active_ports(node)).most_common(1)
    states = {port.name: port.rate if port.state == "ACTIVE" else port.state for port in node.ports or []}
    return (
        ", ".join(f"{name} is {state}" for name, state in states.items() if not usual or state != usual[0][0]) or None
    )


def _firmware(node: Node) -> str | None:
    versions = {port.firmware for port in node.ports or [] if port.firmware}
    return None if node.ports is None else ", ".join(sorted(versions)) or NONE


_ONE_IMAGE = "Start every node from the same environment or image, or name its Python with `--python`."
TRAITS = (
    Trait(
        "nodes.driver",
        "The NVIDIA driver",
        _driver,
        "A node that missed an update, or got one early, has faults and limits that the others lack.",
        "Install one driver on all nodes, and reboot those that change.",
    ),
    Trait(
        "nodes.kernel",
        "The kernel",
        lambda node: node.machine.kernel,
        "The network and RDMA drivers come with the kernel.",
        "Boot all nodes into one kernel.",
    ),
    Trait(
        "nodes.gpus",
        "The set of GPUs",
        _gpus,
        "A launcher starts as many ranks on each node, and every step waits for the slowest GPU.",
        "Ask for the same GPUs on every node. Where one is missing, look for Xid 79 in the kernel log.",
    ),
    Trait("nodes.python", "Python", _of_python("version"), "Ranks exchange pickled objects.", _ONE_IMAGE),
    Trait(
        "nodes.pytorch",
        "PyTorch",
        _of_python("torch"),
        "Releases differ in the collectives that they issue, and in how they meet.",
        _ONE_IMAGE,
        "install.library_conflict",
    ),
    Trait(
        "nodes.cuda",
        "PyTorch's CUDA release",
        _of_python("cuda"),
        "Each build brings its own kernels and its own NCCL.",
        _ONE_IMAGE,
        "install.library_conflict",
    ),
    Trait(
        "nodes.nccl",
        "NCCL",
        _nccl,
        "Ranks with different releases of NCCL fail to connect, or hang.",
        _ONE_IMAGE,
        "install.library_conflict",
    ),
    Trait(
        "nodes.interface",
        "The interface that NCCL would choose",
        _interface,
        "Unless these are names for one network, the ranks cannot reach each other.",
        "Set NCCL_SOCKET_IFNAME to the network that all nodes share. `ip -br address` lists the interfaces.",
        "config.network_interface",
    ),
    Trait(
        "nodes.mtu",
        "The MTU of NCCL's interface",
        _mtu,
        "Small messages pass and large ones can be lost, so a job starts and then hangs.",
        "Give the interfaces, and the switch between them, one MTU.",
        "network.fabric",
    ),
    Trait(
        "nodes.speed",
        "The speed of NCCL's interface",
        _speed,
        "Over sockets, the slowest link sets the pace of every all-reduce.",
        "Check the cable and the switch port. `ethtool INTERFACE` shows what was negotiated.",
        "network.fabric",
    ),
    Trait(
        "nodes.rdma",
        "The set of active RDMA ports",
        _ports,
        "A port that is down or slow slows the whole job, or keeps NCCL from connecting.",
        "Check the cable and the switch port. `ibstat` shows each port.",
        "network.fabric",
        explain=_odd_ports,
    ),
    Trait(
        "nodes.rdma_firmware",
        "The RDMA adapters' firmware",
        _firmware,
        "Mixed firmware usually works. It is a lead if one of these nodes is slow or fails.",
        "Bring the adapters to one release.",
        status="info",
    ),
)
