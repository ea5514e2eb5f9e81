"""Writes many host names briefly, in the form that Slurm reads."""

import itertools
import re
from collections.abc import Iterable

from stallwart.terminal.text import shorten

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)


def host_order(host: str) -> list[str]:
    """A key that puts node2 before node10."""
    return [
        *(part.zfill(20) if position % 2 else part for position, part in enumerate(re.split("([0-9]+)", host))),
        host,
    ]


def host_list(hosts: Iterable[str]) -> str:
    """Return "login,node[01-03,07]"."""
    numbers: dict[tuple[str, bool], list[str]] = {}
    for host in sorted(set(hosts), key=host_order):
        match = _NUMBERED.fullmatch(host)
        numbers.setdefault((match[1], True) if match else (host, False), []).append(match[2] if match else "")
    return ",".join(
        f"{stem}[{_spans(ends)}]" if len(ends) > 1 else stem + ends[0] for (stem, _), ends in numbers.items()
    )


def brief_hosts(hosts: Iterable[str]) -> str:
    """The same for a sentence, which must stay readable when names have nothing in common."""
    names = set(hosts)
    text = host_list(names)
    return text if len(text) <= 100 else f"{shorten(text, 80)} ({len(names)} nodes)"


def _spans(numbers: list[str]) -> str:
    runs = [[numbers[0]]]
    for last, number in itertools.pairwise(numbers):
        if number == str(int(last) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
