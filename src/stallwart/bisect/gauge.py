"""Reads how far a running trial is, from its supervisor's pulse and from its output."""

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


class Gauge:
    def __init__(self, folder: Path, output: BinaryIO) -> None:
        self.printed = Printed()
        self.elapsed = 0.0
        self._pulse_file, self._output = folder / PULSE_FILE, output
        self._began = time.monotonic()
        self._pulse = Pulse()
        self._first_step = self._last_step = (0, 0.0)

    def read(self) -> bool:
        """Say whether more output is waiting."""
        self.elapsed = time.monotonic() - self._began
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._pulse = msgspec.json.decode(self._pulse_file.read_bytes(), type=Pulse)
        self.printed.feed(data := self._output.read(_READ_BYTES))
        if self.printed.steps > self._last_step[0]:
            self._last_step = (self.printed.steps, self.elapsed)
            self._first_step = self._first_step if self._first_step[0] > 1 else self._last_step
        return len(data) == _READ_BYTES

    def read_rest(self) -> None:
        while self.read():
            pass
        self.printed.feed(b"\n")

    @property
    def reach(self) -> Reach:
        return Reach(
            steps=self._pulse.steps,
            printed_steps=self.printed.steps,
            repeated_lines=self.printed.repeated_lines,
            seconds=round(max(0.0, self._pulse.last_progress - self._began), 3),
        )

    @property
    def step_seconds(self) -> float | None:
        if self._pulse.steps:
            return self._pulse.step_seconds
        steps, seconds = (last - first for first, last in zip(self._first_step, self._last_step, strict=True))
        return seconds / steps if seconds >= _LEAST_TIMED_SECONDS else None
