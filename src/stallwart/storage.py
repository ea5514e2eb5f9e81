"""Where state lives, and how files get there whole."""

import errno
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

Result = TypeVar("Result")


def state_home() -> Path:
    return Path(os.environ.get("STALLWART_HOME") or platformdirs.user_state_dir("stallwart")).absolute()


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file so that a reader, a full disk or a kill never leaves half of it."""
    if path.exists() and not path.is_file():
        path.write_bytes(data)  # a pipe or a device such as /dev/stdout must not be replaced
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def within_deadline(work: Callable[[], Result], seconds: float = 10) -> Result:
    """Do I/O that a stalled mount could block for ever, and raise TimeoutError, an OSError, if it does."""
    results: list[Result] = []
    errors: list[Exception] = []

    def attempt() -> None:
        try:
            results.append(work())
        except Exception as error:  # noqa: BLE001 - it is raised again in the caller's thread
            errors.append(error)

    thread = threading.Thread(target=attempt, name="storage", daemon=True)
    thread.start()
    thread.join(seconds)
    if not results:
        raise errors[0] if errors else TimeoutError(errno.ETIMEDOUT, "the file system does not answer")
    return results[0]
