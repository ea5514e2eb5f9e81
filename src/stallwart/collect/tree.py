"""Which processes belong to the job, and how each of them ended."""

import contextlib
import fcntl
import os
import re
import struct
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from stallwart.collect import procfs
from stallwart.collect.messages import ProbeReport
from stallwart.evidence.job import Ending
from stallwart.probe.variables import variables_of_interest

_PYTHON = re.compile(r"(python|pypy)[\d.]*[a-z]?( \(deleted\))?$")
_PIDFD_GET_INFO = 0xC040FF0B  # Linux 6.15 tells the exit status here even after the parent has collected it
_PIDFD_INFO_EXIT = 1 << 3
_DRIVER_CHECK_SECONDS = 10
_MOST_ENDED = 64
_MOST_ENDED_NOTABLE = 512


@dataclass
class TreeProcess:
    """A process of the job, alive or ended."""

    pid: int
    parent: int
    """The first one seen, even if that has ended since."""
    name: str
    started_at: float
    python: bool = False
    variables: dict[str, str] = field(default_factory=dict)
    command: list[str] = field(default_factory=list)
    report: ProbeReport | None = None
    ending: Ending | None = None
    stopped_by_us: bool = False
    settled: bool = False
    """It ended in an attempt that is over."""
    holds_gpu_driver: bool = False
    gpus: list[int] = field(default_factory=list)
    """The last known: NVML forgets a process when it ends."""
    _driver_checked_at: float = float("-inf")
    handle: psutil.Process | None = None
    """Refuses to signal another process that has been given the same pid."""

    def read_identity(self) -> None:
        with contextlib.suppress(psutil.Error, OSError):
            self.handle = self.handle or psutil.Process(self.pid)
            self.command = self.handle.cmdline()[:32] or self.command
            program = os.path.basename(os.readlink(f"/proc/{self.pid}/exe"))
            self.python = bool(_PYTHON.match(program)) or self.report is not None
            self.variables = variables_of_interest(self.handle.environ())

    def check_for_gpu_driver(self, *, at_once: bool = False) -> None:
        is_due = at_once or time.monotonic() - self._driver_checked_at > _DRIVER_CHECK_SECONDS
        if is_due and not self.holds_gpu_driver:
            self._driver_checked_at = time.monotonic()
            self.holds_gpu_driver = procfs.holds_gpu(self.pid)


class ProcessTree:
    """The descendants of `root` and, for a supervisor, the orphans that it adopts. Safe to use from several threads."""

    def __init__(self, root: int, *, adopts: Callable[[int], bool] | None = None) -> None:
        self.root = root
        self.lock = threading.RLock()
        self.on_new_member: Callable[[TreeProcess], None] = lambda _: None
        self.news = 0
        """Counts the events that could make a failure: a process has ended, or reported an error."""
        self._adopts = adopts
        self._dead_children: set[int] = set()
        self._alive: dict[int, TreeProcess] = {}
        self._ended: list[TreeProcess] = []
        self._strangers: set[tuple[str, int]] = set()
        if stat := procfs.stat(root):
            self._admit(root, stat)

    def alive(self) -> list[TreeProcess]:
        with self.lock:
            return list(self._alive.values())

    def alive_under(self, pids: set[int]) -> list[TreeProcess]:
        """Return those of these processes that are alive, and their descendants, orphaned or not."""
        with self.lock:
            pids = set(pids)
            for member in sorted(self.everyone(), key=lambda member: (member.started_at, member.pid)):
                pids |= {member.pid} if member.parent in pids else set()
            return [member for member in self._alive.values() if member.pid in pids]

    def dead_children(self) -> set[int]:
        """Return our own children that were zombies at the last scan."""
        return self._dead_children

    def everyone(self) -> list[TreeProcess]:
        with self.lock:
            return [*self._ended, *self._alive.values()]

    def refresh(self) -> None:
        with self.lock:
            for member in self.alive():
                stat = procfs.stat(member.pid)
                if stat is None or stat.dead or abs(stat.started_at - member.started_at) > 1e-3:
                    self.mark_ended(member)
                elif stat.name != member.name or time.time() - member.started_at < 3:  # it may have called exec
                    member.name = stat.name
                    member.read_identity()
            self._find_new_members()

    def _find_new_members(self) -> None:
        # A pid that is used again gets a new inode, so each stranger has to be read only once.
        with os.scandir("/proc") as entries:
            present = {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
        self._strangers &= present
        dead_children = set()
        for name, inode in present - self._strangers:
            if int(name) in self._alive or self.find(int(name)) or (stat := procfs.stat(int(name))) is None:
                continue
            # A child of ours may be between fork and exec, and a young or dead process about to be adopted.
            if stat.parent == os.getpid():
                dead_children |= {int(name)} if stat.dead else set()
            elif time.time() - stat.started_at > 2 and not stat.dead:
                self._strangers.add((name, inode))
        self._dead_children = dead_children

    def find(self, pid: int, depth: int = 0) -> TreeProcess | None:
        """Return the living member with this pid, admitting it if it is new."""
        with self.lock:
            if pid in self._alive:
                return self._alive[pid]
            stat = procfs.stat(pid) if pid > 1 and pid != os.getpid() and depth < 200 else None
            if stat is None or stat.dead:
                return None
            if stat.parent == os.getpid():
                belongs = self._adopts is not None and self._adopts(pid)
            else:
                belongs = self.find(stat.parent, depth + 1) is not None
            return self._admit(pid, stat) if belongs else None

    def _admit(self, pid: int, stat: procfs.Stat) -> TreeProcess:
        member = self._alive[pid] = TreeProcess(pid, stat.parent, stat.name, stat.started_at)
        member.read_identity()
        self.on_new_member(member)
        return member

    def recall(self, pid: int, parent: int, name: str, started_at: float, *, python: bool = True) -> TreeProcess | None:
        """Return a member that is known to have started, even if it ended before anyone looked."""
        with self.lock:
            if member := self.find(pid):
                return member
            stat = procfs.stat(pid)
            if stat and not stat.dead:
                return None  # alive but outside the tree: it only inherited our environment
            known = (old for old in reversed(self._ended) if old.pid == pid and old.started_at > started_at - 60)
            if (member := next(known, None)) is None:
                member = TreeProcess(pid, parent, name, started_at, python=python)
                self.mark_ended(member)
            return member

    def mark_ended(self, member: TreeProcess, pidfd: int | None = None) -> None:
        with self.lock:
            if member.ending is None:
                member.ending = Ending(time=time.time(), by_us=member.stopped_by_us)
                self._alive.pop(member.pid, None)
                self._ended.append(member)
                self._forget_old()
            if member.ending.status is None:
                member.ending.status = _exit_status(member, pidfd)
            self.news += 1

    def record_status(self, pid: int, status: int) -> None:
        """Take the exit status of a child that the supervisor has collected."""
        with self.lock:
            if member := next((member for member in reversed(self.everyone()) if member.pid == pid), None):
                self.mark_ended(member)
                assert member.ending
                member.ending.status = status

    def _forget_old(self) -> None:
        """A job may start millions of short processes; ranks and failures must outlast them."""
        if len(self._ended) > _MOST_ENDED + _MOST_ENDED_NOTABLE + 64:
            older = self._ended[:-_MOST_ENDED]
            notable = [member for member in older if member.report and member.report.notable]
            self._ended = notable[-_MOST_ENDED_NOTABLE:] + self._ended[-_MOST_ENDED:]


def _exit_status(member: TreeProcess, pidfd: int | None) -> int | None:
    """Only the parent is told how a process ended. Others can read it from the zombie, or from a new kernel."""
    stat = procfs.stat(member.pid)
    if stat and stat.dead and stat.wait_status is not None and abs(stat.started_at - member.started_at) < 1e-3:
        return os.waitstatus_to_exitcode(stat.wait_status)
    if pidfd is not None:
        with contextlib.suppress(OSError):
            info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("=Q56x", _PIDFD_INFO_EXIT))
            mask, status = struct.unpack("=Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
    return None
