"""The line to the supervisor: a Unix socket that carries lines of JSON, and the text that faulthandler writes."""

from __future__ import annotations

import _socket
import fcntl
import os
import sys
from _json import encode_basestring_ascii

from .hooks import allocate_lock

MESSAGE_MARK = "\x1e"
_HIGH_DESCRIPTOR = 700
_SEND_TIMEOUT_SECONDS = 1


def to_json(value: object) -> str:
    """Encode plain data. The json package would cost every Python process of the job 10 ms to import."""
    if isinstance(value, str):
        return encode_basestring_ascii(value.encode("utf-8", "backslashreplace").decode())
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json(key)}:{to_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(to_json, value)) + "]"
    return "null" if value is None else repr(value).lower()


class Channel:
    """One process's connection to the supervisor."""

    def __init__(self, name: str, inherited: Channel | None = None) -> None:
        """In a forked child it takes the place of the parent's, so that faulthandler's descriptor is never closed."""
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.setblocking(False)
            connection.connect("\0" + name)
            connection.setblocking(True)
            credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
            if int.from_bytes(credentials[4:8], sys.byteorder) not in (0, os.geteuid()):
                raise PermissionError("another user listens there")
            timeout = _SEND_TIMEOUT_SECONDS.to_bytes(8, sys.byteorder) + bytes(8)
            connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDTIMEO, timeout)
            if inherited and inherited.is_open():
                self.descriptor: int = os.dup2(connection.fileno(), inherited.descriptor, inheritable=False)
            else:
                self.descriptor = _out_of_the_way(connection.fileno())
        finally:
            connection.close()
        self._inode = os.fstat(self.descriptor).st_ino
        self._lock = allocate_lock()

    def is_open(self) -> bool:
        """A job may close every descriptor and reuse the number; nothing of ours must reach its file."""
        try:
            return os.fstat(self.descriptor).st_ino == self._inode
        except OSError:
            return False

    def send(self, kind: str, *, may_wait: bool = False, **fields: object) -> None:
        """Send a message, or drop it. Only the probe's own thread may wait for a slow supervisor."""
        data = f"\n{MESSAGE_MARK}{to_json({'kind': kind, **fields})}\n".encode()
        if not self.is_open() or not self._lock.acquire(timeout=0.2):
            return
        try:
            connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, self.descriptor)
            try:
                connection.settimeout(None)  # the job's socket.setdefaulttimeout() must not apply
                connection.sendall(data, _socket.MSG_NOSIGNAL | (0 if may_wait else _socket.MSG_DONTWAIT))
            finally:
                connection.detach()
        except OSError:
            pass
        finally:
            self._lock.release()

    def close(self) -> None:
        if self.is_open():
            os.close(self.descriptor)
        self._inode = -1


def _out_of_the_way(descriptor: int) -> int:
    """Return a copy with a high number, so that the job's own descriptors are numbered as without us."""
    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
    except OSError:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
