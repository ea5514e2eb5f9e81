"""Holds SIGTERM back until the step is over and saved, then lets it do what it would have done."""

import contextlib
import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any


class SigtermHandler:
    """Delays SIGTERM until `release`, or until the grace period ends."""

    def __init__(self, grace_seconds: Callable[[], float]) -> None:
        self.wants_save = False
        self.saving = False
        self._grace_seconds = grace_seconds
        self._active = self._held = self._overdue = self._owns_wakeup = False
        self._handled_at = -math.inf
        self._closed = threading.Event()
        self._previous: Any = None
        self._on_child: Any = None

    def install(self) -> None:
        self._previous = signal.getsignal(signal.SIGTERM)
        self._active = _in_main_thread() and self._previous not in (signal.SIG_IGN, None)
        if not self._active:
            return
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._writing, False)
        # A Python handler does not run while the main thread is stuck in a collective. This pipe still gets the signal.
        if (other := signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
        self._owns_wakeup = other == -1
        signal.signal(signal.SIGTERM, self._on_signal)
        threading.Thread(target=self._watch, name="stallwart-sigterm", daemon=True).start()

    @property
    def _is_installed(self) -> bool:
        return bool(signal.getsignal(signal.SIGTERM) == self._on_signal)

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        self._handled_at = time.monotonic()
        self._held = self.wants_save = True
        if self._overdue or not self._active:
            self.release(frame)
            return
        # A signal to the whole job kills DataLoader workers too, and PyTorch's handler would raise in mid-step.
        if self._on_child is None and callable(signal.getsignal(signal.SIGCHLD)):
            self._on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._owns_wakeup:
            with contextlib.suppress(OSError):
                os.write(self._writing, bytes([signal.SIGTERM]))

    def release(self, frame: FrameType | None = None) -> None:
        held, self._held = self._held, False
        self.wants_save = self.saving = self._overdue = False
        if self._on_child and _in_main_thread():
            signal.signal(signal.SIGCHLD, self._on_child)
            self._on_child = None
        if held and callable(self._previous):
            self._previous(signal.SIGTERM, frame)
        elif held:
            _die()

    def _watch(self) -> None:
        """A job that does not finish its step must still end. Its writer then saves the last snapshot."""
        while numbers := os.read(self._reading, 256):
            if signal.SIGTERM not in numbers:
                continue
            received_at = time.monotonic()
            if not self._is_installed:  # the job has since set a handler of its own
                self.wants_save = True
            elif self._closed.wait(self._grace_seconds()):
                break
            elif not self.saving and (self._held or self._handled_at < received_at - self._grace_seconds() - 1):
                self._give_up()
        os.close(self._reading)

    def _give_up(self) -> None:
        if not callable(self._previous):
            _die()
        self._overdue = True
        if self._held:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def close(self, *, forked: bool = False) -> None:
        if not self._active:
            return
        self._active = False
        if not _in_main_thread():  # which alone may set handlers; ours now passes the signal straight on
            return
        if self._is_installed:
            signal.signal(signal.SIGTERM, self._previous)
        if self._owns_wakeup and (other := signal.set_wakeup_fd(-1)) != self._writing:
            signal.set_wakeup_fd(other)
        os.close(self._writing)
        if forked:
            os.close(self._reading)
        else:
            self._closed.set()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _die() -> None:
    ctypes.CDLL(None).signal(signal.SIGTERM, None)  # the default action; Python would allow only the main thread
    os.kill(os.getpid(), signal.SIGTERM)
