"""The building blocks of a report, independent of its format. Every string in them is plain text."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from stallwart.diagnosis import Citation
from stallwart.terminal.naming import source_of
from stallwart.util.text import duration, shorten


class Code(str):
    """A cell that is shown in a fixed width."""


@dataclass
class Table:
    """Rows of text, under an optional heading."""

    head: Sequence[str]
    """Empty for a list of names and values."""
    rows: Sequence[Sequence[str]]


@dataclass
class Listing:
    """Lines that are shown as they are, such as a stack or output."""

    lines: Sequence[str]
    caption: str = ""
    end_matters: bool = False
    """Where it must be cut, its end is kept."""


Block = str | Table | Listing


@dataclass
class Section:
    """A titled part of a report."""

    title: str
    """Our own words, never the job's."""
    blocks: list[Block]
    folded: bool = False


def quote(citation: Citation) -> str:
    return f"{source_of(citation)}: {shorten(citation.text.strip(), 400)}"


def moment(unix_seconds: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(unix_seconds))


def span(seconds: float) -> str:
    return duration(seconds) if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"
