"""Reads a machine's files as if its root were a given directory: no link leads out, and no file can stall a read."""

import fnmatch
import os
import posixpath
import stat
from pathlib import Path

MOST_BYTES = 1 << 20
_MOST_LINKS = 40
_MOST_NAMES = 20_000
ROOT_VARIABLE = "STALLWART_MACHINE_ROOT"


class Files:
    """Reads files by the absolute paths that the machine itself would use. An unreadable one gives None or nothing."""

    def __init__(self, root: Path) -> None:
        self._prefix = str(root.resolve()).rstrip("/")

    def resolve(self, path: str) -> str | None:
        """Follow links the way that chroot would."""
        pending, done, links = path.split("/")[::-1], "", 0
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                done = done.rpartition("/")[0] if name == ".." else done
                continue
            step = f"{done}/{name}"
            try:
                if not stat.S_ISLNK(os.lstat(self._prefix + step).st_mode):
                    done = step
                    continue
                target = os.readlink(self._prefix + step)
            except (OSError, ValueError):
                return None
            links += 1
            # In a mounted host's /proc, `self` would be this very process.
            if links > _MOST_LINKS or (self._prefix and step == "/proc/self"):
                return None
            done = "" if target.startswith("/") else done
            pending += target.split("/")[::-1]
        return done or "/"

    def exists(self, path: str) -> bool:
        return self.resolve(path) is not None

    def _real(self, path: str) -> str:
        """Return the path that this process can open, or an empty one, on which every call fails."""
        resolved = self.resolve(path)
        return "" if resolved is None else self._prefix + resolved

    def status(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self._real(path))
        except OSError:
            return None

    def is_forbidden(self, path: str) -> bool:
        return self.exists(path) and not os.access(self._real(path), os.R_OK)

    def link_name(self, path: str) -> str | None:
        """Return the last part of a link's target, which an archive need not hold."""
        directory, name = posixpath.split(path)
        try:
            return posixpath.basename(os.readlink(f"{real}/{name}")) if (real := self._real(directory)) else None
        except OSError:
            return None

    def data(self, path: str, most: int = MOST_BYTES, *, from_end: bool = False) -> bytes | None:
        try:
            status = os.lstat(real := self._real(path))
            if not stat.S_ISREG(status.st_mode):  # merely opening a device can do something
                return None
            with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                if from_end and status.st_size > most:
                    file.seek(status.st_size - most)
                return file.read(most)
        except OSError:
            return None

    def text(self, path: str, most: int = MOST_BYTES) -> str | None:
        data = self.data(path, most)
        return None if data is None else data.decode(errors="replace")

    def line(self, path: str) -> str | None:
        """Return the value in a file of one line, as /sys has them."""
        return (self.text(path, 4096) or "").strip().partition("\n")[0] or None

    def number(self, path: str) -> int | None:
        return whole_number(self.line(path))

    def shows_every_process(self) -> bool:
        """Kernel threads show only in the host's pid namespace, which is the one of NVML's pids."""
        return self.line("/proc/2/comm") == "kthreadd"

    def names(self, folder: str) -> list[str]:
        try:
            with os.scandir(self._real(folder)) as entries:
                names = [entry.name for entry, _ in zip(entries, range(_MOST_NAMES), strict=False)]
        except OSError:
            return []
        return sorted(name for name in names if name.isprintable())

    def glob(self, pattern: str, under: str = "") -> list[str]:
        """Return the paths that match, where only `*` is special, and never in `under`."""
        paths = [under.rstrip("/")]
        for part in pattern.strip("/").split("/"):
            if "*" in part:
                paths = [f"{path}/{name}" for path in paths for name in fnmatch.filter(self.names(path), part)]
            else:
                paths = [f"{path}/{part}" for path in paths if self.exists(f"{path}/{part}")]
            del paths[_MOST_NAMES:]
        return paths


def whole_number(text: str | None) -> int | None:
    """Read a decimal or 0x number that JSON can hold."""
    try:
        number = int(text or "", 16 if text and text.startswith("0x") else 10)
    except ValueError:
        return None
    return number if abs(number) < 1 << 63 else None


def named_root() -> Path | None:
    """Return the directory that stands in for the live machine, if there is one."""
    return Path(os.environ[ROOT_VARIABLE]) if os.environ.get(ROOT_VARIABLE) else None
