"""Shows the outcome of `doctor` for one machine or several, with what needs attention last."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stallwart.diagnose.fleet.links import LinkResults, pair_of, rate
from stallwart.diagnose.machine.active_checks import NAMES, cure_of
from stallwart.evidence.fleet import Fleet, Pair
from stallwart.evidence.machine import ActiveCheck, Machine
from stallwart.findings import Finding
from stallwart.terminal.console import show
from stallwart.terminal.findings import show_findings
from stallwart.util.text import printable

_ORDER = ("ok", "unknown", "info", "warn", "fail")
FAILURES = {"wrong": "WRONG", "hung": "HANG", "error": "ERROR"}
_CELL_WIDTH = 8


def show_machine(console: Console, machine: Machine, findings: list[Finding]) -> None:
    show_outcome(console, findings, lambda: show_pairs(console, machine))
    statuses = {finding.status for finding in findings}
    if not machine.gpus and statuses.isdisjoint(("warn", "fail")) and "ok" in statuses and not machine.trials:
        show(console, "No GPU was checked.")
    if machine.trials and all(trial.outcome == "skipped" for trial in machine.trials):
        show(console, "No GPU could be tested.")
    if machine.origin == "live" and machine.gpus and not machine.trials:
        show(console, "No work was run on the GPUs. `stallwart doctor --active` tests each GPU and each pair.")


def show_outcome(console: Console, findings: list[Finding], show_matrices: Callable[[], None]) -> None:
    ordered = sorted(findings, key=lambda finding: _ORDER.index(finding.status))
    problems = [finding for finding in ordered if finding.status in ("warn", "fail")]
    show_findings(console, [replace(finding, evidence=[]) for finding in ordered if finding not in problems])
    show_matrices()
    for finding in problems:
        show(console, "")
        show_findings(console, [finding])
    counts: Counter[str] = Counter(finding.status for finding in findings)
    named = [
        f"{counts[status]} {noun}{'s' * (counts[status] > 1)}"
        for status, noun in (("fail", "failure"), ("warn", "warning"))
        if counts[status]
    ]
    verdict = " and ".join(named) or ("No problem found" if counts["ok"] else "Nothing could be checked")
    show(console, "", Text.assemble((f"{verdict}.", "bold"), f" {counts['ok']} passed, {counts['unknown']} unknown."))


def show_pairs(console: Console, machine: Machine) -> None:
    for kind, name in NAMES.items():
        trials = [trial for trial in machine.trials if trial.kind == kind and trial.retry is None]
        pairs = {frozenset(trial.gpus): trial for trial in trials if len(set(trial.gpus)) == len(trial.gpus) == 2}
        if not pairs:
            continue
        gpus = sorted({index for pair in pairs for index in pair})
        cells = [[_cell(machine, pairs.get(frozenset((row, column)))) for column in gpus] for row in gpus]
        cured = any(cure_of(machine, trial) for trial in pairs.values())
        numbers = list(map(str, gpus))
        title = f"{name}, in GB/s{' (*: a retry cured it)' if cured else ''}:"
        show(console, "", title, matrix(["GPU", *numbers], numbers, cells))


def matrix(header: list[str], labels: list[str], cells: list[list[Text]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for _ in header:
        table.add_column(justify="right", no_wrap=True)
    table.add_row(*header, style="bold")
    for label, row in zip(labels, cells, strict=True):
        table.add_row(Text(label, style="bold"), *row)
    return Padding(table, (0, 0, 0, 2), expand=False)


def _cell(machine: Machine, trial: ActiveCheck | None) -> Text:
    if trial is None or trial.outcome == "skipped":
        return Text("-" if trial is None else "?", style="dim")
    if trial.outcome == "ok":
        return Text(f"{trial.gigabytes_per_second or 0:.1f}", style="green")
    return Text(FAILURES[trial.outcome] + ("*" if cure_of(machine, trial) else ""), style="bold red")


def show_fleet(console: Console, fleet: Fleet, findings: list[Finding]) -> None:
    show_outcome(console, findings, lambda: _show_links(console, fleet))
    if fleet.attendance and fleet.attendance.trouble:
        show(console, "The shared directory could not be used, so no other node was checked.")
    elif fleet.backend and all(test.outcome == "skipped" for test in fleet.tests):
        show(console, "No link could be tested.")
    elif fleet.backend is None and fleet.attendance and len(fleet.nodes) > 1:
        show(console, "No link was tested. `--active` runs all-reduces between pairs of nodes.")


def _show_links(console: Console, fleet: Fleet) -> None:
    """A matrix that does not fit is left out. The findings say all that is wrong."""
    links, hosts = LinkResults(fleet), [node.host for node in fleet.nodes]
    widest = max(map(len, hosts), default=0)
    if not links.tests or widest + 8 + _CELL_WIDTH * len(hosts) > console.width:
        return
    header = labels = list(map(printable, hosts))
    if (widest + 2) * (len(hosts) + 1) + 2 > console.width:
        header = [f"#{number}" for number in range(1, len(hosts) + 1)]
        labels = [f"{label} {number}" for label, number in zip(labels, header, strict=True)]
    cells = [[_link_cell(links, pair_of(row, column)) for column in hosts] for row in hosts]
    show(console, "", "The all-reduce between nodes, in GB/s (?: not tested):", matrix(["", *header], labels, cells))


def _link_cell(links: LinkResults, pair: Pair) -> Text:
    if pair not in links.tests:
        return Text("-" if pair[0] == pair[1] else "?", style="dim")
    if failures := [FAILURES[test.outcome] for test in links.tests[pair] if test.outcome != "ok"]:
        return Text(failures[0], style="bold red")
    return Text(rate(links.rates[pair]), style="bold yellow" if pair in links.faults else "green")
