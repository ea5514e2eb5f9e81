"""A rank's connections to its writer process and to `stallwart run`. Both keep its snapshots' memory open."""

import contextlib
import json
import math
import os
import re
import select
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from stallwart.checkpoint.errors import CheckpointError
from stallwart.checkpoint.store import wire
from stallwart.checkpoint.store.locks import Lock
from stallwart.checkpoint.store.writer import RankIdentity
from stallwart.terminal.stderr import say

HEARTBEAT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 540.0
"""How long heartbeats are sent during a wait for the disk. It is just under NCCL's default timeout."""
# The writer forks away and ignores signals, so the job's os.wait() does not see it and the job's signals do not end it.
_WRITER_SCRIPT = """\
import _signal as s, os, sys
for number in s.SIGTERM, s.SIGINT, s.SIGHUP, s.SIGQUIT, s.SIGUSR1, s.SIGUSR2: s.signal(number, s.SIG_IGN)
if os.fork(): os._exit(0)
sys.path.append(sys.argv[1])
from stallwart.checkpoint.store.writer_process import main; main(sys.argv[2])"""
# With the rank's whole environment, the supervisor would take it for a rank.
_WRITER_VARIABLES = re.compile(r"PYTHON(HOME|UTF8|DONTWRITEBYTECODE)|LD_LIBRARY_PATH|LANG|LC_\w+|STALLWART_PROBE")


class SupervisorConnection:
    """Sends messages to `stallwart run`, or drops them if the job runs without it."""

    def __init__(self) -> None:
        self.connection: socket.socket | None = None
        if address := os.environ.get("STALLWART_PROBE"):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
            connection.settimeout(2)
            with contextlib.suppress(OSError):
                connection.connect("\0" + address)
                _, user, _ = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                self.connection = connection if user == os.geteuid() else None
            if self.connection is None:
                connection.close()

    def send(self, kind: str, descriptor: int | None = None, **fields: object) -> None:
        wire.try_send(self.connection, kind, descriptor, **fields)

    def close(self) -> None:
        if self.connection:
            self.connection.close()


class WriterConnection:
    """Starts a rank's writer process, sends it snapshots to write, and replaces it if it dies."""

    def __init__(self, identity: RankIdentity, supervisor: SupervisorConnection, lock: Lock) -> None:
        self.writing: int | None = None
        """The slot that the writer is reading, which must not be overwritten."""
        self.write_seconds = 0.0
        self.idle_since = -math.inf
        self.failed = False
        self._identity, self._supervisor, self._lock = identity, supervisor, lock
        self._memory: dict[int, int] = {}
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in (ours, theirs):
            end.settimeout(None)  # whatever the job's default is
        supervisor = self._supervisor.connection.fileno() if self._supervisor.connection else None
        arguments = [str(Path(__file__).parents[2]), json.dumps([self._identity, theirs.fileno(), supervisor])]
        try:
            subprocess.run(
                [sys.executable, "-S", "-c", _WRITER_SCRIPT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if _WRITER_VARIABLES.fullmatch(name)},
                pass_fds=[theirs.fileno(), self._lock.descriptor, *filter(None, [supervisor])],
                start_new_session=True,
                cwd="/",
                check=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            ours.close()
            reason = f"status {error.returncode}" if isinstance(error, subprocess.CalledProcessError) else error
            raise CheckpointError(f"the process that writes checkpoints could not be started: {reason}") from None
        finally:
            theirs.close()
        self._connection = ours
        self._poller = select.poll()
        self._poller.register(ours, select.POLLIN)
        for slot, descriptor in self._memory.items():
            self._send("memory", descriptor, slot=slot)

    def _send(self, kind: str, descriptor: int | None = None, **fields: object) -> None:
        with contextlib.suppress(ConnectionError):  # its death is noticed on reading
            wire.send(self._connection, kind, descriptor, **fields)

    def share_buffer(self, slot: int, descriptor: int) -> None:
        self._memory[slot] = descriptor
        self._send("memory", descriptor, slot=slot)
        self._supervisor.send("memory", descriptor, slot=slot)

    def write(self, slot: int) -> None:
        self.writing = slot
        self._send("write", slot=slot)

    def poll(self) -> None:
        if not self._poller.poll(0):
            return
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._connection.recv(1 << 12)
        if data:
            answer = wire.decode(data)
            self.failed, self.write_seconds = not answer["written"], answer["seconds"]
        else:
            say("warning: the process that writes checkpoints has died; starting another")
            self._connection.close()
            self._start()
            self.failed = True
        self.writing, self.idle_since = None, time.monotonic()

    def wait(self, *, heartbeat: bool) -> None:
        """Wait for the current write. With `heartbeat`, tell the supervisor meanwhile that this is no hang."""
        if self.writing is not None:
            self._wait_for_reply(heartbeat)
        self.poll()

    def shut_down(self, *, orderly: bool) -> None:
        """Return when the newest snapshot is written and the writer process has exited."""
        self.wait(heartbeat=orderly)
        self._send("leave", orderly=orderly)
        self._wait_for_reply(orderly)

    def _wait_for_reply(self, heartbeat: bool) -> None:
        end = time.monotonic() + LONGEST_WAIT_SECONDS
        while not self._poller.poll(1000 * HEARTBEAT_SECONDS):
            if heartbeat and time.monotonic() < end:
                self._supervisor.send("waiting")

    def close(self) -> None:
        self._connection.close()
