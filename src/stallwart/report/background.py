"""Writes files from a thread, since any file system may stall."""

import threading
import time
from collections.abc import Callable


class BackgroundWriter:
    """Of the writes that wait, only the newest is done. Only the first failure is told."""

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
