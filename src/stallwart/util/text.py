"""Small helpers that turn values into safe, short text."""

import itertools
import re
from collections.abc import Iterable

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Make a job's text safe to show: no control character or direction override reaches the terminal."""
    text = _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text)).replace("\t", " ")
    return text if keep_lines else text.replace("\n", " ")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 0,2-7"."""
    ordered = sorted(set(ranks))
    spans = []
    for _, group in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in group]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else [str(rank) for rank in run]
    return f"rank{'s' if len(ordered) > 1 else ''} {','.join(spans)}"


def count(number: float, noun: str) -> str:
    plural = noun + ("es" if noun.endswith("sh") else "s")
    return f"{number:,.0f} {noun if number == 1 else plural}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(byte_count: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if byte_count >= scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count:.0f} B"
