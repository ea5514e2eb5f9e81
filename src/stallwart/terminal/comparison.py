"""Shows how two runs or machines differ."""

import shlex
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from stallwart.diagnose.history.aspects import title_of
from stallwart.diagnose.history.wording import listed
from stallwart.history.comparison import Comparison, Level, Row, Side
from stallwart.privacy import gate
from stallwart.terminal.console import labelled, show
from stallwart.terminal.findings import show_findings
from stallwart.terminal.history import timestamp
from stallwart.terminal.text import printable, shorten

_HEADINGS: dict[Level, str] = {"high": "Most likely to matter", "medium": "May matter", "low": "Rarely matters"}
_MOST_NAMED = 8


def show_comparison(console: Console, comparison: Comparison) -> None:
    comparison = gate.clean(comparison)
    sides = {"A": comparison.first, "B": comparison.second}
    commands_differ = comparison.first.command != comparison.second.command
    for letter, side in sides.items():
        show(console, labelled(Text(f"{letter}:", style="bold"), "\n".join(_introduce(side, commands_differ))))
    show(console, *_differences(comparison))
    for letter, side in sides.items():
        if side.findings:
            show(console, "", Text(f"Known traps of {letter} only", style="bold"))
            show_findings(console, side.findings)
    remarks = {"The same:": comparison.same} | {f"Not known of {k}:": side.unknown for k, side in sides.items()}
    show(console, "")
    for label, names in remarks.items():
        if names:
            show(console, labelled(Text(label, style="dim"), printable(listed(map(title_of, names), _MOST_NAMED))))


def _introduce(side: Side, with_command: bool) -> Iterator[str]:
    moment = timestamp(side.time) if side.time else None
    yield printable(", ".join(filter(None, (side.name, side.host, moment, side.outcome))))
    if side.command and with_command:
        yield printable(shorten(shlex.join(side.command), 300))
    if side.summary:
        yield printable(shorten(side.summary, 200))


def _differences(comparison: Comparison) -> Iterator[RenderableType]:
    if not comparison.differences:
        yield from ("", "No difference in what is known of both.")
    for level, heading in _HEADINGS.items():
        if rows := [row for row in comparison.differences if row.importance == level]:
            yield from ("", Text(heading, style="bold"), _table(rows))


def _table(rows: list[Row]) -> RenderableType:
    table = Table(box=None, padding=(0, 3, 0, 0), header_style="dim")
    reasons = any(row.why and row.importance == "high" for row in rows)
    for heading in ("", "A", "B", *[""] * reasons):
        table.add_column(heading, overflow="fold")
    for row in rows:
        cells = (title_of(row.name), row.first or "none", row.second or "none")
        table.add_row(*(printable(shorten(cell, 200)) for cell in cells), *[Text(row.why or "", style="dim")] * reasons)
    return Padding(table, (0, 0, 0, 2), expand=False)
