"""The job's TCP connections: how many bytes each has moved, and whether those to other nodes still carry."""

import contextlib
import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from stallwart.collect import procfs
from stallwart.evidence.nodes import NetworkState

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301
_DONE_OR_ERROR = (2, 3)
_INET_DIAG_INFO = 2
_ESTABLISHED_OR_CLOSING = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 8
_LISTENING = 1 << 10
_HEADER = struct.Struct("=IHHII")
_SOCKET_LENGTH = 72  # struct inet_diag_msg
_BYTE_COUNTS_OFFSET = 120  # tcpi_bytes_acked and tcpi_bytes_received in struct tcp_info
_MOST_ADDRESSES = 16


def tcp_traffic(ignored_ports: set[int]) -> dict[int, int]:
    """Return the bytes sent and received so far, by the socket's inode. Needs no root; empty where unsupported."""
    traffic: dict[int, int] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            for record in _dump(family):
                if ignored_ports.isdisjoint(struct.unpack_from("!HH", record, 4)):
                    traffic[struct.unpack_from("=I", record, 68)[0]] = _byte_count(record)
        except (OSError, struct.error):
            continue
    return traffic


def listening_sockets() -> set[int]:
    """Return their inodes."""
    found: set[int] = set()
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            found |= {struct.unpack_from("=I", record, 68)[0] for record in _dump(family, _LISTENING)}
    return found


class Connection(NamedTuple):
    """One TCP socket, as the kernel's table shows it."""

    inode: int
    local: str
    peer: str
    unanswered: bool
    """Data is waiting, and two tries to send it got no reply. A peer that merely does not read still replies."""


def tcp_connections() -> list[Connection]:
    found = []
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            for record in _dump(family):
                waiting, _, inode = struct.unpack_from("=III", record, 60)
                local, peer = (_address(family, record[start : start + 16]) for start in (8, 24))
                found.append(Connection(inode, local, peer, unanswered=waiting > 0 and record[3] >= 2))
        except (OSError, struct.error):
            continue
    return found


def _address(family: int, raw: bytes) -> str:
    return socket.inet_ntop(family, raw[: 4 if family == socket.AF_INET else 16]).removeprefix("::ffff:")


def _dump(family: int, states: int = _ESTABLISHED_OR_CLOSING) -> list[bytes]:
    body = struct.pack("=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
    records: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0) + body)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind in _DONE_OR_ERROR or length < _HEADER.size:
                    return records
                records.append(data[offset + _HEADER.size : offset + length])
                offset += _aligned(length)
    return records


def _byte_count(record: bytes) -> int:
    offset = _SOCKET_LENGTH
    while offset < len(record):
        length, kind = struct.unpack_from("=HH", record, offset)
        if kind == _INET_DIAG_INFO and length >= 4 + _BYTE_COUNTS_OFFSET + 16:
            return sum(struct.unpack_from("=QQ", record, offset + 4 + _BYTE_COUNTS_OFFSET))
        offset += _aligned(max(length, 4))
    return 0


def _aligned(length: int) -> int:
    return (length + 3) & ~3


class NetworkReader:
    """Shows, without sending anything, whether the job's connections to other nodes still carry."""

    def __init__(self) -> None:
        self._were_up = _interfaces_up() | _infiniband_ports_up()

    def read(self, pids: Iterable[int]) -> NetworkState:
        inodes = {inode for pid in pids for inode in procfs.socket_inodes(pid)}
        own = [each for each in tcp_connections() if each.inode in inodes and each.local != each.peer]
        addresses = {each.local for each in own}
        used = {name for name, held in psutil.net_if_addrs().items() if any(a.address in addresses for a in held)}
        down = self._were_up - _interfaces_up() - _infiniband_ports_up()
        return NetworkState(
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
