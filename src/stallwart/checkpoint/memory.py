"""Allocates shared memory for a snapshot, or a file when there is too little."""

import contextlib
import ctypes
import errno
import mmap
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from stallwart.checkpoint.errors import Warnings, size
from stallwart.machine import cgroup

SHARED_MEMORY = "/dev/shm"
_SHARE_OF_FREE = 0.5
"""DataLoader workers and NCCL need /dev/shm too, and the job needs its memory."""
_TOUCH_BYTES = 64 << 20
_PORTABLE = 1

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Buffer:
    """Holds one snapshot in an unnamed mapped file. Python's `mmap` keeps a descriptor that forks cannot close."""

    def __init__(self, length: int, folder: Path, gpu: Any, warnings: Warnings) -> None:
        self.length = length = -(-length // mmap.PAGESIZE) * mmap.PAGESIZE
        self.descriptor, in_memory = _reserve(length, folder, warnings)
        self._address = _libc.mmap(None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.descriptor, 0)
        if self._address == ctypes.c_void_p(-1).value:
            os.close(self.descriptor)
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _libc.madvise(self._address, length, mmap.MADV_DONTFORK)
        content = (ctypes.c_ubyte * length).from_address(self._address)
        self.view = memoryview(content).cast("B")
        self._bytes = torch.frombuffer(content, dtype=torch.uint8)
        self._tensors: dict[tuple[int, Any, Any], Any] = {}
        if in_memory:
            self._touch()
        self._pinned = gpu is not None and in_memory and self._pin(gpu, warnings)

    def _touch(self) -> None:
        """Take the page faults now, on several cores."""
        with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
            for start in range(0, self.length, _TOUCH_BYTES):
                pool.submit(ctypes.memset, self._address + start, 0, min(_TOUCH_BYTES, self.length - start))

    def _pin(self, gpu: Any, warnings: Warnings) -> bool:
        with torch.cuda.device(gpu):
            error = int(torch.cuda.cudart().cudaHostRegister(self._address, self.length, _PORTABLE))
            if error:
                with contextlib.suppress(RuntimeError):  # CUDA would report the error at the job's next kernel
                    torch.ones(1, device=gpu)
                warnings.warn("pin", f"{size(self.length)} cannot be pinned (CUDA error {error}); snapshots are slower")
        return not error

    def tensor_at(self, start: int, like: Any) -> Any:
        key = (start, like.dtype, like.shape)
        if (tensor := self._tensors.get(key)) is None:
            if len(self._tensors) > 1 << 17:  # a state that keeps changing its layout
                self._tensors.clear()
            tensor = self._tensors[key] = self._bytes[start : start + like.nbytes].view(like.dtype).view(like.shape)
        return tensor

    def close(self, *, forked: bool = False) -> None:
        os.close(self.descriptor)
        if forked:
            return
        self._tensors.clear()
        # In a dead CUDA context this fails, and the memory goes with the process.
        if not self._pinned or not int(torch.cuda.cudart().cudaHostUnregister(self._address)):
            _libc.munmap(self._address, self.length)


def _reserve(length: int, folder: Path, warnings: Warnings) -> tuple[int, bool]:
    """Return a file whose every page exists, since a write to a missing one is a SIGBUS, and whether it is in RAM."""
    if not has_room_for(length):
        warnings.warn(
            "memory",
            f"{size(_free_memory())} of free memory is too little for a snapshot of {size(length)}; "
            f"it is kept in a file in {folder} instead, which is slower",
        )
        return _allocate(_nameless_file(folder), length), False
    try:
        space = os.statvfs(SHARED_MEMORY)
        if length <= _SHARE_OF_FREE * space.f_bavail * space.f_frsize:
            return _allocate(_nameless_file(SHARED_MEMORY), length), True
        problem = f"has {size(space.f_bavail * space.f_frsize)} free, too little for snapshots of {size(length)}"
    except OSError as error:
        problem = f"cannot be used ({error.strerror})"
    # Some builds of Python lack os.memfd_create.
    descriptor = _libc.memfd_create(b"stallwart-snapshot", 1) if hasattr(_libc, "memfd_create") else -1
    where = "anonymous shared memory, which is as fast" if descriptor >= 0 else f"a file in {folder}, which is slower"
    warnings.warn("shm", f"{SHARED_MEMORY} {problem}; using {where}")
    return _allocate(descriptor if descriptor >= 0 else _nameless_file(folder), length), descriptor >= 0


def _nameless_file(folder: Path | str) -> int:
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.dup(file.fileno())


def _allocate(descriptor: int, length: int) -> int:
    try:
        os.posix_fallocate(descriptor, 0, length)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            os.close(descriptor)
            raise
        os.ftruncate(descriptor, length)
    return descriptor


def has_room_for(length: int) -> bool:
    return length <= _SHARE_OF_FREE * _free_memory()


def _free_memory() -> int:
    available = None
    with contextlib.suppress(OSError):
        available = re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())
    limits = (cgroup.memory_headroom(), int(available[1]) << 10 if available else None)
    return min((limit for limit in limits if limit is not None), default=1 << 62)
