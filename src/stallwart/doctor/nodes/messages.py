"""What the tasks write to each other, and the shared directory that holds it. For term 7 of the election:

    7.json                      RoundState, which the coordinator rewrites every second as its heartbeat
    7/members/TOKEN             Registration
    7/STEP/orders/TOKEN         CheckCommand
    7/STEP/calls/TOKEN          ListenerAddress, to the task of that token from its partner
    7/STEP/answers/TOKEN        Readiness or NodeResult

Only the coordinator lists a directory or reads more than a few files, so traffic is linear in the number of nodes.
"""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from stallwart.evidence.fleet import Backend, FleetNode
from stallwart.evidence.machine import Outcome
from stallwart.privacy import gate
from stallwart.util import files
from stallwart.util.background import BackgroundCall
from stallwart.util.election import Election

T = TypeVar("T")
LONGEST_TEST = 3
"""In timeouts, for a test that keeps making progress."""


class RoundState(Struct, kw_only=True):
    """The coordinator's heartbeat, its current step and, at the end, the outcome."""

    chair: str
    """The coordinator's host."""
    state: Literal["open", "reported", "abandoned"] = "open"
    beat: int = 0
    step: int = 0
    status: int = 0
    missed_tasks: list[int] = []


class Registration(Struct, kw_only=True):
    """A task's first message, with its node's snapshot."""

    task: int | None
    node: FleetNode | None
    """None when another task reports for its host."""


class PairAssignment(Struct, kw_only=True):
    """One node's part in the test of a pair."""

    partner: str
    backend: Backend
    first_rank: int
    """The node of rank 0 listens."""
    world_size: int
    seed: int
    timeout: float


class CheckCommand(Struct, kw_only=True):
    """What the coordinator asks of one node in one step."""

    match: PairAssignment | None = None
    """None asks the node to get ready."""


class ListenerAddress(Struct, kw_only=True):
    """Where the listener waits, or that its partner is on the way. No port means that it could not listen."""

    address: str = ""
    port: int = 0


class NodeResult(Struct, kw_only=True):
    """How a test went on one of its two nodes."""

    outcome: Outcome
    detail: str | None = None
    gigabytes_per_second: float | None = None
    quiet: float = 0
    """For how many seconds nothing had happened before the end."""


class DirectoryError(Exception):
    """The shared directory cannot be used."""


def polls(seconds: float) -> Iterator[None]:
    """Yield at once, and then ever more rarely, the last time after the deadline."""
    started = time.monotonic()
    while True:
        waited = time.monotonic() - started
        yield
        if waited >= seconds:
            return
        time.sleep(min(1, 0.03 + waited / 10))


class SharedDirectory:
    """The tasks' directory. Every call has a deadline, since one on a stalled mount never returns."""

    def __init__(self, path: Path, deadline: float) -> None:
        self.path, self._deadline = path, deadline
        self.election = Election(path, "{}.json", kept_terms=2)  # a slow task may not have read the last outcome yet

    def latest_term(self) -> int:
        return self._call(self.election.latest_term)

    def state_of(self, term: int) -> RoundState | None:
        return _decode(self._call(lambda: self.election.read(term)), RoundState)

    def claim(self, term: int, state: RoundState) -> bool:
        """Say whether this task has won the term. The winner removes the messages of old ones."""
        won = self._call(lambda: self.election.claim(term, _encode(state)))
        for name in self.names() if won else ():
            if re.fullmatch("[0-9]{1,9}", name) and int(name) < term - 1:
                self.remove(name)
        return won

    def publish(self, term: int, state: RoundState) -> None:
        self._call(lambda: self.election.publish(term, _encode(state)))

    def names(self, name: str = "") -> list[str]:
        return self._call(lambda: files.names_in(self.path / name))

    def read(self, name: str, kind: type[T]) -> T | None:
        return _decode(self._call(lambda: files.read_afresh(self.path / name)), kind)

    def write(self, name: str, message: Struct) -> None:
        self._call(lambda: files.replace(self.path / name, _encode(message)))

    def remove(self, name: str) -> None:
        path = self.path / name
        self._call(lambda: shutil.rmtree(path, ignore_errors=True) if path.is_dir() else files.remove(path))

    def _call(self, work: Callable[[], T]) -> T:
        call = BackgroundCall(work)
        if not call.wait(self._deadline):
            raise DirectoryError(f"it did not answer within {self._deadline:g} s")
        try:
            return call.result()
        except OSError as error:
            raise DirectoryError(error.strerror or str(error)) from None


def _encode(message: Struct) -> bytes:
    return msgspec.json.encode(gate.clean(message))


def _decode(data: bytes | None, kind: type[T]) -> T | None:
    """What cannot be decoded is not there yet: a file system without links shows a file as it is written."""
    try:
        return None if data is None else msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        return None
