"""Slurm's way of writing many hosts: node[01-04,07]."""

import re

HOST_LIST = re.compile(r"(?<![\w.-])([A-Za-z][\w.-]{0,62})\[([0-9][0-9,-]{0,4000})\]")
_MOST_HOSTS = 20_000


def expand(prefix: str, spans: str) -> list[str]:
    hosts: list[str] = []
    for span in re.finditer(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", spans):
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1)[: _MOST_HOSTS - len(hosts)]
        hosts += [f"{prefix}{number:0{len(span[1])}}" for number in numbers]
    return hosts
