"""When the ranks confer, when they take a snapshot and when they write one."""

import time

SNAPSHOT_SHARE = 0.005
"""Of the job's time. The rest of the 1% is for conferring, and for what the keeper takes from the job."""
_CONFERRING_SHARE = 0.002
_WRITING_SHARE = 0.1
_LEAST_SNAPSHOT_SECONDS = 1.0
_LEAST_WRITE_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_CONFER_SECONDS = 0.5
_CONFERRING_SECONDS_A_RANK = 0.0001
_MOST_STEPS_APART = 200
_GRACE_SECONDS = (3.0, 25.0)


class Schedule:
    def __init__(self, every: int | None, write_every: float | None, ranks: int, step: int) -> None:
        self.next_meeting = step + 1
        self._every, self._write_every = every, write_every
        self._apart = (
            0.0 if ranks == 1 else max(_CONFER_SECONDS, ranks * _CONFERRING_SECONDS_A_RANK / _CONFERRING_SHARE)
        )
        self._met = (step, time.monotonic())
        self._stride = 1
        self._step_seconds = 0.0
        self._next_snapshot = time.monotonic() + _LEAST_SNAPSHOT_SECONDS

    def meets(self, step: int) -> bool:
        """It follows from steps alone, so every rank answers alike."""
        return step >= self.next_meeting or (self._every is not None and step % self._every == 0)

    def propose_stride(self, step: int) -> int:
        """Return after how many steps this rank would meet again. The first steps may mislead, so it grows slowly."""
        (last_step, last_time), self._met = self._met, (step, time.monotonic())
        self._step_seconds = max((self._met[1] - last_time) / (step - last_step), 1e-6)
        return max(1, min(int(self._apart / self._step_seconds), 2 * self._stride, _MOST_STEPS_APART))

    def agree_on_stride(self, step: int, stride: int) -> None:
        self._stride, self.next_meeting = stride, step + stride

    def snapshot_due(self, step: int) -> bool:
        return time.monotonic() >= self._next_snapshot if self._every is None else step % self._every == 0

    def note_snapshot(self, seconds: float) -> None:
        self._next_snapshot = time.monotonic() + max(_LEAST_SNAPSHOT_SECONDS, seconds / SNAPSHOT_SHARE)

    def write_due(self, idle_since: float, write_seconds: float, *, failed: bool) -> bool:
        """A crash costs no more for a longer pause. Only the loss of the machine does, and disks wear out."""
        pause = self._write_every
        if pause is None:
            pause = 0 if self._every else max(_LEAST_WRITE_SECONDS, write_seconds / _WRITING_SHARE)
        return time.monotonic() - idle_since >= (_RETRY_SECONDS if failed else pause)

    def grace_seconds(self) -> float:
        """How long after SIGTERM a meeting can still be hoped for."""
        least, most = _GRACE_SECONDS
        return min(most, least + 2 * self._stride * self._step_seconds)
