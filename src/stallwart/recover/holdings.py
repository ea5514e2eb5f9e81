"""What each rank's Checkpointer has told the supervisor, and the shared memory that it has handed over."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from stallwart.checkpoint.store import SCHEMA, wire

if TYPE_CHECKING:
    from stallwart.checkpoint.store.writer import Outcome, Seat

_MOST_REMEMBERED = 4096


@dataclass
class Holding:
    seat: "Seat"
    pid: int
    memory: dict[int, int] = field(default_factory=dict)
    restored: int | None = None
    reached: int | None = None
    outcome: "Outcome | None" = None
    """From its keeper or the rescue, once the last snapshot is dealt with."""
    orderly: bool = False
    connected: bool = True
    """Whether the rank or its keeper is still there."""

    def release(self) -> None:
        while self.memory:
            os.close(self.memory.popitem()[1])


class Holdings:
    def __init__(self) -> None:
        self._by_connection: dict[object, Holding] = {}
        self.all: list[Holding] = []

    def take(self, connection: object, pid: int | None, line: bytes, descriptors: list[int]) -> bool:
        """Take a message and the descriptor that belongs to it. Say whether the job waits for the disk."""
        from stallwart.checkpoint.store.writer import Outcome, Seat

        try:
            message = wire.decode(line)
            kind, holding = message["kind"], self._by_connection.get(connection)
            if message["schema"] != SCHEMA:  # the job has another release of Stallwart; its keeper is on its own
                return False
            if kind == "opened":
                self._open(connection, Holding(Seat(*message["seat"]), pid or int(message["pid"])))
            elif holding and kind == "memory":
                replaced, holding.memory[message["slot"]] = holding.memory.get(message["slot"]), descriptors.pop(0)
                if replaced is not None:
                    os.close(replaced)
            elif holding and kind in ("restored", "reached"):
                setattr(holding, kind, int(message["step"]))
            elif holding and kind == "kept":
                holding.outcome = Outcome(message["step"], message["time"], message["error"])
                holding.orderly = message["orderly"]
                holding.release()
        except (ValueError, TypeError, LookupError):  # cut short by a death
            return False
        return bool(kind == "waiting")

    def _open(self, connection: object, holding: Holding) -> None:
        """A launcher may restart its workers itself. Once a new run has the folder, an old snapshot is of no use."""
        for old in self.all:
            if old.seat.folder == holding.seat.folder and old.seat.run != holding.seat.run:
                old.release()
        self.all = [*self.all[-_MOST_REMEMBERED:], holding]
        self._by_connection[connection] = holding

    def hang_up(self, connection: object) -> None:
        if holding := self._by_connection.pop(connection, None):
            holding.connected = False

    def latest_runs(self) -> list[list[Holding]]:
        """Return this node's ranks of the last run on each folder."""
        runs = {holding.seat.folder: holding.seat.run for holding in self.all}
        return [[holding for holding in self.all if holding.seat.run == run] for run in runs.values()]

    def release(self) -> None:
        self._by_connection.clear()
        for holding in self.all:
            holding.connected = False
            holding.release()
