"""Runs a receiver's program under a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import IO

from stallwart.terminal.text import duration

_LAST_WORDS = 2000


def python_running(module: str) -> list[str]:
    # With -c, the working directory would come first on the path.
    return [sys.executable, "-c", f"import sys; sys.path[0] or sys.path.pop(0); from {module} import main; main()"]


def feed(command: list[str], data: bytes, deadline: float, variables: Mapping[str, str]) -> tuple[int | None, str]:
    """Return the status and the last line of output, or None and why there is no status."""
    try:
        # No pipe: what the command leaves running must neither hold us up nor lose its output's reader.
        with _scratch_file() as output:
            child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **variables},
                start_new_session=True,
            )
            try:
                child.communicate(data, timeout=deadline)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()
                return None, f"it was stopped after {duration(deadline)}"
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS))
            return child.returncode, output.read(_LAST_WORDS).decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        return None, str(error)


def _scratch_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # a full disk may be the very incident
        return open(os.devnull, "r+b")
