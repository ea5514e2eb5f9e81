"""Threads that can be left behind, since a call on a stalled file system never returns."""

import errno
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

Result = TypeVar("Result")
_POLL_SECONDS = 0.05
_MOST_SECONDS_AT_WORK = 5.0


class BackgroundCall(Generic[Result]):
    """Runs one function in a daemon thread. `concurrent.futures` would wait for that thread at exit."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._results: list[Result] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="background", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._results.append(self._work())
        except Exception as error:  # noqa: BLE001 - `result` raises it; here it would end the watching of the job
            self._error = error

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self, seconds: float) -> bool:
        """Say whether it is done by then."""
        self._thread.join(seconds)
        return self.done

    def result(self, seconds: float = 0) -> Result:
        """Raises TimeoutError, which is an OSError, or whatever the work raised."""
        self.wait(seconds)
        if self._error:
            raise self._error
        if not self._results:
            raise _timed_out(seconds)
        return self._results[0]

    def result_unless_stalled(self, seconds: float) -> Result:
        """Like `result`, but time in which the thread works does not count: a busy host is no stalled file system."""
        blocked_for, before, end = 0.0, self._time_on_a_core(), time.monotonic() + seconds + _MOST_SECONDS_AT_WORK
        while not self.wait(_POLL_SECONDS):
            now = self._time_on_a_core()
            blocked_for += _POLL_SECONDS if now == before else 0
            before = now
            if blocked_for >= seconds or time.monotonic() >= end:
                raise _timed_out(seconds)
        return self.result()

    def _time_on_a_core(self) -> bytes | None:
        try:
            return Path(f"/proc/self/task/{self._thread.native_id}/schedstat").read_bytes()
        except OSError:
            return None


def _timed_out(seconds: float) -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, f"the file system did not answer within {seconds:g} s")


class BackgroundWriter:
    """Writes a file again and again without blocking. Only the newest write waits, and only one error is reported."""

    def __init__(self, on_error: Callable[[Exception], None] | None = None) -> None:
        self.is_idle = True
        self._on_error = on_error
        self._lock = threading.Lock()
        self._waiting: Callable[[], None] | None = None

    def submit(self, write: Callable[[], None]) -> None:
        with self._lock:
            self._waiting = write
            if self.is_idle:
                threading.Thread(target=self._work, name="writer", daemon=True).start()
                self.is_idle = False

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while not self.is_idle and time.monotonic() < end:
            time.sleep(0.002)

    def _work(self) -> None:
        while True:
            with self._lock:
                write, self._waiting = self._waiting, None
                if write is None:
                    self.is_idle = True
                    return
            try:
                write()
            except Exception as error:  # noqa: BLE001 - one that left this thread would end the watching
                on_error, self._on_error = self._on_error, None
                if on_error:
                    on_error(error)
