"""Shows, without sending anything, whether the job's connections to other nodes still carry."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import psutil

from stallwart.evidence.nodes import Wiring
from stallwart.watch import procfs
from stallwart.watch.network import tcp_connections

_MOST_ADDRESSES = 16


class Wires:
    def __init__(self) -> None:
        self._were_up = _interfaces_up() | _infiniband_ports_up()

    def read(self, pids: Iterable[int]) -> Wiring:
        inodes = {inode for pid in pids for inode in procfs.socket_inodes(pid)}
        own = [each for each in tcp_connections() if each.inode in inodes and each.local != each.peer]
        addresses = {each.local for each in own}
        used = {name for name, held in psutil.net_if_addrs().items() if any(a.address in addresses for a in held)}
        down = self._were_up - _interfaces_up() - _infiniband_ports_up()
        return Wiring(
            addresses=sorted(addresses)[:_MOST_ADDRESSES],
            unanswered=sorted({each.peer for each in own if each.unanswered})[:_MOST_ADDRESSES],
            links_down=sorted(name for name in down if name in used or " port " in name),
        )


def _interfaces_up() -> set[str]:
    with contextlib.suppress(OSError):  # an interface may vanish while it is read
        return {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    return set()


def _infiniband_ports_up() -> set[str]:
    states = Path("/sys/class/infiniband").glob("*/ports/*/state")
    return {f"{file.parts[-4]} port {file.parts[-2]}" for file in states if "ACTIVE" in procfs.read(str(file))}
