"""Locks in a checkpoint directory. The kernel drops them with their holders, so none is ever stale."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

JOB = ".job.lock"
"""Held by the first rank of the job that uses the directory."""
WRITERS = ".writers.lock"
"""Shared by all who may still write a snapshot of that job, even after its death."""
COMMIT = ".commit.lock"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class Lock:
    """A file lock. Where locks are unsupported or the disk is full, it is always granted and `works` is false."""

    def __init__(self, path: Path) -> None:
        self.works = True
        try:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            self.descriptor, self.works = os.open(os.devnull, os.O_RDWR), False

    def take(self, *, shared: bool = False, wait: bool = False) -> bool:
        mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
        try:
            if self.works:
                fcntl.flock(self.descriptor, mode)
        except BlockingIOError:
            return False
        except OSError:
            self.works = False
        return True

    def close(self) -> None:
        os.close(self.descriptor)


@contextlib.contextmanager
def holding(path: Path, *, shared: bool = False) -> Iterator[None]:
    with contextlib.closing(Lock(path)) as lock:
        lock.take(shared=shared, wait=True)
        yield
