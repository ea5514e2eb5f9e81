"""Collects what a job can run out of: shared memory, disk, locked memory and open files. Also stale build locks."""

import contextlib
import os
import re
import time
from collections.abc import Mapping

import psutil

from stallwart.evidence.machine import UNLIMITED, BuildLock, Machine, Space
from stallwart.machine.files import Files, whole_number

_NO_LIMIT = 1 << 62
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}
_MOUNT_TABLES = ("/proc/mounts", *(f"/proc/{pid}/{name}" for pid in ("self", 1) for name in ("mounts", "mountinfo")))


def read_limits(files: Files, machine: Machine) -> None:
    limits = files.text("/proc/self/limits") or ""
    soft = dict(re.findall(r"^Max (locked memory|open files) +(\w+)", limits, re.MULTILINE))
    values = {name: UNLIMITED if value == "unlimited" else whole_number(value) for name, value in soft.items()}
    machine.locked_memory_limit, machine.open_files_limit = values.get("locked memory"), values.get("open files")


def read_described_shared_memory(files: Files, machine: Machine) -> None:
    mounts = next(filter(None, map(files.text, _MOUNT_TABLES)), "")
    entries = [line for line in mounts.splitlines() if " /dev/shm " in line and "tmpfs" in line]
    if entries and (size := re.search(r"\bsize=(\d{1,15})([kmg]?)(?![^, ])", entries[-1].lower())):
        total = min(int(size[1]) << _UNITS[size[2]], _NO_LIMIT)
        machine.shared_memory = Space(path="/dev/shm", total=total) if total else None  # 0 stands for no limit


def read_live_space(machine: Machine, environment: Mapping[str, str]) -> None:
    machine.shared_memory = _space("/dev/shm")
    seen = set()
    for path in filter(None, (".", environment.get("TMPDIR") or "/tmp", environment.get("HOME"))):
        with contextlib.suppress(OSError):
            if (device := os.stat(path).st_dev) not in seen and (space := _space(os.path.abspath(path))):
                seen.add(device)
                machine.disks.append(space)


def _space(path: str) -> Space | None:
    try:
        status = os.statvfs(path)
    except OSError:
        return None
    if status.f_blocks == 0 or status.f_flag & os.ST_RDONLY:  # no figures, or nothing that a job could fill
        return None
    return Space(
        path=path,
        total=min(status.f_blocks * status.f_frsize, _NO_LIMIT),
        free=min(status.f_bavail * status.f_frsize, _NO_LIMIT),
        free_inodes=min(status.f_favail, _NO_LIMIT) if status.f_files else None,
    )


def read_build_locks(files: Files, machine: Machine, environment: Mapping[str, str], homes: list[str]) -> None:
    caches = [f"{home}/.cache" for home in homes]
    caches = [environment["XDG_CACHE_HOME"]] if environment.get("XDG_CACHE_HOME") else caches
    directories = [f"{cache}/torch_extensions" for cache in caches]
    directories = [environment["TORCH_EXTENSIONS_DIR"]] if environment.get("TORCH_EXTENSIONS_DIR") else directories
    paths = [
        path
        for directory in directories
        for pattern in ("*/lock", "*/*/lock")
        for path in files.glob(pattern, directory)
    ]
    open_files = _open_files() if paths and machine.origin == "live" else None
    locks = [
        BuildLock(
            path=path,
            age=max(0.0, time.time() - status.st_mtime),
            held=None if open_files is None else files.resolve(path) in open_files,
        )
        for path in paths
        if (status := files.status(path))
    ]
    machine.build_locks = locks if directories else None


def _open_files() -> set[str]:
    """PyTorch keeps a lock file open for as long as it builds."""
    processes = psutil.process_iter(["open_files"])
    return {file.path for process in processes for file in process.info["open_files"] or []}
