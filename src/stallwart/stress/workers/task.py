"""What every test is given, and where it keeps its results."""

from __future__ import annotations

import random
import threading
import time
from typing import Any, Callable, Protocol

MOST_WRONG_WORDS = 32
WORD = 8
MIB = 1 << 20


class Unable(Exception):
    """The test cannot run here, through no fault of the hardware."""


class Test(Protocol):
    """One of the tests. Its constructor prepares it, and the clock starts with `run`."""

    def run(self) -> None: ...


class Task:
    """One test's parameters, clock and results. `tally` has the shape of `evidence.stress.StressResult`."""

    def __init__(self, orders: dict[str, Any], stop: threading.Event, report: Callable[[], None]) -> None:
        self.orders = orders
        self.seconds: float = orders["seconds"]
        self.random = random.Random(orders["seed"])
        self.stop = stop
        self.report = report
        self.tally: dict[str, Any] = {"work": {}, "wrong": [], "notes": [], "digests": {}, "cores": []}
        self._faults: set[object] = set()
        self.has_progressed = False
        self.core: int | None = None
        self.start_clock()

    def start_clock(self) -> None:
        self.started = self._last_credit = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def is_over(self) -> bool:
        return self.stop.is_set() or self.elapsed >= self.seconds

    def begin(self, step: str) -> None:
        self.tally["step"] = step

    def credit(self, **amounts: float) -> None:
        """Add work that is done and checked, and the time since the last call, to the step in progress."""
        now = time.monotonic()
        self._add(seconds=now - self._last_credit, **amounts)
        self._last_credit = now
        self.has_progressed = True

    def found(self, count: int, words: list[dict[str, Any]]) -> None:
        """Record `count` wrong words, of which `words` are located."""
        self._add(wrong_words=count)
        for word in words:
            # One stuck bit must not crowd out the others by coming back in every sweep.
            fault = (self.tally["step"], word["offset"], word["expected"] ^ word["actual"], word.get("place"))
            if self.room_for_words and fault not in self._faults:
                self._faults.add(fault)
                self.tally["wrong"].append({"step": self.tally["step"], **word})

    @property
    def room_for_words(self) -> int:
        return MOST_WRONG_WORDS - len(self.tally["wrong"])

    @property
    def must_plant(self) -> bool:
        return bool(self.orders.get("plant")) and "planted" not in self.tally

    def choose_bit(self, byte_count: int) -> tuple[int, int]:
        """Pick the word and bit that a self-test flips."""
        index, bit = self.random.randrange(byte_count // WORD), self.random.randrange(64)
        self.tally["planted"] = {"offset": index * WORD, "bit": bit}
        return index, bit

    def _add(self, **amounts: float) -> None:
        work = self.tally["work"].setdefault(self.tally["step"], {})
        for name, amount in amounts.items():
            work[name] = work.get(name, 0) + amount
