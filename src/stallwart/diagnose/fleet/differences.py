"""Finds the nodes that differ from the rest."""

import re
from collections.abc import Iterator

from stallwart.diagnose.fleet.traits import NONE, TRAITS, Trait
from stallwart.diagnose.machine.facts import listed, ok, unknown
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.diagnosis import Citation
from stallwart.evidence.fleet import Node
from stallwart.findings import Finding
from stallwart.terminal.hosts import brief_hosts
from stallwart.terminal.text import shorten

_MOST_VALUES = 4
_MAY_DIFFER = re.compile(r"DEBUG|DUMP|TRACE|^NCCL_(HOSTID|CONF_FILE|VERSION)$")
"""Settings that only steer logging, or that name the node or a file of it."""


def check_differences(nodes: list[Node]) -> Iterator[Finding]:
    if len(nodes) < 2:
        yield unknown("nodes.differences", "There is no second node to compare with.")
        return
    for trait in TRAITS:
        yield from _compare(trait, nodes)
    yield from _compare_settings(nodes)


def _compare(trait: Trait, nodes: list[Node]) -> Iterator[Finding]:
    groups: dict[str | None, list[Node]] = {}
    for node in nodes:
        groups.setdefault(trait.read(node), []).append(node)
    unread = [node.host for node in groups.pop(None, [])]
    if len(groups) > 1:
        yield _difference(trait, sorted(groups.items(), key=lambda group: -len(group[1])))
    elif len(nodes) - len(unread) > 1 and NONE not in groups:
        ((value, alike),) = groups.items()
        yield ok(trait.check, f"{trait.name} is {value} on {_names(alike)}.")
    if unread:
        finding = unknown(trait.check, f"{trait.name} is not known for {brief_hosts(unread)}.")
        finding.details = {"hosts": unread}
        yield finding


def _names(nodes: list[Node]) -> str:
    return brief_hosts(node.host for node in nodes)


def _difference(trait: Trait, groups: list[tuple[str | None, list[Node]]]) -> Finding:
    """The groups come largest first. Only a majority makes the others the odd ones."""
    rest = [node for _, nodes in groups[1:] for node in nodes]
    odd = rest if len(groups[0][1]) > len(rest) else []
    values = [f"{shorten(value or '', 120)} on {_names(nodes)}" for value, nodes in groups]
    if odd:
        told = f"{listed(values[1:], _MOST_VALUES)}, but {values[0]}"
        summary = f"{_names(odd)} differ{'s' * (len(odd) == 1)} from the rest. {trait.name} is {told}."
    else:
        summary = f"The nodes differ, and there is no majority. {trait.name} is {listed(values, _MOST_VALUES)}."
    notes = ((node.host, trait.explain(node)) for node in odd or [*groups[0][1], *rest])
    return Finding(
        check=trait.check,
        status=trait.status,
        cause=trait.cause,
        summary=summary,
        why=trait.why,
        evidence=[Citation(source=host, text=note) for host, note in notes if note],
        remedy=trait.remedy,
        details={
            "hosts": [node.host for node in odd],
            "values": [{"value": value, "hosts": [node.host for node in nodes]} for value, nodes in groups],
        },
    )


def _settings(node: Node) -> dict[str, tuple[str, str]]:
    """Map each name to its value and the place that sets it."""
    machine = node.machine
    found = {name: (value, "the environment") for name, value in machine.environment.items() if "TORCH_NCCL_" in name}
    found |= {name: (setting.value, setting.place) for name, setting in resolve(machine)[0].effective.items()}
    return {name: entry for name, entry in found.items() if entry[0] and not _MAY_DIFFER.search(name)}


def _compare_settings(nodes: list[Node]) -> Iterator[Finding]:
    check = "nodes.nccl_settings"
    known = [node for node in nodes if node.machine.nccl_files is not None and "nccl_files" not in node.machine.unread]
    settings = {node.host: _settings(node) for node in known}

    def trait(name: str) -> Trait:
        return Trait(
            check,
            name,
            lambda node: settings[node.host].get(name, ("unset",))[0],
            "Ranks that disagree on a transport, an algorithm or a buffer's size fail to connect, or hang.",
            f"Give {name} one value on all nodes, unless their hardware calls for different ones.",
            "config.nccl",
            explain=lambda node: f"set in {entry[1]}" if (entry := settings[node.host].get(name)) else None,
        )

    names = sorted({name for each in settings.values() for name in each})
    differences = [finding for name in names for finding in _compare(trait(name), known) if finding.status != "ok"]
    yield from differences
    if not differences and len(known) > 1:
        yield ok(check, f"NCCL's effective settings are the same on {_names(known)}.")
    if unread := [node for node in nodes if node.host not in settings]:
        yield unknown(check, f"NCCL's files could not be read on {_names(unread)}.")
