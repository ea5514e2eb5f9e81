"""Reads how far a running trial is, from its supervisor's pulse and from its output."""

import collections
import contextlib
import time
from pathlib import Path
from typing import BinaryIO

import msgspec

from stallwart.bisect.follower import PULSE_FILE
from stallwart.bisect.printed import Printed
from stallwart.bisect.records import Pulse, Reach

_READ_BYTES = 1 << 20
_LEAST_TIMED_SECONDS = 1.0
_REMEMBERED_READS = 50_000
_READ_LAG_SECONDS = 0.2


class Gauge:
    def __init__(self, folder: Path, output: BinaryIO) -> None:
        self.printed = Printed()
        self.elapsed = 0.0
        self._pulse_file, self._output = folder / PULSE_FILE, output
        self._began = time.monotonic()
        self._pulse = Pulse()
        self._timed_from = self._timed_to = (0, 0.0)
        self._first_step_after: float | None = None
        self._lines_by_time = collections.deque([(0.0, 0)], maxlen=_REMEMBERED_READS)

    def read(self) -> bool:
        """Say whether more output is waiting."""
        self.elapsed = time.monotonic() - self._began
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._pulse = msgspec.json.decode(self._pulse_file.read_bytes(), type=Pulse)
        self.printed.feed(data := self._output.read(_READ_BYTES))
        if self.printed.steps > self._timed_to[0]:
            self._timed_to = (self.printed.steps, self.elapsed)
            if self._timed_from[0] <= 1:  # the first step includes the warm-up
                self._timed_from = self._timed_to
        if self._first_step_after is None and (self._pulse.steps or self.printed.steps):
            self._first_step_after = round(self.elapsed, 3)
        if self._lines_by_time[-1][1] != self.printed.repeated_lines:
            self._lines_by_time.append((self.elapsed, self.printed.repeated_lines))
        return len(data) == _READ_BYTES

    def read_rest(self) -> None:
        while self.read():
            pass
        self.printed.feed(b"\n")

    def repeated_lines_at(self, seconds: float) -> int:
        earlier = (count for moment, count in reversed(self._lines_by_time) if moment <= seconds + _READ_LAG_SECONDS)
        return next(earlier, 0)

    @property
    def reach(self) -> Reach:
        return Reach(
            steps=self._pulse.steps,
            printed_steps=self.printed.steps,
            repeated_lines=self.printed.repeated_lines,
            seconds=round(max(0.0, self._pulse.last_progress - self._began), 3),
            first_step_after=self._first_step_after,
        )

    @property
    def step_seconds(self) -> float | None:
        if self._pulse.steps:
            return self._pulse.step_seconds
        steps, seconds = (last - first for first, last in zip(self._timed_from, self._timed_to, strict=True))
        return seconds / steps if seconds >= _LEAST_TIMED_SECONDS else None
