"""Child processes under a deadline. None outlives the command, whichever thread has started it."""

import atexit
import contextlib
import errno
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import IO, Any, TypeAlias, cast

Helper: TypeAlias = "subprocess.Popen[bytes]"

_DYING_SECONDS = 0.2
"""How long to wait for a killed child. One that is stuck in the driver never ends."""

_running: set[Helper] = set()
_starting: set[int] = set()
"""The threads inside `start_helper`. No lock is held there, since a start can hang on a stalled mount."""
_leaving = threading.Event()


def start_helper(command: Sequence[str], **options: Any) -> Helper:
    """Like Popen, in a session of its own: out of the way of Ctrl-C and Ctrl-Z."""
    _starting.add(thread := threading.get_ident())
    try:
        if _leaving.is_set():
            raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))
        _running.difference_update([helper for helper in list(_running) if helper.returncode is not None])
        helper = subprocess.Popen(command, start_new_session=True, **options)
        _running.add(helper)
        return helper
    finally:
        _starting.discard(thread)


def run_helper(
    command: Sequence[str], deadline: float, data: bytes | None = None, **options: Any
) -> "subprocess.CompletedProcess[bytes]":
    """Like `subprocess.run`, with the output captured unless `options` say otherwise, and `data` as the input.

    Raises OSError or, having killed it, TimeoutExpired. `subprocess.run` would then wait for one that cannot die.
    """
    streams = {"stdin": subprocess.DEVNULL if data is None else subprocess.PIPE}
    helper = start_helper(command, **{**streams, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options})
    try:
        output, errors = helper.communicate(data, timeout=deadline)
    finally:
        end_helper(helper)
    return subprocess.CompletedProcess(command, helper.returncode, output, errors)


def python_running(module: str) -> list[str]:
    """Return the command that calls a module's `main` in our own Python."""
    # With -c, the working directory would come first on the path.
    return [sys.executable, "-c", f"import sys; sys.path[0] or sys.path.pop(0); from {module} import main; main()"]


class LineWorker:
    """A helper that stays, takes its requests on `stdin`, and reports in lines."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.process = start_helper(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)
        self.stdin, self._stdout = cast(IO[bytes], self.process.stdin), cast(IO[bytes], self.process.stdout)
        self._unread = b""
        os.set_blocking(self._stdout.fileno(), False)

    def read_lines(self, seconds: float = 0) -> list[bytes]:
        """Return the whole lines that have come, waiting so long for the first. Raises EOFError after the last."""
        end = time.monotonic() + seconds
        while b"\n" not in self._unread:
            if data := self._stdout.read():
                self._unread += data
            elif data is not None:
                raise EOFError
            elif (left := end - time.monotonic()) <= 0 or not select.select([self._stdout], [], [], left)[0]:
                return []
        *lines, self._unread = self._unread.split(b"\n")
        return lines


def end_helper(helper: Helper) -> None:
    """Kill it and its descendants, also those that have left its process group."""
    if helper.poll() is None:
        import psutil

        family = []
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(helper.pid).children(recursive=True)
        helper.kill()
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.wait(_DYING_SECONDS)
    _running.discard(helper)


def kill_group(helper: Helper) -> None:
    """Kill its process group, without waiting."""
    if helper.returncode is None:  # or the number may be another's by now
        with contextlib.suppress(ProcessLookupError):
            os.killpg(helper.pid, signal.SIGKILL)


def end_groups(helpers: Collection[Helper], seconds: float) -> bool:
    """Kill their process groups, close their pipes, and say whether all have ended within that time."""
    for helper in helpers:
        kill_group(helper)
    end = time.monotonic() + seconds
    for helper in helpers:
        with contextlib.suppress(subprocess.TimeoutExpired):
            helper.wait(max(0, end - time.monotonic()))
        close_pipes(helper)
        _running.discard(helper)
    return all(helper.returncode is not None for helper in helpers)


def close_pipes(helper: Helper) -> None:
    for pipe in filter(None, (helper.stdin, helper.stdout)):
        pipe.close()


@atexit.register
def _end_all() -> None:
    _leaving.set()
    end = time.monotonic() + _DYING_SECONDS
    while _starting and time.monotonic() < end:
        time.sleep(0.002)
    for helper in list(_running):
        end_helper(helper)


def end_with_reader(descriptor: int) -> None:
    """In a child: exit as soon as nobody reads this pipe, whatever the other threads are stuck in."""

    def wait() -> None:
        poller = select.poll()
        poller.register(descriptor, 0)  # a pipe without a reader is an error, which is always reported
        poller.poll()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
