"""Reads and writes lists of hosts in Slurm's form, such as "node[01-04],gpu7"."""

import itertools
import re
from collections.abc import Iterable

from stallwart.util.text import shorten

MOST_HOSTS = 1 << 16
_HOSTS = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_SPAN = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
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


def split_hosts(text: str) -> list[str]:
    """Return the entries of a list, with their brackets left as they are."""
    return _HOSTS.findall(text)


def expand_hosts(text: str) -> list[str]:
    """Return the names in a list such as "node[01-03,7],gpu[1-2]x[3-4]"; none if it is malformed or far too long."""
    if len(text) > 16 * MOST_HOSTS or re.search(r"[\[\]]", _HOSTS.sub("", text)):
        return []
    hosts: list[str] = []
    for pattern in split_hosts(text):
        choices: list[list[str]] = []
        room = MOST_HOSTS - len(hosts)
        for position, part in enumerate(re.split(r"[\[\]]", pattern)):
            choices.append(_numbers(part, room) if position % 2 else [part])
            if not 0 < len(choices[-1]) <= room:
                return []
            room //= len(choices[-1])
        if sum(len(choice[-1]) for choice in choices) > 255:
            return []
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _numbers(spans: str, most: int) -> list[str]:
    numbers: list[str] = []
    for span in map(_SPAN.fullmatch, spans.split(",")):
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < most - len(numbers):
            return []
        numbers += (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2] or span[1]) + 1))
    return numbers
