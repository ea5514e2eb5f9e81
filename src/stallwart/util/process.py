"""Child processes under a deadline. None outlives the command, whichever thread has started it."""

import atexit
import contextlib
import errno
import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

_DYING_SECONDS = 0.2
"""One that is stuck in the driver cannot be waited for."""

_running: "set[subprocess.Popen[bytes]]" = set()
_starting = threading.Lock()
_leaving = threading.Event()


def start_helper(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Like Popen, in a session of its own: out of the way of Ctrl-C and Ctrl-Z."""
    with _starting:
        if _leaving.is_set():
            raise OSError(errno.ECANCELED, os.strerror(errno.ECANCELED))
        _running.difference_update([helper for helper in list(_running) if helper.returncode is not None])
        helper = subprocess.Popen(command, start_new_session=True, **options)
        _running.add(helper)
        return helper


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


def end_helper(helper: "subprocess.Popen[bytes]") -> None:
    """Kill it, and whatever it has started."""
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


@atexit.register
def _end_all() -> None:
    _leaving.set()
    if _starting.acquire(timeout=_DYING_SECONDS):  # a start may hang on a stalled mount
        _starting.release()
    for helper in list(_running):
        end_helper(helper)


def end_with_reader(descriptor: int) -> None:
    def wait() -> None:
        poller = select.poll()
        poller.register(descriptor, 0)  # a pipe without a reader is an error, which is always reported
        poller.poll()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
