"""Where state lives, and how files get there whole."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import platformdirs

from stallwart.shared_files import create_file

Result = TypeVar("Result")
_GLANCE_SECONDS = 0.05
_MOST_SECONDS_AT_WORK = 5.0


def state_home() -> Path:
    return Path(os.environ.get("STALLWART_HOME") or platformdirs.user_state_dir("stallwart")).absolute()


def write_whole(path: Path, data: bytes, *, durably: bool = False, private: bool = True) -> None:
    """Replace a file so that a reader, a full disk or a kill never leaves half of it.

    With `durably`, it also outlasts a machine that freezes or switches off. A file that is replaced keeps its
    permissions. A new one is for its owner alone, unless it is not `private`. A job's text must have passed
    `privacy.gate`, as it does in `terminal.console.to_json`.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device such as /dev/stdout must not be replaced
        return
    path = path.resolve()
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")  # pids repeat from host to host
    try:
        create_file(draft, data, private=private or path.exists())
        _copy_permissions(path, draft)
        if durably:
            sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durably:
        sync(path.parent)


def _copy_permissions(original: Path, draft: Path) -> None:
    with contextlib.suppress(OSError):  # there is no original, or the file system has no permissions
        status = original.stat()
        mode = stat.S_IMODE(status.st_mode)
        if status.st_gid != draft.stat().st_gid:
            try:
                os.chown(draft, -1, status.st_gid)
            except OSError:  # what one group might do is not for another
                mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        draft.chmod(mode)


def sync(path: Path) -> None:
    """Put a file, or the names in a folder, on the disk. Not every file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Errand(Generic[Result]):
    """A stalled file system blocks a call for good, so files are touched in a thread that can be left behind."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = work
        self._results: list[Result] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="errand", daemon=True)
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
        while not self.wait(_GLANCE_SECONDS):
            now = self._time_on_a_core()
            blocked_for += _GLANCE_SECONDS if now == before else 0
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
