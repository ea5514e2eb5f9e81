"""Messages from a rank to its writer, and from both to the supervisor: lines of JSON, some with a descriptor."""

import array
import contextlib
import json
import socket
from typing import Any

from stallwart.checkpoint.store import SCHEMA

MARK = b"\x1d"


def send(connection: socket.socket, kind: str, descriptor: int | None = None, **fields: object) -> None:
    line = MARK + json.dumps({"kind": kind, "schema": SCHEMA, **fields}).encode() + b"\n"
    rights = [] if descriptor is None else [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor]))]
    connection.sendmsg([line], rights, socket.MSG_NOSIGNAL)


def decode(line: bytes) -> Any:
    return json.loads(line.removeprefix(MARK))


def try_send(supervisor: socket.socket | None, kind: str, descriptor: int | None = None, **fields: object) -> bool:
    """Send to the supervisor, if there is one, and say whether that worked."""
    with contextlib.suppress(OSError):
        if supervisor:
            send(supervisor, kind, descriptor, **fields)
            return True
    return False


def receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """`socket.recv_fds` drops its flags, so a child that is started meanwhile would inherit the memory."""
    descriptors = array.array("i")
    data, extras, _, _ = connection.recvmsg(1 << 16, socket.CMSG_SPACE(64), socket.MSG_CMSG_CLOEXEC)
    for level, kind, content in extras:
        if (level, kind) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            descriptors.frombytes(content[: len(content) - len(content) % descriptors.itemsize])
    return data, list(descriptors)
