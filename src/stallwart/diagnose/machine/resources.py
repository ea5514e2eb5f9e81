"""Rules for what a job can run out of, and for build locks that it would wait on for ever."""

import shlex
from collections.abc import Iterator

from stallwart.diagnose.machine.facts import ON_THE_MACHINE, how_to_include, listed
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import UNLIMITED, Machine
from stallwart.findings import Check, Finding
from stallwart.util.text import duration, size

LITTLE_SHARED_MEMORY = 256 << 20
LITTLE_DISK = 1 << 30
FEW_INODES = 1000
LITTLE_LOCKED_MEMORY = 1 << 30
USUAL_OPEN_FILES = 1024
LONGEST_BUILD = 3600
SHORT_BUILD = 600


def check_resources(machine: Machine) -> Iterator[Finding]:
    yield from (_shared_memory(machine), _locked_memory(machine), _open_files(machine), _disk(machine))
    if machine.build_locks is not None:
        yield _build_locks(machine)


def _to_allow(machine: Machine) -> str | None:
    return None if machine.origin == "live" else ON_THE_MACHINE


def _shared_memory(machine: Machine) -> Finding:
    check = Check("limits.shared_memory", "resource.shared_memory")
    space = machine.shared_memory
    if space is None:
        return check.unknown("The size of /dev/shm is not known.", how_to_include(machine, "/proc/mounts"))
    figures = size(space.total) + ("" if space.free is None else f", of which {size(space.free)} is free")
    if (space.total if space.free is None else space.free) >= LITTLE_SHARED_MEMORY:
        return check.ok(f"/dev/shm holds {figures}.")
    remedy = (
        "Start the container with `--shm-size=8g` or `--ipc=host`. In Kubernetes, mount an emptyDir with `medium: "
        "Memory` there. Outside a container, run `sudo mount -o remount,size=50% /dev/shm`."
    )
    if space.total >= LITTLE_SHARED_MEMORY:
        remedy = "See what fills it with `ls -lS /dev/shm`, and delete what ended jobs have left there."
    return check.warn(
        f"/dev/shm holds only {figures}.",
        why="DataLoader workers and NCCL pass data through it, and die of a bus error when it is full.",
        evidence=[Citation(source="/dev/shm", text=figures)],
        remedy=remedy,
    )


def _locked_memory(machine: Machine) -> Finding:
    check = Check("limits.locked_memory", "resource.limits")
    limit = machine.locked_memory_limit
    if limit is None:
        return check.unknown("The limit on locked memory is not known.", _to_allow(machine))
    if limit == UNLIMITED or limit >= LITTLE_LOCKED_MEMORY:
        return check.ok(f"Locked memory is {'unlimited' if limit == UNLIMITED else size(limit)}.")
    if not machine.rdma_devices or all(settings.switched_on("NCCL_IB_DISABLE") for settings in resolve(machine)):
        return check.ok(f"Locked memory is {size(limit)}. Only RDMA needs more, and none is in use.")
    return check.warn(
        f"Locked memory is limited to {size(limit)} on a machine with RDMA adapters.",
        why="NCCL then fails to register its buffers (`ibv_reg_mr`, `ibv_create_qp`).",
        evidence=[Citation(source="ulimit -l", text=size(limit))],
        remedy="Add `* - memlock unlimited` to /etc/security/limits.conf and log in again. For Docker, pass `--ulimit "
        "memlock=-1`. For Slurm, set `LimitMEMLOCK=infinity` in the slurmd service.",
    )


def _open_files(machine: Machine) -> Finding:
    check = Check("limits.open_files", "resource.limits")
    limit = machine.open_files_limit
    if limit is None:
        return check.unknown("The limit on open files is not known.", _to_allow(machine))
    summary = f"A process may open {'any number of' if limit == UNLIMITED else limit} files."
    if limit == UNLIMITED or limit > USUAL_OPEN_FILES:
        return check.ok(summary)
    return check.finding(
        "info" if limit == USUAL_OPEN_FILES else "warn",
        summary,
        why="Each tensor that a DataLoader worker shares takes one, so many workers can run out.",
        evidence=[Citation(source="ulimit -n", text=str(limit))],
        remedy="Run `ulimit -n 65536` before the job. For Docker, pass `--ulimit nofile=65536`.",
    )


def _disk(machine: Machine) -> Finding:
    check = Check("limits.disk", "resource.storage")
    if not machine.disks:
        return check.unknown("Free disk space is not known.", _to_allow(machine))
    short = [disk for disk in machine.disks if (disk.free or 0) < min(LITTLE_DISK, disk.total / 2)]
    crowded = [disk for disk in machine.disks if disk.free_inodes is not None and disk.free_inodes < FEW_INODES]
    full = {disk.path: f"{size(disk.free or 0)} free" for disk in short}
    full |= {disk.path: f"room for {disk.free_inodes} more files" for disk in crowded}
    if not full:
        return check.ok(f"Free: {listed(f'{size(disk.free or 0)} in {disk.path}' for disk in machine.disks)}.")
    return check.warn(
        f"{listed(f'{path} has only {room}' for path, room in full.items())}.",
        why="Checkpoints, caches and compiled kernels fail to be written, often hours into a job.",
        evidence=[Citation(source=path, text=room) for path, room in full.items()],
        remedy=f"Free some: `du -xh -d2 {shlex.quote(next(iter(full)))} | sort -h | tail` shows what takes it.",
    )


def _build_locks(machine: Machine) -> Finding:
    check = Check("build_locks", "code.deadlock")
    unheld = [lock for lock in machine.build_locks or [] if not lock.held]
    # With a shared home directory the build may be running on another machine, so a young lock is left alone.
    stale = [lock for lock in unheld if lock.age >= (LONGEST_BUILD if lock.held is None else SHORT_BUILD)]
    if not stale:
        return check.ok("No stale lock of a PyTorch extension build was found.")
    return check.warn(
        f"An interrupted PyTorch extension build left its lock behind: {listed(lock.path for lock in stale)}.",
        why="A job that loads that extension waits for the lock for ever, with no message.",
        evidence=[Citation(source=lock.path, text=f"{duration(lock.age)} old") for lock in stale],
        remedy=f"Run `rm {shlex.join(lock.path for lock in stale)}`.",
    )
