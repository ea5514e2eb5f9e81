"""A rank's lines to its keeper and to `stallwart run`, each of which holds on to its snapshots."""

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

BEAT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 540.0
"""A wait for the disk is vouched for this long. It is just under NCCL's default timeout."""
# It leaves the job's family, so that no os.wait() meets it, and no signal that is meant for the job ends it.
_KEEPER = """\
import _signal as s, os, sys
for number in s.SIGTERM, s.SIGINT, s.SIGHUP, s.SIGQUIT, s.SIGUSR1, s.SIGUSR2: s.signal(number, s.SIG_IGN)
if os.fork(): os._exit(0)
sys.path.append(sys.argv[1])
from stallwart.checkpoint.store.keeper import main; main(sys.argv[2])"""
# With the rank's variables it would pass for a rank.
_KEEPER_VARIABLES = re.compile(r"PYTHON(HOME|UTF8|DONTWRITEBYTECODE)|LD_LIBRARY_PATH|LANG|LC_\w+|STALLWART_PROBE")


class SupervisorConnection:
    """Without one, nothing is told."""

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

    def tell(self, kind: str, descriptor: int | None = None, **fields: object) -> None:
        wire.tell(self.connection, kind, descriptor, **fields)

    def close(self) -> None:
        if self.connection:
            self.connection.close()


class WriterConnection:
    def __init__(self, seat: RankIdentity, supervisor: SupervisorConnection, lock: Lock) -> None:
        self.writing: int | None = None
        """The slot that it reads, and that must not be touched."""
        self.write_seconds = 0.0
        self.idle_since = -math.inf
        self.failed = False
        self._seat, self._supervisor, self._lock = seat, supervisor, lock
        self._memory: dict[int, int] = {}
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in (ours, theirs):
            end.settimeout(None)  # whatever the job's default is
        supervisor = self._supervisor.connection.fileno() if self._supervisor.connection else None
        arguments = [str(Path(__file__).parents[2]), json.dumps([self._seat, theirs.fileno(), supervisor])]
        try:
            subprocess.run(
                [sys.executable, "-S", "-c", _KEEPER, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if _KEEPER_VARIABLES.fullmatch(name)},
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
        self._news = select.poll()
        self._news.register(ours, select.POLLIN)
        for slot, descriptor in self._memory.items():
            self._send("memory", descriptor, slot=slot)

    def _send(self, kind: str, descriptor: int | None = None, **fields: object) -> None:
        with contextlib.suppress(ConnectionError):  # its death is noticed on reading
            wire.send(self._connection, kind, descriptor, **fields)

    def _receive(self) -> bytes:
        try:
            return self._connection.recv(1 << 12)
        except ConnectionError:
            return b""

    def hold(self, slot: int, descriptor: int) -> None:
        self._memory[slot] = descriptor
        self._send("memory", descriptor, slot=slot)
        self._supervisor.tell("memory", descriptor, slot=slot)

    def write(self, slot: int) -> None:
        self.writing = slot
        self._send("write", slot=slot)

    def catch_up(self) -> None:
        if not self._news.poll(0):
            return
        if data := self._receive():
            answer = wire.decode(data)
            self.failed, self.write_seconds = not answer["written"], answer["seconds"]
        else:
            say("warning: the process that writes checkpoints has died; starting another")
            self._connection.close()
            self._start()
            self.failed = True
        self.writing, self.idle_since = None, time.monotonic()

    def wait(self, *, vouch: bool) -> None:
        """Wait for the write that is under way. With `vouch`, tell the supervisor that this is no hang."""
        if self.writing is not None:
            self._wait_for_news(vouch)
        self.catch_up()

    def dismiss(self, *, orderly: bool) -> None:
        """Return when the newest snapshot is written and the keeper has gone."""
        self.wait(vouch=orderly)
        self._send("leave", orderly=orderly)
        self._wait_for_news(orderly)

    def _wait_for_news(self, vouch: bool) -> None:
        end = time.monotonic() + LONGEST_WAIT_SECONDS
        while not self._news.poll(1000 * BEAT_SECONDS):
            if vouch and time.monotonic() < end:
                self._supervisor.tell("waiting")

    def close(self) -> None:
        self._connection.close()
