"""`stallwart attach`: looks at a job that we did not start, and leaves it running."""

import os
import stat
import threading
import time

import psutil

from stallwart.diagnose.job.frames import python_frames
from stallwart.diagnose.job.standstill import analyse
from stallwart.diagnosis import Diagnosis
from stallwart.errors import UserError
from stallwart.evidence.job import Frame, Look
from stallwart.evidence.machine import Machine
from stallwart.watch import procfs
from stallwart.watch.gpus import Telemetry
from stallwart.watch.history.visit import Visit
from stallwart.watch.incidents import complete, job_evidence
from stallwart.watch.observer import Observer
from stallwart.watch.ranks import is_launcher
from stallwart.watch.relay import KEPT_TAIL
from stallwart.watch.survey import Request, survey
from stallwart.watch.tree import Member, Tree

_MOST_READ_CLOSELY = 8
_LOOK_SECONDS = 0.4


def attach(pid: int, seconds: float, *, native: bool = False) -> Diagnosis:
    """Only `native` can disturb the job: it pauses the suspects to read their native frames."""
    _check_access(pid)
    tree = Tree(_top_of_job(pid))
    telemetry = Telemetry()
    threading.Thread(target=telemetry.follow, args=(0,), name="nvml", daemon=True).start()
    telemetry.note_pace(stalled_for=float("inf"))
    observer = Observer(tree, telemetry, None, procfs.descriptor_target(tree.root, 0))
    try:
        tree.refresh()
        telemetry.refresh(patience=3)
        observer.set_baseline()
        look = _watch(observer, seconds, native=native)
    finally:
        telemetry.close()
    if not any(process.threads for process in look.processes):
        raise UserError(f"process {pid} ended while it was being looked at", 1)
    members = tree.alive()
    job = job_evidence(observer, look, "attach", look.window)
    visit = Visit(members, observer)
    output = _recent_output(members)
    _, diagnosis = complete(job, output, lambda _: _snapshot(observer, members[0]), visit.add_evidence)
    visit.record(diagnosis)
    return diagnosis


def _watch(observer: Observer, seconds: float, *, native: bool) -> Look:
    """A healthy GPU loop is nearly always at the same line, so it takes many looks to see it move."""
    end = time.monotonic() + seconds
    places: dict[int, set[tuple[Frame, ...]]] = {}
    while not places or time.monotonic() < end:
        time.sleep(min(seconds, _LOOK_SECONDS))
        look = observer.look()
        for process in look.processes:
            stack = python_frames(process.threads[0].stack) if process.threads else []
            places.setdefault(process.pid, set()).update([tuple(stack)] if stack else [])
    earlier = analyse(look)
    suspects = [*map(earlier.focus, earlier.awaited), *earlier.subjects][:_MOST_READ_CLOSELY]
    look = observer.look(thorough={activity.process.pid for activity in suspects}, may_interrupt=native)
    for process in look.processes:
        if process.threads and len(places.get(process.pid, ())) > 1:
            process.threads[0].still_for, process.threads[0].same_line_only = 0, False
    return look


def _check_access(pid: int) -> None:
    found = procfs.stat(pid) if pid > 0 else None
    if found is None or found.dead:
        hint = "; give the pid of the launcher or of any rank, as `pgrep -af python` shows them"
        raise UserError(f"there is no running process {pid}{hint}")
    try:
        os.readlink(f"/proc/{pid}/exe")
    except PermissionError:
        raise UserError(
            f'process {pid} belongs to another user. Run: sudo env "PATH=$PATH" stallwart attach {pid}', 1
        ) from None
    except OSError:
        pass


def _top_of_job(pid: int) -> int:
    """One rank alone only shows that it waits. Climb to the process that started all of them."""
    top = pid = int(procfs.fields(f"/proc/{pid}/status").get("Tgid", pid))
    below = _member(pid)
    while below and (parent := _member(below.parent)):
        is_worker = below.python and parent.python and (below.command == parent.command or _is_started_worker(below))
        is_rank = any(below.variables.get(name) != parent.variables.get(name) for name in _RANK_VARIABLES)
        if not (is_worker or is_rank or is_launcher(parent) or (top == below.pid and _shares_rank(below, parent))):
            break
        top, below = parent.pid, parent
    return top


_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def _shares_rank(below: Member, parent: Member) -> bool:
    return "LOCAL_RANK" in parent.variables and below.variables.get("LOCAL_RANK") == parent.variables["LOCAL_RANK"]


def _is_started_worker(member: Member) -> bool:
    return any("multiprocessing.spawn" in word or "multiprocessing.forkserver" in word for word in member.command)


def _member(pid: int) -> Member | None:
    found = procfs.stat(pid) if pid > 1 else None
    if found is None:
        return None
    member = Member(pid, found.parent, found.name, found.started_at)
    member.read_identity()
    return member


def _recent_output(members: list[Member]) -> bytes:
    """Output that goes to a file can be read there; a terminal's or a pipe's cannot."""
    tails: dict[tuple[int, int], bytes] = {}
    for path in (f"/proc/{member.pid}/fd/{descriptor}" for member in members for descriptor in (1, 2)):
        try:
            found = os.stat(path)
            if stat.S_ISREG(found.st_mode) and (found.st_dev, found.st_ino) not in tails and len(tails) < 16:
                with open(path, "rb") as file:
                    file.seek(max(0, found.st_size - KEPT_TAIL))
                    tails[found.st_dev, found.st_ino] = file.read(KEPT_TAIL)
        except OSError:
            continue
    return b"\n".join(tails.values())


def _snapshot(observer: Observer, root: Member) -> Machine | None:
    try:
        environment = root.handle.environ() if root.handle else {}
    except psutil.Error:
        environment = {}
    environment |= observer.rank_environment()
    # No command: the job's interpreter is not ours to run, least of all under sudo.
    pids = {member.pid for member in observer.tree.everyone()}
    taken = survey(
        Request(environment=environment, command=[], own_pids=pids, uses_gpu=True, several_gpus=True, nvml_deadline=3)
    )
    return taken.machine() if taken else None
