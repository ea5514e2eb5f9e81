"""Pure rules for several nodes: which one differs, which pairs to test, and what the tests show."""

from collections.abc import Iterator

from msgspec.structs import replace

from stallwart.diagnose.fleet.all_reduces import check_all_reduces
from stallwart.diagnose.fleet.differences import check_differences
from stallwart.diagnose.fleet.links import how_to_exclude
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine import judge_machine
from stallwart.diagnose.machine.facts import listed
from stallwart.evidence.fleet import Attendance, Fleet, FleetNode
from stallwart.findings import Check, Finding, exit_status
from stallwart.util.hostlist import brief_hosts
from stallwart.util.text import duration

_SHARE = "Give every node `--job-dir DIR`, with a directory that all of them can write."
_MOST_VARIANTS = 4
Variant = tuple[Finding, list[str]]


def judge_fleet(fleet: Fleet, knowledge: Knowledge) -> list[Finding]:
    return [
        *check_each_node(fleet.nodes, knowledge),
        *check_differences(fleet.nodes),
        *check_all_reduces(fleet),
        *_check_attendance(fleet),
    ]


def fleet_status(fleet: Fleet, findings: list[Finding]) -> int:
    """As for one machine, 3 also when the shared directory failed, or no test that was asked for could run."""
    untested = fleet.backend is not None and all(test.outcome == "skipped" for test in fleet.tests)
    return exit_status(findings) or (3 if untested or (fleet.attendance and fleet.attendance.trouble) else 0)


def _check_attendance(fleet: Fleet) -> Iterator[Finding]:
    check = Check("nodes.present")
    attendance, hosts = fleet.attendance, [node.host for node in fleet.nodes]
    if attendance is None:
        return
    if attendance.trouble:
        yield check.unknown(f"The nodes could not use {attendance.folder}: {attendance.trouble}.", _SHARE)
    elif not attendance.is_complete:
        yield _absent(check, attendance, hosts)
    else:
        yield check.ok(f"Every node answered: {brief_hosts(hosts)}.", details={"hosts": hosts})
    if lost := [node.host for node in fleet.nodes if node.lost]:
        yield check.fail(
            f"{brief_hosts(lost)} stopped answering during the tests.",
            why="The task was ended, or the node froze or lost the shared directory.",
            remedy=f"Read the kernel log there. {how_to_exclude(lost)}",
            details={"hosts": lost},
        )


def _absent(check: Check, attendance: Attendance, present: list[str]) -> Finding:
    names = [brief_hosts(attendance.absent_hosts)] if attendance.absent_hosts else []
    if attendance.unnamed:
        total = attendance.unnamed + len(present) + len(attendance.absent_hosts)
        names.append(f"{attendance.unnamed} of {total} nodes")
    who = " and ".join(names) or f"Task{'s' * (len(attendance.absent_tasks) > 1)} {listed(attendance.absent_tasks)}"
    if len(present) == 1:
        why, remedy = f"No other node answered, so {attendance.folder} may not be shared.", _SHARE
    else:
        why = f"A node is silent when it is down, its task did not start, or it does not see {attendance.folder}."
        remedy = "Run `stallwart doctor` there, and look for that directory."
        remedy += f" {how_to_exclude(attendance.absent_hosts)}" if attendance.absent_hosts else ""
    return check.fail(
        f"{who} did not answer within {duration(attendance.waited)}; {brief_hosts(present)} did.",
        why=why,
        remedy=f"{remedy} If the nodes are only slow to start, raise `--wait`.",
        details={"hosts": attendance.absent_hosts, "tasks": attendance.absent_tasks, "unnamed": attendance.unnamed},
    )


def check_each_node(nodes: list[FleetNode], knowledge: Knowledge) -> Iterator[Finding]:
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
            yield _on_hosts(*variants.values())
        else:
            yield from map(_on_hosts, variants.values())


def _on_hosts(*variants: Variant) -> Finding:
    """Make one finding for all their hosts. The evidence and the details are those of the first."""
    finding, hosts = variants[0][0], [host for _, some in variants for host in some]
    label, details = brief_hosts(hosts), {**finding.details, "hosts": list(dict.fromkeys(hosts))}
    if len(variants) > 1:
        label += f", for example {hosts[0]}"
        details["variants"] = [{"hosts": some, "summary": each.summary} for each, some in variants]
    evidence = [replace(each, source=f"{hosts[0]}:{each.source}") for each in finding.evidence]
    return replace(finding, summary=f"{label}: {finding.summary}", evidence=evidence, details=details)
