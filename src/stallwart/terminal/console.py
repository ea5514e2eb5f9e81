"""Output for people and for programs."""

import contextlib
import os
import sys
from collections.abc import Container, Sequence
from typing import IO, TYPE_CHECKING

import msgspec

from stallwart.privacy import gate
from stallwart.util.text import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.text import Text

_WIDTH_IN_FILES = 120


def make_console(file: IO[str] | None = None) -> "Console":
    """Return a console that treats strings as text, never as markup."""
    from rich.console import Console

    file = file or sys.stdout
    width = None if file.isatty() else _WIDTH_IN_FILES
    console = Console(file=file, width=width, markup=False, emoji=False, highlight=False)
    if width is None and console.is_dumb_terminal:  # which Rich takes to have 80 columns, without asking
        with contextlib.suppress(OSError, ValueError):
            columns, lines = os.get_terminal_size(file.fileno())
            console.size = (columns or 80, lines or 25)
    return console


def show(console: "Console", *parts: "RenderableType") -> None:
    """Print without the trailing blanks of padded cells, and in whatever encoding the stream has.

    Wrapping can part a secret from its label, so what holds a job's text passes `gate.clean` before it is laid out.
    """
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    text = gate.clean_lines("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))
    console.file.write(text.encode(console.encoding, "replace").decode(console.encoding))
    console.file.flush()


def labelled(label: "Text | str", body: "Text | str", indent: int = 0) -> "RenderableType":
    """Return a paragraph whose later lines hang under its first."""
    from rich.padding import Padding
    from rich.table import Column, Table

    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    grid.add_row(label, body)
    return Padding(grid, (0, 0, 0, indent), expand=False)


def aligned(rows: Sequence[Sequence[str]], bold: Container[int] = ()) -> "RenderableType":
    """Return an indented table without a heading or empty columns. `bold` holds the indices of rows."""
    from rich.padding import Padding
    from rich.table import Column, Table

    columns = [column for column in zip(*rows, strict=True) if any(column)]
    table = Table.grid(*(Column(overflow="fold") for _ in columns), padding=(0, 3))
    for index, row in enumerate(zip(*columns, strict=True)):
        table.add_row(*map(printable, row), style="bold" if index in bold else None)
    return Padding(table, (0, 0, 0, 2), expand=False)


def to_json(value: object) -> bytes:
    """Return indented JSON, without secrets."""
    return msgspec.json.format(to_compact_json(value), indent=2) + b"\n"


def to_compact_json(value: object) -> bytes:
    return msgspec.json.encode(gate.clean(value))


def print_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value))
    sys.stdout.buffer.flush()
