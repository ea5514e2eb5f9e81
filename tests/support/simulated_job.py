"""Plays a program of jobs/programs.py on a made-up clock, and shows the supervisor's decision what it would see."""

from dataclasses import dataclass, field

from stallwart.analysis.wait_graph import analyse
from stallwart.evidence.gpu import GpuSample
from stallwart.evidence.job import Collective, Frame, Group, JobSnapshot, Process, Thread, Usage
from stallwart.policy.stop import Action, Policy, Timing
from stallwart.settings import DEFAULT_HANG_TIMEOUT, RunSettings

C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
NEVER = float("inf")


class MadeUpPause:
    """One pause under the policy, with a clock that the test moves."""

    def __init__(self, settings=None, began=0.0):
        self.now, self.began, self.said, self.settings = began + 1, began, [], settings or RunSettings()
        self.policy = Policy(self.settings, lambda: self.now)
        self.policy.begin_pause(self.timing)

    @property
    def timing(self):
        return Timing(self.now - self.began, self.settings.hang_timeout or DEFAULT_HANG_TIMEOUT)

    def decide(self, snapshot, now, failure=None):
        self.now = now
        self.policy.observe(analyse(snapshot), self.timing)
        while (decision := self.policy.decide(failure)).action is Action.WARN:
            self.said.append(self.policy.notice(decision))
            self.policy.note_done(decision)
        return decision

    def show(self, snapshot, now):
        """Return the verdict, if there is one."""
        return self.decide(snapshot, now).verdict


def seconds_to_stop(look, settings=None, limit=1000):
    """Return when a job that always looks like this is stopped, or None."""
    pause = MadeUpPause(settings)
    return next((now for now in (*range(2, 30), *range(30, limit, 10)) if pause.show(look, now)), None)


@dataclass(eq=False)
class Task:
    """An operation that one rank has issued, or a kernel. With NCCL it begins when those before it are done."""

    after: list
    operation: int = -1
    name: str = ""
    sequence: int = 0
    synchronous: bool = False
    seconds: float = 0
    ends_at: float = NEVER
    done: bool = False

    @property
    def has_begun(self):
        return all(task.done for task in self.after)


@dataclass
class Runner:
    """A thread."""

    steps: list
    daemon: bool = False
    since: float = 0
    current: tuple | None = None
    until: float = NEVER
    awaits: list = field(default_factory=list)
    stream: list = field(default_factory=list)


class SimulatedJob:
    def __init__(self, program, backend, *, has_nvml=True, swap=None):
        """`swap` is a rank and an operation, for which that rank calls a collective of another kind."""
        self.program, self.backend, self.has_nvml, self.swap = program, backend, has_nvml, swap
        self.threads = [[Runner(list(steps))] for steps in program.steps]
        self.tasks = [[] for _ in program.steps]
        self.issued = {}
        self.now = self.last_progress = 0.0

    def supervise(self, settings=None, limit=3000):
        """Return how it ends: "finished", "stopped" or "left hanging"."""
        pause = None
        while self.now < limit:
            while self._advance():
                pass
            if not any(runner.steps or runner.current for runners in self.threads for runner in runners):
                return "finished"
            if pause is None or pause.began != self.last_progress:
                pause = MadeUpPause(settings, self.last_progress)
            if self.now - self.last_progress >= 2 and pause.show(self.look(), self.now):
                return "stopped"
            self.now += 1 if self.now - self.last_progress < 20 else 10
        return "left hanging"

    def _advance(self):
        moved = False
        for rank, runners in enumerate(self.threads):
            for task in (each for each in self.tasks[rank] if not each.done and each.has_begun):
                task.ends_at = min(task.ends_at, self.now + task.seconds) if task.seconds else NEVER
                task.done = self.now >= task.ends_at if task.seconds else self._completes(rank, task)
                moved |= task.done
            for runner in runners:
                moved |= self._run(rank, runner)
        return moved

    def _completes(self, rank, task):
        kind, _, ranks = self.program.operations[task.operation]
        if self.backend == "nccl" and kind in ("transfer", "broadcast"):  # what is sent needs no answer
            ranks = ranks[:1]
        peers = [self.issued.get((peer, task.operation)) for peer in ranks]
        is_mismatched = self.swap and self.swap[1] == task.operation
        return all(peer and peer.has_begun for peer in peers) and not is_mismatched

    def _run(self, rank, runner):
        is_held = self.now < runner.until < NEVER or not all(task.done for task in runner.awaits)
        if is_held or not (runner.steps or runner.current):
            return False
        runner.current, runner.until, runner.awaits, runner.since = None, NEVER, [], self.now
        if runner.steps:
            runner.current = runner.steps.pop(0)
            self._begin(rank, runner, *runner.current)
        return True

    def _begin(self, rank, runner, action, number, seconds):
        if action in ("call", "issue"):
            self._issue(rank, runner, number, synchronous=action == "call")
        if action in ("call", "wait"):
            task = self.issued[rank, number]
            runner.stream = [*runner.stream, task] if self.backend == "nccl" else []
            runner.awaits = [task] if self.backend == "gloo" or task.name == "barrier" else []
        elif action == "sync":
            runner.awaits = runner.stream
        elif action == "delegate":
            self.threads[rank].append(Runner([("sleep", -1, seconds), ("call", number, 0)], daemon=bool(number % 2)))
        elif action.endswith("kernel"):
            runner.stream = [Task(runner.stream, name=action, seconds=seconds)]
            self.tasks[rank] += runner.stream
        elif seconds:
            runner.until = self.now + seconds

    def _issue(self, rank, runner, number, *, synchronous):
        kind, group, ranks = self.program.operations[number]
        earlier = [
            t for t in self.tasks[rank] if t.operation >= 0 and self.program.operations[t.operation].group == group
        ]
        name = {"transfer": "send" if rank == ranks[0] else "recv"}.get(kind, kind)
        if self.swap == (rank, number):
            name = "all_gather" if kind == "all_reduce" else "all_reduce"
        sequence = 1 + sum(_is_transfer(task.name) == _is_transfer(name) for task in earlier)
        after = [*runner.stream, *earlier[-1:]] if self.backend == "nccl" else []
        self.issued[rank, number] = Task(after, number, name, sequence, synchronous)
        self.tasks[rank].append(self.issued[rank, number])
        self.last_progress = self.now

    def look(self):
        processes = [each for rank in range(len(self.threads)) for each in self._processes(rank)]
        samples = [self._sample(rank) for rank in range(len(self.threads))] * (self.backend == "nccl" and self.has_nvml)
        return JobSnapshot(time=self.now, window=1, root=1, processes=processes, gpu_samples=samples)

    def _sample(self, rank):
        running = {task.name for task in self.tasks[rank] if task.has_begun and not task.done}
        memory = 60 * ("busy_kernel" in running)
        return GpuSample(index=rank, time=self.now, utilisation=100 * bool(running), memory_utilisation=memory)

    def _processes(self, rank):
        pid, (main, *helpers) = 100 * (rank + 1), self.threads[rank]
        runners = [main, *(each for each in helpers if each.current)]
        entries = [entry for task in self.tasks[rank] if task.operation >= 0 for entry in self._entries(task)]
        counted = [entry for entry in entries if not entry.point_to_point]
        groups = [
            Group(
                name=str(index),
                backend=self.backend,
                ranks=list(ranks),
                sequence=sum(e.group == str(index) for e in counted),
            )
            for index, ranks in enumerate(self.program.groups)
            if rank in ranks
        ]
        common = {"name": "train.py", "started_at": 0, "python": True, "probed": True}
        yield Process(
            pid=pid, parent=1, rank=rank, world_size=len(self.threads), uses_gpu=self.backend == "nccl", gpus=[rank],
            threads=[self._thread(rank, pid + index, runner) for index, runner in enumerate(runners)],
            groups=groups, collectives=entries or None, **common,
        )  # fmt: skip
        if main.current and main.current[0] == "child":
            busy = Thread(tid=pid + 50, state="R", usage=Usage(cpu_seconds=1, wakeups=9))
            yield Process(pid=pid + 50, parent=pid, threads=[busy], **common)

    def _entries(self, task):
        """As the probe gives them. Gloo records no sends or receives."""
        if _is_transfer(task.name) and self.backend == "gloo":
            return []
        names = {"ring": ["send 0->1", "recv 0<-1", "coalesced"], "coalesced": ["allreduce_coalesced"]}
        group = str(self.program.operations[task.operation].group)
        return [
            Collective(
                group=group, backend=self.backend, sequence=task.sequence, operation=name, done=task.done, elements=64,
                point_to_point=_is_transfer(task.name), synchronous=task.synchronous, issued_at=task.operation,
            )
            for name in names.get(task.name, [task.name])
        ]  # fmt: skip

    def _thread(self, rank, tid, runner):
        action, number, _ = runner.current or ("join", -1, 0)
        task = self.issued.get((rank, number))
        in_call = action == "call" and task.name not in ("ring", "coalesced")
        code = {"sync": "flag.item()", "sleep": "time.sleep(9)", "poll": "time.sleep(0.1)"}.get(action, "work.wait()")
        inner = {
            "child": [Frame("wait", "/lib/python3.12/subprocess.py", 1)],
            "join": [Frame("join", "/lib/python3.12/threading.py", 1)],
        }
        stack = [
            *([Frame(task.name, C10D, 1)] if in_call else inner.get(action, [])),
            Frame("main", "/work/train.py", 1, code=code),
        ]
        thread = Thread(tid=tid, usage=Usage(), stack=stack, still_for=self.now - runner.since, daemon=runner.daemon)
        thread.syscall = {"sleep": "sleep", "poll": "sleep", "child": "wait"}.get(action, "futex")
        thread.private, thread.timed = True, action != "join"
        if action == "poll":
            thread.usage, thread.still_for = Usage(wakeups=10), 0
        elif action == "compute" or (self.backend == "nccl" and runner.awaits):
            thread.state, thread.syscall, thread.usage = "R", None, Usage(cpu_seconds=1, wakeups=3)
            thread.still_for = 0 if action == "compute" else thread.still_for
        return thread


def _is_transfer(name):
    return name in ("send", "recv", "ring")
