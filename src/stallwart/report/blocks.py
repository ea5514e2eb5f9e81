"""The parts of a report, in no format yet. Every string in them is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass


class Code(str):
    """A cell that is shown in a fixed width."""


@dataclass
class Table:
    head: Sequence[str]
    """Empty for a list of names and values."""
    rows: Sequence[Sequence[str]]


@dataclass
class Listing:
    lines: Sequence[str]
    caption: str = ""
    end_matters: bool = False
    """Where it must be cut, its end is kept."""


Block = str | Table | Listing


@dataclass
class Section:
    title: str
    """Our own words, never the job's."""
    blocks: list[Block]
    folded: bool = False
