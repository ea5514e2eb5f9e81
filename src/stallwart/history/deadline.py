"""A stalled file system blocks a call for good, so files are touched in threads that can be left behind."""

import errno
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Errand(Generic[Result]):
    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._results: list[Result] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="history", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._results.append(self._work())
        except Exception as error:  # noqa: BLE001 - `result` raises it; here it would end the watching of the job
            self._error = error

    @property
    def done(self) -> bool:
        return not self._thread.is_alive()

    def result(self, seconds: float) -> Result:
        """Raises TimeoutError, which is an OSError, or whatever the work raised."""
        self._thread.join(seconds)
        if self._error:
            raise self._error
        if not self._results:
            raise TimeoutError(errno.ETIMEDOUT, f"the file system did not answer within {seconds:g} s")
        return self._results[0]
