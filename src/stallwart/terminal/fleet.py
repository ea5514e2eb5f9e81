"""Shows the outcome of `doctor` for several nodes."""

from rich.console import Console
from rich.text import Text

from stallwart.diagnose.fleet.links import Links, pair_of
from stallwart.diagnose.fleet.wording import rate
from stallwart.evidence.fleet import Fleet, Pair
from stallwart.findings import Finding
from stallwart.terminal.checkup import show_outcome
from stallwart.terminal.console import show
from stallwart.terminal.pairs import FAILURES, matrix
from stallwart.terminal.text import printable

_CELL_WIDTH = 8


def show_fleet(console: Console, fleet: Fleet, findings: list[Finding]) -> None:
    show_outcome(console, findings, lambda: _show_links(console, fleet))
    if fleet.attendance and fleet.attendance.trouble:
        show(console, "The nodes could not meet, so no other was checked.")
    elif fleet.backend and all(test.outcome == "skipped" for test in fleet.tests):
        show(console, "No link could be tested.")
    elif fleet.backend is None and fleet.attendance and len(fleet.nodes) > 1:
        show(console, "No link was tested. `--active` runs all-reduces between pairs of nodes.")


def _show_links(console: Console, fleet: Fleet) -> None:
    """A matrix that does not fit is left out. The findings say all that is wrong."""
    links, hosts = Links(fleet), [node.host for node in fleet.nodes]
    widest = max(map(len, hosts), default=0)
    if not links.tests or widest + 8 + _CELL_WIDTH * len(hosts) > console.width:
        return
    header = labels = list(map(printable, hosts))
    if (widest + 2) * (len(hosts) + 1) + 2 > console.width:
        header = [f"#{number}" for number in range(1, len(hosts) + 1)]
        labels = [f"{label} {number}" for label, number in zip(labels, header, strict=True)]
    cells = [[_cell(links, pair_of(row, column)) for column in hosts] for row in hosts]
    show(console, "", "The all-reduce between nodes, in GB/s (?: not tested):", matrix(["", *header], labels, cells))


def _cell(links: Links, pair: Pair) -> Text:
    if pair not in links.tests:
        return Text("-" if pair[0] == pair[1] else "?", style="dim")
    if failures := [FAILURES[test.outcome] for test in links.tests[pair] if test.outcome != "ok"]:
        return Text(failures[0], style="bold red")
    return Text(rate(links.rates[pair]), style="bold yellow" if pair in links.faults else "green")
