"""Judges each node by itself, and says once what holds for many."""

from collections.abc import Iterator

from msgspec.structs import replace

from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine import judge_machine
from stallwart.diagnosis import Citation
from stallwart.evidence.fleet import Node
from stallwart.findings import Finding
from stallwart.terminal.hosts import brief_hosts

_MOST_VARIANTS = 4
Variant = tuple[Finding, list[str]]


def check_each_node(nodes: list[Node], knowledge: Knowledge) -> Iterator[Finding]:
    groups: dict[tuple[str, str, str | None], dict[tuple[str, str | None], Variant]] = {}
    for node in nodes:
        for finding in judge_machine(node.machine, knowledge):
            if len(nodes) > 1 and finding.status == "info" and finding.cause == "config.network_interface":
                finding.status = "warn"  # harmless on one machine only
            variants = groups.setdefault((finding.check, finding.status, finding.cause), {})
            remedy = None if finding.status == "ok" else finding.remedy
            variants.setdefault((finding.summary, remedy), (finding, []))[1].append(node.host)
    for (_, status, _), variants in groups.items():
        if len(variants) > (1 if status == "ok" else _MOST_VARIANTS):
            yield _merged(list(variants.values()))
        else:
            yield from (_on(hosts, finding, brief_hosts(hosts)) for finding, hosts in variants.values())


def _on(hosts: list[str], finding: Finding, label: str) -> Finding:
    """The evidence and the details are those of the first host."""
    return replace(
        finding,
        summary=f"{label}: {finding.summary}",
        evidence=[
            Citation(source=f"{hosts[0]}:{each.source}", line=each.line, text=each.text) for each in finding.evidence
        ],
        details={**finding.details, "hosts": list(dict.fromkeys(hosts))},
    )


def _merged(variants: list[Variant]) -> Finding:
    hosts = [host for _, some in variants for host in some]
    merged = _on(hosts, variants[0][0], f"{brief_hosts(hosts)}, for example {hosts[0]}")
    merged.details["variants"] = [{"hosts": some, "summary": finding.summary} for finding, some in variants]
    return merged
