"""Lets one process at a time use the database. SQLite's own locks reach no other host on a `nolock` mount."""

import contextlib
import errno
import os
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from stallwart.history.liveness import is_alive, own_mark

_ABANDONED_SECONDS = 60.0
_UNSIGNED_SECONDS = 5.0


@contextlib.contextmanager
def locked(path: Path, patience: float) -> Iterator[bool]:
    """Hold the lock, and say whether the file system has locks for SQLite too. Raises OSError, or TimeoutError."""
    descriptor = _create(path, patience)
    mark = own_mark().encode()
    try:
        try:
            os.write(descriptor, mark)
            has_locks = _has_locks(descriptor)
        finally:
            os.close(descriptor)
        yield has_locks
    finally:
        with contextlib.suppress(OSError):
            if path.read_bytes() in (mark, b""):  # or it was taken from us while we were suspended
                path.unlink()


def _create(path: Path, patience: float) -> int:
    end = time.monotonic() + patience
    while True:
        try:
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            if _break_if_abandoned(path):
                continue
            if time.monotonic() > end:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock") from None
            time.sleep(random.uniform(0.002, 0.03))


def _break_if_abandoned(path: Path) -> bool:
    try:
        mark, age = path.read_bytes(), time.time() - path.stat().st_mtime
        too_old = abs(age) > (_ABANDONED_SECONDS if mark else _UNSIGNED_SECONDS)
        if (too_old or is_alive(mark.decode(errors="replace")) is False) and path.read_bytes() == mark:
            path.unlink()
            return True
    except FileNotFoundError:
        pass
    return False


def _has_locks(descriptor: int) -> bool:
    """Lustre without `flock` has none, nor has NFS without its lock daemon."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
