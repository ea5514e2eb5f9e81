"""Shows the results of the active checks as matrices of GPU pairs."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stallwart.diagnose.machine.trials import NAMES, cure_of
from stallwart.evidence.machine import Machine, Trial
from stallwart.terminal.console import show

FAILURES = {"wrong": "WRONG", "hung": "HANG", "error": "ERROR"}


def show_pairs(console: Console, machine: Machine) -> None:
    show(console, *_parts(machine))


def _parts(machine: Machine) -> Iterator[RenderableType]:
    for kind, name in NAMES.items():
        trials = [trial for trial in machine.trials if trial.kind == kind and trial.retry is None]
        pairs = {frozenset(trial.gpus): trial for trial in trials if len(set(trial.gpus)) == len(trial.gpus) == 2}
        if not pairs:
            continue
        gpus = sorted({index for pair in pairs for index in pair})
        cells = [[_cell(machine, pairs.get(frozenset((row, column)))) for column in gpus] for row in gpus]
        cured = any(cure_of(machine, trial) for trial in pairs.values())
        numbers = list(map(str, gpus))
        yield from ("", f"{name}, in GB/s{' (*: a retry cured it)' if cured else ''}:")
        yield matrix(["GPU", *numbers], numbers, cells)


def matrix(header: list[str], labels: list[str], cells: list[list[Text]]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    for _ in header:
        table.add_column(justify="right", no_wrap=True)
    table.add_row(*header, style="bold")
    for label, row in zip(labels, cells, strict=True):
        table.add_row(Text(label, style="bold"), *row)
    return Padding(table, (0, 0, 0, 2), expand=False)


def _cell(machine: Machine, trial: Trial | None) -> Text:
    if trial is None or trial.outcome == "skipped":
        return Text("-" if trial is None else "?", style="dim")
    if trial.outcome == "ok":
        return Text(f"{trial.gigabytes_per_second or 0:.1f}", style="green")
    return Text(FAILURES[trial.outcome] + ("*" if cure_of(machine, trial) else ""), style="bold red")
