"""Follows one pause in the progress of this node's processes, and chooses when to look at them."""

import collections
import time

from stallwart.analysis.wait_graph import WaitGraph, analyse
from stallwart.collect.procfs import counts_io_by_thread
from stallwart.evidence.job import JobSnapshot
from stallwart.policy.hang import Pause, PauseHistory
from stallwart.supervisor.job import Job

_QUICK_LOOKS_SECONDS = 10.0
_EYES_SHARE = 0.02
"""Of one core: what looking may cost in a long pause."""


class PauseSampler(Pause):
    def __init__(self, job: Job, history: PauseHistory) -> None:
        super().__init__(job.settings, history, job.console.say)
        self.began = job.progress.last_progress
        self._job, self._observer, self._relay = job, job.observer, job.child.relay
        job.observer.set_baseline()
        self._next_snapshot = self._idle_since + 1
        self._recent: collections.deque[tuple[WaitGraph, float]] = collections.deque(maxlen=3)
        self._was_active = False
        self.decided_at: float | None = None
        """When it was established that the job is to be stopped, in Unix seconds."""

    @property
    def length(self) -> float:
        return time.monotonic() - self.began

    @property
    def hang_timeout(self) -> float:
        return self._job.hang_timeout

    @property
    def step_seconds(self) -> float | None:
        return self._job.progress.step_seconds

    def end(self) -> None:
        self._observer.forget()
        super().end()

    def advance(self, *, urgent: bool) -> bool:
        """Look if it is time to, and say whether it did."""
        if time.monotonic() < self._next_snapshot:
            return False
        cpu_before = time.thread_time()
        if self._was_active:
            self._observer.meter.restart()
        self.snapshot()
        active, proven = self._weigh_snapshot()
        self._was_active, pause = active, 1.0
        if not (urgent or proven) and (self.idle_for > _QUICK_LOOKS_SECONDS or (active and self.length > 5)):
            affordable = (time.thread_time() - cpu_before) / _EYES_SHARE
            pause = max(1.0, min(max(2.0, affordable), 4.0 if active else 10.0, self.hang_timeout / 8))
        ahead = [limit - self.idle_for for limit in (self._notice_after, self.hang_timeout) if limit > self.idle_for]
        self._next_snapshot = time.monotonic() + max(0.2, min([pause, *ahead]))
        return True

    def snapshot(self, *, closely: bool = False, last: bool = False) -> None:
        """The `last` look may disturb the job, so it is only for one that is to be stopped."""
        thorough = suspects(self.graph) if closely and self.graph else None
        # Only the line that issued an operation shows whether the rank waits for it.
        held = self.graph
        is_unproven = held is not None and bool(held.mismatch or held.departed) and _on_nccl(held) and not held.working
        snapshot = self._observer.snapshot(
            thorough=set() if is_unproven and not closely else thorough, may_interrupt=last
        )
        snapshot.output_blocked = self._relay.blocked
        snapshot.unattributed_output = (
            self._relay.capture.last_written_at > self._idle_since and not counts_io_by_thread()
        )
        self.graph = analyse(snapshot)
        self._recent.append((self.graph, self.idle_for))
        if closely and not last:  # it reads stacks anew, so it may be the only one to see that the job has moved
            self._was_active |= self._weigh_snapshot()[0]

    def take_last_snapshot(self, *, keep_idle: bool) -> None:
        """Add native frames, and the stack of a rank that holds the GIL. The reading itself can look like work."""
        held = self.graph
        assert held
        self.decided_at = time.time()
        if suspects(held) or any(each.process.probed and not each.main.stack for each in held.subjects):
            self.snapshot(closely=True, last=True)
            assert self.graph
            self.graph = held if self.graph.working and keep_idle else self.graph

    def earlier_than(self, moment: float) -> JobSnapshot | None:
        """Return the last look from before a Unix time."""
        return next((past.snapshot for past, _ in reversed(self._recent) if past.snapshot.time < moment), None)

    def stuck_before(self, moment: float) -> JobSnapshot | None:
        """Return that look if by then the job had been idle for long enough to deserve a notice."""
        past, idle_for = next((pair for pair in reversed(self._recent) if pair[0].snapshot.time < moment), (None, 0.0))
        stuck = past and not (past.working or past.excuse or past.out_of_sight) and idle_for >= self._notice_after
        return past.snapshot if past and stuck else None


def _on_nccl(graph: WaitGraph) -> bool:
    return any(call.entry and call.entry.backend == "nccl" for calls in graph.calls.values() for call in calls)


def suspects(graph: WaitGraph) -> set[int]:
    """Return the few processes that deserve native frames."""
    awaited = [] if graph.mismatch or graph.departed else graph.awaited[:2] or graph.subjects[:1]
    return {graph.focus(activity).process.pid for activity in awaited}
