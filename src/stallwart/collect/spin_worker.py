"""Prints the libraries that a spinning thread runs in. Usage: python -I -S spin_worker.py PID TID

py-spy would stop every thread, which cuts a blocked write short and makes some waits fail. This stops one thread for
microseconds, and only while that neither sleeps nor moves data, so that to the job it is like being scheduled out.
"""

import ctypes
import os
import sys
import time

_SAMPLES, _INTERVAL = 8, 0.003
_SEIZE, _INTERRUPT, _GETREGSET, _DETACH = 0x4206, 0x4207, 0x4204, 17
_ALL_CHILDREN = 0x40000000
_REGISTERS = {"x86_64": ([16], 19), "aarch64": ([32, 30], 31)}
"""The numbers of those that point to code, and of the stack pointer."""
_STACK_BYTES = 512
_SYSTEM_LIBRARIES = ("libc.so", "libc-", "libpthread", "librt", "libstdc++", "[vdso]")
_LIBC = ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, tid: int, address: int = 0, data: int = 0) -> None:
    if _LIBC.ptrace(request, tid, ctypes.c_void_p(address), ctypes.c_void_p(data)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _lines(path: str) -> list[str]:
    with open(path, errors="replace") as file:
        return file.readlines()


def _calls_so_far(folder: str) -> list[str] | None:
    """Return counters that any sleep, read or write would move, or None if the thread is not running."""
    status = _lines(f"{folder}/status")
    moved = _lines(f"{folder}/io")[:4] if os.path.exists(f"{folder}/io") else []
    is_running = any(line.startswith("State:\tR") for line in status)
    return [*(line for line in status if line.startswith("voluntary")), *moved] if is_running else None


def _code_addresses(pid: int, tid: int) -> list[int]:
    """Return where the thread is and then the top of its stack, which holds the addresses of its nearest callers."""
    registers = (ctypes.c_ulong * 64)()
    vector = (ctypes.c_ulong * 2)(ctypes.addressof(registers), ctypes.sizeof(registers))
    code, stack_pointer = _REGISTERS[os.uname().machine]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        _ptrace(_SEIZE, tid)
        _ptrace(_INTERRUPT, tid)
        status = os.waitpid(tid, _ALL_CHILDREN)[1]
        signal = 0 if status >> 16 else os.WSTOPSIG(status)  # one that was on its way must still arrive
        try:
            _ptrace(_GETREGSET, tid, 1, ctypes.addressof(vector))
            stack = os.pread(memory.fileno(), _STACK_BYTES, registers[stack_pointer])
        finally:
            _ptrace(_DETACH, tid, 0, signal)
    return [*(registers[number] for number in code), *memoryview(stack).cast("Q")]


def _libraries(pid: int) -> list[tuple[range, str]]:
    """A spin is mostly in a system call or a clock, so it is whoever called those that matters."""
    found = []
    for span, rights, *_, path in (line.split(maxsplit=5) for line in _lines(f"/proc/{pid}/maps")):
        name = os.path.basename(path.strip())
        if "x" in rights and not name.startswith(_SYSTEM_LIBRARIES):
            found.append((range(*(int(each, 16) for each in span.split("-"))), name))
    return found


def main(pid: int, tid: int) -> None:
    folder, libraries = f"/proc/{pid}/task/{tid}", _libraries(pid)
    for _ in range(_SAMPLES):
        time.sleep(_INTERVAL)  # our own last stop has counted as a sleep by then
        before = _calls_so_far(folder)
        time.sleep(_INTERVAL)
        if before is not None and before == _calls_so_far(folder):
            addresses = _code_addresses(pid, tid)
            print(next((name for address in addresses for span, name in libraries if address in span), ""))


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), int(sys.argv[2]))
    except PermissionError:
        sys.exit(13)
