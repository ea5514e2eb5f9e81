"""Finds the nodes that differ from the rest in something that should be alike on all."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stallwart.diagnose.machine.facts import dotted, grouped, listed, nccl_version
from stallwart.diagnose.machine.nccl_settings import chosen_interface, resolve
from stallwart.diagnosis import Citation
from stallwart.evidence.fleet import Adapter, FleetNode, RdmaPort
from stallwart.evidence.machine import Machine
from stallwart.findings import Check, Finding, Status
from stallwart.util.hostlist import brief_hosts
from stallwart.util.text import shorten

NONE = "none"
_MOST_VALUES = 4
_MAY_DIFFER = re.compile(r"DEBUG|DUMP|TRACE|^NCCL_(HOSTID|CONF_FILE|VERSION)$")
"""Settings that only affect logging, or that name the node or a file of it."""


class Trait(NamedTuple):
    """A property that should be the same on all nodes, and what to say when it is not."""

    check: Check
    name: str
    read: Callable[[FleetNode], str | None]
    why: str
    remedy: str
    status: Status = "warn"
    explain: Callable[[FleetNode], str | None] = lambda _: None
    """Gives details of a node that differs."""


def nccl_interface(machine: Machine) -> str | None:
    return chosen_interface(machine, resolve(machine)[0])


def _counted(values: Iterable[str]) -> str:
    return " + ".join(f"{count} x {value}" for value, count in sorted(Counter(values).items())) or NONE


def _sees_gpus(machine: Machine) -> bool:
    failure = machine.nvml_failure
    return "the GPUs" not in machine.unfinished and (failure is None or failure.state == "absent")


def _gpus(node: FleetNode) -> str | None:
    machine = node.machine
    return _counted(gpu.name or "unnamed GPU" for gpu in machine.gpus) if machine.gpus or _sees_gpus(machine) else None


def _of_python(field: str) -> Callable[[FleetNode], str | None]:
    def read(node: FleetNode) -> str | None:
        values = {getattr(python, field) for python in node.machine.pythons} - {None}
        return None if "Python" in node.machine.unfinished else ", ".join(sorted(values)) or NONE

    return read


def _nccl(node: FleetNode) -> str | None:
    machine = node.machine
    packages = [name for python in machine.pythons for name in python.packages]
    packages += [library.name for library in machine.libraries]
    unclear = any("nccl" in name for name in packages) or {"Python", "the libraries"} & machine.unfinished.keys()
    return dotted(nccl_version(machine)) or (None if unclear else NONE)


def _adapter(node: FleetNode) -> Adapter:
    return node.adapters.get(nccl_interface(node.machine) or "", Adapter())


def _active_ports(node: FleetNode) -> list[RdmaPort]:
    return [port for port in node.ports or [] if port.state == "ACTIVE"]


def _ports(node: FleetNode) -> str | None:
    rates = (f"{port.link_layer or 'RDMA'} at {port.rate or 'an unknown rate'}" for port in _active_ports(node))
    return None if node.ports is None else _counted(rates)


def _odd_ports(node: FleetNode) -> str | None:
    usual = Counter(port.rate for port in _active_ports(node)).most_common(1)
    states = {port.name: port.rate if port.state == "ACTIVE" else port.state for port in node.ports or []}
    odd = (f"{name} is {state}" for name, state in states.items() if not usual or state != usual[0][0])
    return ", ".join(odd) or None


def _firmware(node: FleetNode) -> str | None:
    versions = {port.firmware for port in node.ports or [] if port.firmware}
    return None if node.ports is None else ", ".join(sorted(versions)) or NONE


_ONE_IMAGE = "Start every node from the same environment or image, or name its Python with `--python`."
TRAITS = (
    Trait(
        Check("nodes.driver"),
        "The NVIDIA driver",
        lambda node: node.machine.driver or (NONE if _sees_gpus(node.machine) else None),
        "A node that missed an update, or got one early, has faults and limits that the others lack.",
        "Install one driver on all nodes, and reboot those that change.",
    ),
    Trait(
        Check("nodes.kernel"),
        "The kernel",
        lambda node: node.machine.kernel,
        "The network and RDMA drivers come with the kernel.",
        "Boot all nodes into one kernel.",
    ),
    Trait(
        Check("nodes.gpus"),
        "The set of GPUs",
        _gpus,
        "A launcher starts as many ranks on each node, and every step waits for the slowest GPU.",
        "Ask for the same GPUs on every node. Where one is missing, look for Xid 79 in the kernel log.",
    ),
    Trait(Check("nodes.python"), "Python", _of_python("version"), "Ranks exchange pickled objects.", _ONE_IMAGE),
    Trait(
        Check("nodes.pytorch", "install.library_conflict"),
        "PyTorch",
        _of_python("torch"),
        "Releases differ in the collectives that they issue, and in their rendezvous.",
        _ONE_IMAGE,
    ),
    Trait(
        Check("nodes.cuda", "install.library_conflict"),
        "PyTorch's CUDA release",
        _of_python("cuda"),
        "Each build brings its own kernels and its own NCCL.",
        _ONE_IMAGE,
    ),
    Trait(
        Check("nodes.nccl", "install.library_conflict"),
        "NCCL",
        _nccl,
        "Ranks with different releases of NCCL fail to connect, or hang.",
        _ONE_IMAGE,
    ),
    Trait(
        Check("nodes.interface", "config.network_interface"),
        "The interface that NCCL would choose",
        lambda node: None if node.machine.interfaces is None else nccl_interface(node.machine) or NONE,
        "Unless these are names for one network, the ranks cannot reach each other.",
        "Set NCCL_SOCKET_IFNAME to the network that all nodes share. `ip -br address` lists the interfaces.",
    ),
    Trait(
        Check("nodes.mtu", "network.fabric"),
        "The MTU of NCCL's interface",
        lambda node: str(mtu) if (mtu := _adapter(node).mtu) else None,
        "Small messages pass and large ones can be lost, so a job starts and then hangs.",
        "Give the interfaces, and the switch between them, one MTU.",
    ),
    Trait(
        Check("nodes.speed", "network.fabric"),
        "The speed of NCCL's interface",
        lambda node: f"{megabits / 1000:g} Gb/s" if (megabits := _adapter(node).megabits) else None,
        "Over sockets, the slowest link sets the pace of every all-reduce.",
        "Check the cable and the switch port. `ethtool INTERFACE` shows what was negotiated.",
    ),
    Trait(
        Check("nodes.rdma", "network.fabric"),
        "The set of active RDMA ports",
        _ports,
        "A port that is down or slow slows the whole job, or keeps NCCL from connecting.",
        "Check the cable and the switch port. `ibstat` shows each port.",
        explain=_odd_ports,
    ),
    Trait(
        Check("nodes.rdma_firmware"),
        "The RDMA adapters' firmware",
        _firmware,
        "Mixed firmware usually works. It is a lead if one of these nodes is slow or fails.",
        "Bring the adapters to one release.",
        status="info",
    ),
)


def check_differences(nodes: list[FleetNode]) -> Iterator[Finding]:
    if len(nodes) < 2:
        yield Check("nodes.differences").unknown("There is no second node to compare with.")
        return
    for trait in TRAITS:
        yield from _compare(trait, nodes)
    yield from _compare_settings(nodes)


def _compare(trait: Trait, nodes: list[FleetNode]) -> Iterator[Finding]:
    groups = grouped(nodes, trait.read)
    unread = [node.host for node in groups.pop(None, [])]
    if len(groups) > 1:
        yield _difference(trait, sorted(groups.items(), key=lambda group: -len(group[1])))
    elif len(nodes) - len(unread) > 1 and NONE not in groups:
        ((value, alike),) = groups.items()
        yield trait.check.ok(f"{trait.name} is {value} on {_names(alike)}.")
    if unread:
        yield trait.check.unknown(f"{trait.name} is not known for {brief_hosts(unread)}.", details={"hosts": unread})


def _names(nodes: list[FleetNode]) -> str:
    return brief_hosts(node.host for node in nodes)


def _difference(trait: Trait, groups: list[tuple[str | None, list[FleetNode]]]) -> Finding:
    """The groups come largest first. Only a majority makes the others the odd ones."""
    rest = [node for _, nodes in groups[1:] for node in nodes]
    odd = rest if len(groups[0][1]) > len(rest) else []
    values = [f"{shorten(value or '', 120)} on {_names(nodes)}" for value, nodes in groups]
    if odd:
        described = f"{listed(values[1:], _MOST_VALUES)}, but {values[0]}"
        summary = f"{_names(odd)} differ{'s' * (len(odd) == 1)} from the rest. {trait.name} is {described}."
    else:
        summary = f"The nodes differ, and there is no majority. {trait.name} is {listed(values, _MOST_VALUES)}."
    notes = ((node.host, trait.explain(node)) for node in odd or [*groups[0][1], *rest])
    return trait.check.finding(
        trait.status,
        summary,
        why=trait.why,
        evidence=[Citation(source=host, text=note) for host, note in notes if note],
        remedy=trait.remedy,
        details={
            "hosts": [node.host for node in odd],
            "values": [{"value": value, "hosts": [node.host for node in nodes]} for value, nodes in groups],
        },
    )


def _settings(node: FleetNode) -> dict[str, tuple[str, str]]:
    """Map each name to its value and the place that sets it."""
    machine = node.machine
    found = {name: (value, "the environment") for name, value in machine.environment.items() if "TORCH_NCCL_" in name}
    found |= {name: (setting.value, setting.place) for name, setting in resolve(machine)[0].effective.items()}
    return {name: entry for name, entry in found.items() if entry[0] and not _MAY_DIFFER.search(name)}


def _compare_settings(nodes: list[FleetNode]) -> Iterator[Finding]:
    check = Check("nodes.nccl_settings", "config.nccl")
    known = [node for node in nodes if node.machine.nccl_files is not None and "nccl_files" not in node.machine.unread]
    settings = {node.host: _settings(node) for node in known}

    def trait(name: str) -> Trait:
        return Trait(
            check,
            name,
            lambda node: settings[node.host].get(name, ("unset",))[0],
            "Ranks that disagree on a transport, an algorithm or a buffer's size fail to connect, or hang.",
            f"Give {name} one value on all nodes, unless their hardware calls for different ones.",
            explain=lambda node: f"set in {entry[1]}" if (entry := settings[node.host].get(name)) else None,
        )

    names = sorted({name for each in settings.values() for name in each})
    differences = [finding for name in names for finding in _compare(trait(name), known) if finding.status != "ok"]
    yield from differences
    if not differences and len(known) > 1:
        yield check.ok(f"NCCL's effective settings are the same on {_names(known)}.")
    if unread := [node for node in nodes if node.host not in settings]:
        yield check.unknown(f"NCCL's files could not be read on {_names(unread)}.")
