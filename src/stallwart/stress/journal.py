"""Notes on disk which phase is running: a machine that freezes or switches off leaves no other result."""

import contextlib
import socket
import time
from pathlib import Path

import msgspec

from stallwart.evidence.stress import UnfinishedRun
from stallwart.storage import state_home, sync, write_whole

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Entry(msgspec.Struct):
    schema: int
    boot: str
    run: UnfinishedRun


class Journal:
    """A journal that cannot be read or written is no reason not to test."""

    def __init__(self) -> None:
        self._path = state_home() / "stress" / f"running-on-{socket.gethostname()}.json"

    def unfinished_run(self) -> UnfinishedRun | None:
        """Return the run that the machine's last restart cut off. One that was merely killed does not count."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            entry = msgspec.json.decode(self._path.read_bytes(), type=_Entry)
            if entry.schema == 1 and entry.boot != _BOOT_ID.read_text():
                return entry.run
        return None

    def begin(self, phase: str) -> None:
        with contextlib.suppress(OSError):
            entry = _Entry(1, _BOOT_ID.read_text(), UnfinishedRun(phase=phase, phase_began_at=time.time()))
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self._path, msgspec.json.encode(entry), durably=True)

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
            sync(self._path.parent)
