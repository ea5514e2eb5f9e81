"""Tells a main thread that is stuck in one call from one that passes the same line again and again.

Equal stacks cannot: a GPU loop spends nearly all its time in one synchronising call. So Python is asked to run a C
function on the main thread at its next chance, which comes only once that thread runs Python code again.
"""

from __future__ import annotations

import time


class MotionSensor:
    """Measures for how long the main thread has run no Python."""

    def __init__(self) -> None:
        import ctypes

        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(libc.calloc(1, 128))  # never freed: a call may be pending at exit
        self._locked = ctypes.PyDLL(None)  # keeps the GIL, which spares the job a hand-over
        self._post = ctypes.cast(libc.sem_post, ctypes.c_void_p)
        self._locked.sem_init(self._semaphore, 0, 0)
        self._armed_at: float | None = None
        self._arm()

    def _arm(self) -> None:
        queued = self._locked.Py_AddPendingCall(self._post, self._semaphore) == 0
        self._armed_at = time.monotonic() if queued else None

    def still_for(self) -> float:
        """Return for how many seconds, at least, the main thread has run no Python."""
        if self._armed_at is not None and self._locked.sem_trywait(self._semaphore) != 0:
            return time.monotonic() - self._armed_at
        self._arm()
        return 0.0
