"""Sentences that several rules need."""

import shlex
from collections.abc import Iterable

from stallwart.terminal.hosts import host_list


def how_to_exclude(hosts: Iterable[str]) -> str:
    return f"Meanwhile, under Slurm, submit with `--exclude={shlex.quote(host_list(hosts))}`."


def rate(gigabytes_per_second: float) -> str:
    return f"{gigabytes_per_second:.2g}" if gigabytes_per_second < 10 else f"{gigabytes_per_second:.0f}"
