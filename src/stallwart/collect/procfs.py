"""The parts of /proc that psutil does not read, or reads too slowly for every tick."""

import contextlib
import functools
import os
import time
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
_BOOTED_AT = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO
# By what a thread in them waits for: the numbers on x86_64, and on aarch64.
_CALLS = {
    "read": ((0, 17, 19, 45, 47), (63, 65, 67, 207, 212)),
    "write": ((1, 18, 20, 44, 46), (64, 66, 68, 206, 211)),
    "sync": ((74, 75), (82, 83)),
    "open": ((257,), (56,)),
    "lock_file": ((72, 73), (25, 32)),
    "poll": ((7, 271), (73,)),
    "select": ((23, 270), (72,)),
    "epoll": ((232, 281), (22,)),
    "sleep": ((34, 35, 230), (101, 115)),
    "connect": ((42,), (203,)),
    "accept": ((43, 288), (202, 242)),
    "wait": ((61, 247), (95, 260)),
    "futex": ((202,), (98,)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
_SYSCALLS = {} if _COLUMN is None else {number: name for name, row in _CALLS.items() for number in row[_COLUMN]}


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that matter here."""

    name: str
    state: str
    parent: int
    page_faults: int
    cpu_seconds: float
    children_cpu_seconds: float
    children_page_faults: int
    thread_count: int
    started_at: float
    wait_status: int | None

    @property
    def dead(self) -> bool:
        """A zombie with other threads still holds its memory and its GPU."""
        return self.state in "ZX" and self.thread_count <= 1


class Counters(NamedTuple):
    """A thread's running totals, in the order of `Usage`."""

    cpu_seconds: float = 0
    wakeups: int = 0
    page_faults: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    disk_bytes_read: int = 0
    queued_seconds: float = 0


class Syscall(NamedTuple):
    """The system call that a thread is blocked in."""

    name: str
    arguments: list[int]


def read(path: str) -> str:
    """Return a small file's text, or nothing when it is gone or forbidden."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 8192).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def stat(pid: int, tid: int | None = None) -> Stat | None:
    head, _, tail = read(f"/proc/{pid}/stat" if tid is None else f"/proc/{pid}/task/{tid}/stat").rpartition(") ")
    fields = tail.split()
    if len(fields) < 20:
        return None
    return Stat(
        name=head.partition("(")[2],
        state=fields[0],
        parent=int(fields[1]),
        page_faults=int(fields[7]) + int(fields[9]),
        cpu_seconds=(int(fields[11]) + int(fields[12])) / _TICKS,
        children_cpu_seconds=(int(fields[13]) + int(fields[14])) / _TICKS,
        children_page_faults=int(fields[8]),
        thread_count=int(fields[17]),
        started_at=_BOOTED_AT + int(fields[19]) / _TICKS,
        wait_status=int(fields[49]) if len(fields) > 49 else None,
    )


def fields(path: str) -> dict[str, str]:
    """Parse a file of "name: value" lines."""
    return {name: value.strip() for name, _, value in (line.partition(":") for line in read(path).splitlines())}


def own_memory(pid: int) -> int:
    """Return its bytes without those of mapped files, which the kernel can take back. gVisor tells only the sum."""
    status = fields(f"/proc/{pid}/status")
    names = ("RssAnon", "RssShmem", "VmSwap") if "RssAnon" in status else ("VmRSS",)
    return sum(int(status.get(name, "0").split()[0]) for name in names) << 10


def seconds_without_core(pid: int) -> float:
    """For how long its main thread has been ready to run and had to wait."""
    return int(next(iter(read(f"/proc/{pid}/schedstat").split()[1:]), 0)) / 1e9


def catches(pid: int, number: int) -> bool:
    """Say whether the process has a handler for this signal. Some sandboxes do not tell."""
    return bool(int(fields(f"/proc/{pid}/status").get("SigCgt", "-1"), 16) >> (number - 1) & 1)


def numbered_entries(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def thread_ids_outside(pid: int) -> dict[int, int]:
    """Return our ids of its threads by those that they have in its container. Empty if it is in none."""
    if len(fields(f"/proc/{pid}/status").get("NSpid", "").split()) < 2:
        return {}
    ids = (
        fields(f"/proc/{pid}/task/{tid}/status").get("NSpid", "").split()
        for tid in numbered_entries(f"/proc/{pid}/task")
    )
    return {int(each[-1]): int(each[0]) for each in ids if each}


def path_in(pid: int, path: str) -> str:
    """Return how we reach a file by the name that this process knows, which may be in a container."""
    with contextlib.suppress(OSError):
        if os.path.isabs(path) and os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            return f"/proc/{pid}/root{path}"
    return os.path.join(f"/proc/{pid}/cwd", path)


def bytes_written(pid: int) -> int:
    """By all its threads, and by the children that it has collected."""
    return int(fields(f"/proc/{pid}/io").get("wchar", 0))


def counters(pid: int, tid: int, thread: Stat) -> Counters:
    folder = f"/proc/{pid}/task/{tid}"
    scheduler = read(f"{folder}/schedstat").split()
    if scheduler and scheduler[0] != "0":  # nanoseconds, where stat has hundredths
        cpu_seconds, queued, wakeups = int(scheduler[0]) / 1e9, int(scheduler[1]) / 1e9, int(scheduler[2])
    else:
        cpu_seconds, queued = thread.cpu_seconds, 0
        wakeups = int(fields(f"{folder}/status").get("voluntary_ctxt_switches", 0))
    io = fields(f"{folder}/io")
    read_, written, from_disk = (int(io.get(name, 0)) for name in ("rchar", "wchar", "read_bytes"))
    return Counters(cpu_seconds, wakeups, thread.page_faults, read_, written, from_disk, queued)


@functools.cache
def counts_io_by_thread() -> bool:
    """Sandboxes such as gVisor, and kernels built without I/O accounting, do not."""
    return int(fields(f"/proc/{os.getpid()}/task/{os.getpid()}/io").get("rchar", 0)) > 0


def oom_kills() -> int | None:
    count = read("/proc/vmstat").partition("\noom_kill ")[2].partition("\n")[0]
    return int(count) if count.isdigit() else None


def syscall(pid: int, tid: int) -> Syscall | None:
    words = read(f"/proc/{pid}/task/{tid}/syscall").split()
    if len(words) < 7 or not words[0].isdigit() or int(words[0]) not in _SYSCALLS:
        return None
    return Syscall(_SYSCALLS[int(words[0])], [int(word, 16) for word in words[1:7]])


def descriptor_target(pid: int, descriptor: int) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}")
    except OSError:
        return None


def socket_inodes(pid: int) -> set[int]:
    targets = (descriptor_target(pid, descriptor) for descriptor in numbered_entries(f"/proc/{pid}/fd"))
    return {int(target[8:-1]) for target in targets if target and target.startswith("socket:[")}


def holds_gpu(pid: int) -> bool:
    """A GPU build of PyTorch loads the driver on import, so with it only a mapped device shows use."""
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            text = maps.read()
    except OSError:
        return False
    if b"/libtorch_cuda" in text or b"/libtorch_hip" in text:
        return any(device in text for device in (b"/dev/nvidia-uvm", b"/dev/dxg", b"/dev/kfd"))
    return b"/libcuda.so" in text or b"/libamdhip64.so" in text


def has_the_kernels_pids() -> bool:
    """Say whether pids mean here what they mean in the kernel's log. In most containers they do not."""
    return os.path.realpath("/proc/self/ns/pid").endswith(f"[{_FIRST_PID_NAMESPACE}]")
