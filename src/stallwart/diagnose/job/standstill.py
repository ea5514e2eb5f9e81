"""Follows the waits from the ranks to whoever they end at, and says whether anyone there works."""

import functools
from dataclasses import dataclass, field

from msgspec import structs

from stallwart.diagnose.job.activity import Activity, activity_of
from stallwart.diagnose.job.collectives import Call, Mismatch, World
from stallwart.diagnose.job.remote import Remote, RemoteProcess
from stallwart.diagnose.job.waits import FOR_OTHER_NODES, wait_of
from stallwart.evidence.job import Look, Process, Thread
from stallwart.evidence.nodes import Nodes, Sight

# Threads that libraries leave about, and that never release anyone.
_BYSTANDERS = ("tqdm/_monitor.py", "multiprocessing/queues.py", "_utils/pin_memory.py", "checkpoint/sigterm.py")
RENDEZVOUS = "the launcher's rendezvous"
UNSEEN_RANKS = "some ranks of the job are not among these processes"


@dataclass
class Standstill:
    look: Look
    activities: dict[int, Activity]
    subjects: list[Activity]
    """The processes whose progress is the job's: its ranks, else whatever trains, else the command itself."""
    calls: dict[int, list[Call]] = field(default_factory=dict)
    awaited: list[Activity] = field(default_factory=list)
    """The subjects that the others wait for, the most suspect first."""
    workers: list[tuple[Activity, str]] = field(default_factory=list)
    """Who works, and at what, of those who are or may be waited for."""
    excuse: str | None = None
    """Why the job may stand still for as long as it likes."""
    out_of_sight: str | None = None
    """Whom it may be waiting for that cannot be seen from here."""
    unseen_ranks: list[int] = field(default_factory=list)
    mismatch: Mismatch | None = None
    departed: list[Process] = field(default_factory=list)
    waits_for_anyone: bool = False
    """Someone is in a wait that any process could end."""
    delegated: str | None = None
    """The part of `out_of_sight` that other supervisors cannot see either."""
    at_rendezvous: bool = False
    nodes: Nodes | None = None
    """With these, the look and everything else here is of the whole job."""

    @property
    def working(self) -> bool:
        return bool(self.workers) or self.look.unattributed_output

    @property
    def proven_dead(self) -> bool:
        return bool(self.departed or (self.mismatch and self.mismatch.proven)) and not self.excuse

    def children(self, parent: Activity) -> list[Activity]:
        return list(self._by_parent.get(parent.process.pid, ()))

    @functools.cached_property
    def _by_parent(self) -> dict[int, list[Activity]]:
        found: dict[int, list[Activity]] = {}
        for activity in self.activities.values():
            found.setdefault(activity.process.parent, []).append(activity)
        return found

    def descendants(self, parent: Activity) -> list[Activity]:
        found = self.children(parent)
        for child in found:
            found += [each for each in self.children(child) if each not in found and each is not parent]
        return found

    def focus(self, activity: Activity) -> Activity:
        """Return the process in which this one is really held up: a loader's worker or a child, else itself."""
        for _ in range(len(self.activities)):
            children = [child for child in self.children(activity) if not _is_idle_helper(child)]
            if activity.wait.kind == "loader":
                children = [child for child in children if is_loader_worker(child) or not child.main.stack]
            if activity.wait.kind not in ("loader", "child", "pipe") or activity.light_work or not children:
                break
            activity = max(children, key=lambda c: (bool(c.light_work), c.process.python, c.process.started_at))
        return activity


def analyse(look: Look, nodes: Nodes | None = None) -> Standstill:
    alive = [process for process in look.processes if process.ending is None and process.threads]
    activities = {process.pid: activity_of(process, look) for process in alive}
    standstill = Standstill(look, activities, _subjects(list(activities.values()), look.root))
    _note_rendezvous(standstill)
    sights = _add_other_nodes(standstill, nodes) if nodes else []
    _compare_ranks(standstill)
    _find_awaited(standstill)
    _find_workers(standstill, sights)
    _find_excuse(standstill, sights)
    return standstill


def _note_rendezvous(standstill: Standstill) -> None:
    """A launcher asks its store for the other nodes again and again, which is no work."""
    if any(subject.process.rank is not None for subject in standstill.subjects):
        return
    for launcher in (each for each in standstill.activities.values() if each.wait.text == FOR_OTHER_NODES):
        launcher.work = launcher.light_work = launcher.side_work = None
        standstill.at_rendezvous = True


def _add_other_nodes(standstill: Standstill, nodes: Nodes) -> list[Sight]:
    look = standstill.look
    newest_first = sorted(look.processes, key=lambda process: -process.started_at)
    remote = Remote(nodes.members, next((each.world for each in newest_first if each.rank is not None), ""))
    standstill.nodes, standstill.look = nodes, structs.replace(look, processes=[*look.processes, *remote.processes])
    standstill.activities |= remote.activities
    joining = [each.process for each in standstill.subjects if standstill.at_rendezvous]
    joining += [p for p in remote.processes if p.node.sight and p.node.sight.at_rendezvous and not p.ending]
    standstill.calls |= {process.pid: [Call(process, RENDEZVOUS, [])] for process in joining}
    standstill.subjects += remote.activities.values()
    standstill.subjects.sort(key=lambda subject: subject.process.rank or 0)
    return remote.sights


def _compare_ranks(standstill: Standstill) -> None:
    activities = standstill.activities
    ranked = [process for process in standstill.look.processes if process.rank is not None]
    names = dict.fromkeys(process.world for process in ranked if process.pid in activities)
    for world in (World(_same_attempt([p for p in ranked if p.world == name]), activities) for name in names):
        standstill.calls |= world.calls
        standstill.unseen_ranks += world.unseen
        if len(names) == 1 or world.calls.keys() == {process.pid for process in world.alive}:
            standstill.mismatch = standstill.mismatch or world.mismatch()
            standstill.departed += world.departed()


def _same_attempt(ranks: list[Process]) -> list[Process]:
    """Leave out the ranks of an earlier attempt, which ended before any living one began."""
    began = min(process.started_at for process in ranks if process.ending is None)
    return [process for process in ranks if process.ending is None or process.ending.time > began]


def _subjects(activities: list[Activity], root: int) -> list[Activity]:
    ranks = sorted((each for each in activities if each.process.rank is not None), key=lambda a: a.process.rank or 0)
    trainers = [each for each in activities if each.process.steps]
    pids = {each.process.pid for each in activities}
    tops = [each for each in activities if each.process.pid == root] or [
        each for each in activities if each.process.parent not in pids and not _is_idle_helper(each)
    ]
    return ranks or trainers or tops


def _find_awaited(standstill: Standstill) -> None:
    lists = {id(call.late): call.late for calls in standstill.calls.values() for call in calls}
    late = {peer.pid for peers in lists.values() for peer in peers}
    free = [subject for subject in standstill.subjects if subject.process.pid not in standstill.calls]

    def suspicion(subject: Activity) -> tuple[bool, ...]:
        kind = subject.wait.kind
        done = subject.process.finished or kind == "leaving"
        return (subject.process.pid in late, kind == "stopped", not done, kind != "gpu", kind != "shared_lock")

    free.sort(key=suspicion, reverse=True)
    most = suspicion(free[0]) if free else None
    standstill.awaited = [subject for subject in free if suspicion(subject) == most]


def _find_workers(standstill: Standstill, sights: list[Sight]) -> None:
    found: dict[int, tuple[Activity, str]] = {}

    def note(activity: Activity, work: str | None) -> None:
        if work:
            found.setdefault(activity.process.pid, (activity, work))

    waits_for_anyone = any(sight.waits_for_anyone for sight in sights)
    reached = [subject for subject in standstill.subjects if subject.process.pid not in standstill.calls]
    for activity in reached:
        gpu = "computing on the GPU" if activity.gpu_work else None
        note(activity, activity.light_work or activity.side_work or gpu)
        if _waits_for_children(activity):
            reached += [child for child in standstill.children(activity) if child not in reached]
        elif activity.wait.kind == "gpu":  # the backward pass may be waiting for torch.compile's workers
            for below in standstill.descendants(activity):
                note(below, below.work or below.side_work)
        waits_for_anyone |= not _is_idle_helper(activity) and not _knows_whom(activity)
    for pid, calls in standstill.calls.items():
        if not all(call.late for call in calls):  # everyone is in: it may just be a long transfer or a long queue
            activity = standstill.activities[pid]
            note(activity, activity.side_work or ("computing on the GPU" if activity.gpu_work else None))
    if waits_for_anyone:
        for activity in standstill.activities.values():
            note(activity, activity.work or activity.side_work or _work_beside(activity.process))
    standstill.workers, standstill.waits_for_anyone = list(found.values()), waits_for_anyone
    _find_what_is_unseen(standstill, reached, sights)


def _work_beside(process: Process) -> str | None:
    return process.node.sight.any_work if isinstance(process, RemoteProcess) and process.node.sight else None


def _find_what_is_unseen(standstill: Standstill, reached: list[Activity], sights: list[Sight]) -> None:
    anyone = standstill.waits_for_anyone
    pids = {each.process.pid for each in reached}
    away = [
        a for a in standstill.activities.values() if a.wait.kind == "elsewhere" and (anyone or a.process.pid in pids)
    ]
    reasons = {each.wait.text == FOR_OTHER_NODES: f"{each.process.name} is {each.wait.text}" for each in away[::-1]}
    standstill.delegated = reasons.get(False) or next((s.out_of_sight for s in sights if s.out_of_sight), None)
    standstill.out_of_sight = standstill.delegated or (None if standstill.nodes else reasons.get(True))
    # Without a flight recorder, a wait for the GPU may be one for a collective.
    for_ranks = anyone or all(each.wait.kind == "gpu" and each.process.collectives is None for each in reached)
    if standstill.unseen_ranks and for_ranks and not standstill.out_of_sight:
        standstill.out_of_sight = UNSEEN_RANKS
    typing = next((each for each in reached if each.wait.kind == "input"), None)
    standstill.excuse = typing.wait.text if typing else None


def _find_excuse(standstill: Standstill, sights: list[Sight]) -> None:
    standstill.excuse = standstill.excuse or next((sight.excuse for sight in sights if sight.excuse), None)
    prompt = next((each for each in standstill.activities.values() if _at_prompt(each)), None)
    if prompt:
        standstill.excuse = prompt.wait.text if prompt.wait.kind == "prompt" else "at a debugger's prompt"
    elif standstill.look.output_blocked:
        standstill.excuse = "waiting for its output to be read"


def _at_prompt(activity: Activity) -> bool:
    """A debugger may stop any thread; a thread that merely listens for keys excuses nothing."""
    others = (wait_of(activity.process, thread) for thread in activity.process.threads[1:] if thread.stack)
    return activity.wait.kind == "prompt" or any("debugger" in wait.text for wait in others)


def _waits_for_children(activity: Activity) -> bool:
    polls = activity.wait.kind == "sleep" and bool(activity.main.usage.wakeups) and not activity.main.still_for
    return polls or activity.wait.kind in ("loader", "child", "pipe", "shared_lock") or not activity.main.stack


def _knows_whom(activity: Activity) -> bool:
    """Say whether nothing but its own threads, its children or its GPU can end this wait."""
    if activity.wait.kind in ("lock", "thread"):
        own = [wait_of(activity.process, thread).kind for thread in other_python_threads(activity)]
        return all(kind in ("lock", "thread", "gpu") for kind in own)
    return activity.wait.kind in ("stopped", "gpu", "loader", "child", "file")


def other_python_threads(activity: Activity) -> list[Thread]:
    return [
        thread
        for thread in activity.process.threads[1:]
        if any(not frame.native for frame in thread.stack)
        and not any(frame.file.endswith(_BYSTANDERS) for frame in thread.stack)
    ]


def is_loader_worker(activity: Activity) -> bool:
    return any(frame.function == "_worker_loop" and "/_utils/worker.py" in frame.file for frame in activity.main.stack)


def _is_idle_helper(activity: Activity) -> bool:
    """A worker that waits for its next task, or a service of multiprocessing."""
    frames = [frame for frame in activity.main.stack if not frame.native]
    loops = {"_worker_loop", "worker", "_process_worker"}
    for position, frame in enumerate(frames):
        if frame.function in loops or frame.file.endswith(("/resource_tracker.py", "/forkserver.py")):
            return all("/multiprocessing/" in f.file or f.file.endswith("/selectors.py") for f in frames[:position])
    return activity.process.name in ("multiprocessing.resource_tracker", "torch_shm_manager", "tee")
