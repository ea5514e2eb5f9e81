"""Names a process so that another can tell whether it still runs, also when many hosts share the files."""

import os
from pathlib import Path


def own_mark() -> str:
    return f"{_place()} {os.getpid()} {_started(os.getpid())}"


def is_alive(mark: str) -> bool | None:
    """Return None for a process of another host, container or boot."""
    words = mark.split()
    if len(words) != 3 or not words[1].isdecimal() or words[0] != _place() or "?" in words:
        return None
    return _started(int(words[1])) == words[2]


def _place() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return "?"


def _started(pid: int) -> str:
    """A pid is used again, but not with the same time of start."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return "?" if fields[0] in (b"Z", b"X") else fields[19].decode()
    except (OSError, IndexError):
        return "?"
