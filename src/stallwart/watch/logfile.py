"""Reads from the side a file that the job writes its output to, so that the job keeps the file itself."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator

_CHUNK = 1 << 20
_POLL_SECONDS = 0.2
_DRAIN_SECONDS = 2.0
_OUR_LINES = re.compile(rb"^stallwart: .*\n", re.MULTILINE)


class LogFile:
    """It begins where the job will: a file that is appended to holds the output of earlier runs."""

    def __init__(self, descriptor: int, keep: Callable[[bytes], None]) -> None:
        self.at_line_start = True
        self._keep = keep
        self._offset = os.fstat(descriptor).st_size
        self._file = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        self._reading = threading.Lock()
        self._wanted, self._closed = threading.Event(), threading.Event()
        self._waiting: list[threading.Event] = []

    def start(self) -> None:
        threading.Thread(target=self._follow, name="log file", daemon=True).start()

    def _follow(self) -> None:
        while not self._closed.is_set():
            self._wanted.wait(_POLL_SECONDS)
            self._wanted.clear()
            waiting = self._waiting[:]
            with self._reading, contextlib.suppress(OSError):
                self._read_to_the_end()
            for each in waiting:
                self._waiting.remove(each)
                each.set()
        os.close(self._file)

    def _read_to_the_end(self) -> None:
        data = os.pread(self._file, _CHUNK, self._offset)
        if not data and os.fstat(self._file).st_size < self._offset:  # it was emptied, as by a log's rotation
            data = os.pread(self._file, _CHUNK, 0)
            self._offset = 0
        while data:
            self._offset += len(data)
            self.at_line_start = data.endswith(b"\n")
            if theirs := _OUR_LINES.sub(b"", data) if b"stallwart: " in data else data:
                self._keep(theirs)
            data = os.pread(self._file, _CHUNK, self._offset) if len(data) == _CHUNK else b""

    def drain(self) -> None:
        """The thread does the reading, since a stalled file system would hold the caller for good."""
        self._waiting.append(done := threading.Event())
        self._wanted.set()
        done.wait(0 if self._closed.is_set() else _DRAIN_SECONDS)

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """What is written meanwhile is ours, and neither progress nor evidence."""
        is_held = self._reading.acquire(timeout=_DRAIN_SECONDS)
        try:
            yield
        finally:
            if is_held:
                with contextlib.suppress(OSError):
                    self._offset = os.fstat(self._file).st_size
                self._reading.release()

    def close(self) -> None:
        self.drain()
        self._closed.set()
