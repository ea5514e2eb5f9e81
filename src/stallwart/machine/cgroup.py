"""The memory cgroup of this process, under version 1 or 2."""

from pathlib import Path

_NO_LIMIT = 1 << 60


def _memory_directories(root: Path) -> list[Path]:
    """Return the cgroup's directory and its ancestors, innermost first: a limit on any of them binds."""
    groups = dict(line.split(":", 2)[1:] for line in _read(root / "proc/self/cgroup").splitlines() if ":" in line)
    legacy = next((path for controllers, path in groups.items() if "memory" in controllers.split(",")), None)
    top = root / "sys/fs/cgroup" / ("" if legacy is None else "memory")
    directory = top / (groups.get("", "") if legacy is None else legacy).lstrip("/")
    # Inside a container the path is the host's, and only the top of the mount exists.
    return [path for path in (directory, *directory.parents) if path.is_relative_to(top) and path.is_dir()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(directory: Path, *names: str) -> int | None:
    texts = (_read(directory / name).strip() for name in names)
    return next((int(text) for text in texts if text.isdigit()), None)


def _counters(path: Path) -> dict[str, int]:
    pairs = (line.split() for line in _read(path).splitlines())
    return {pair[0]: int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdigit()}


def oom_kills(root: Path = Path("/")) -> int | None:
    """Return how many processes of this cgroup the OOM killer has ended, or None when that is not readable."""
    for directory in _memory_directories(root):
        counters = _counters(directory / "memory.events") or _counters(directory / "memory.oom_control")
        if "oom_kill" in counters:
            return counters["oom_kill"]
    return None


def memory_headroom(root: Path = Path("/")) -> int | None:
    """Return the bytes that can still be allocated under every limit, counting idle page cache as free."""
    rooms = []
    for directory in _memory_directories(root):
        limit = _number(directory, "memory.max", "memory.limit_in_bytes")
        if limit is not None and limit < _NO_LIMIT:
            statistics = _counters(directory / "memory.stat")
            idle_cache = statistics.get("total_inactive_file", statistics.get("inactive_file", 0))
            used = _number(directory, "memory.current", "memory.usage_in_bytes") or 0
            rooms.append(max(0, limit - used + idle_cache))
    return min(rooms, default=None)
