"""What the policy needs to know of a failure on this node: the launcher may end the job, restart it, or let it hang."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stallwart.analysis.failures import ProcessFailure, may_be_tolerated, peers_of, principal_failures
from stallwart.analysis.wait_graph import WaitGraph, is_stuck_for_good
from stallwart.evidence.job import JobSnapshot, Process
from stallwart.policy.stop import STUCK_SECONDS, Scope

REPORT_AFTER_SECONDS = 8.0
RECOVERED_SECONDS = 10.0
_BUSY_GRACE_SECONDS = 30.0


@dataclass(eq=False)
class PendingFailure:
    """A process has failed, and the job has neither ended nor gone on."""

    failure: ProcessFailure
    earlier_snapshot: JobSnapshot | None
    """From the pause that the failure ended, if there was one."""
    stalled_for: float
    detected_at: float
    """In Unix seconds. The other times are the clock's."""
    clock: Callable[[], float]
    opened: float = field(init=False)
    shown: bool = False
    ranks_ended_at: float | None = None

    def __post_init__(self) -> None:
        self.opened = self.clock()

    @property
    def age(self) -> float:
        return self.clock() - self.opened

    @property
    def is_incident(self) -> bool:
        """Of a job that went on or succeeded: only if we stepped in, or its launcher had to restart the ranks."""
        was_restarted = self.failure.process.restartable and is_worth_reporting(self.failure)
        return self.shown or self.ranks_ended_at is not None or was_restarted

    def may_end_by_itself(self, graph: WaitGraph) -> bool:
        """A sweep's failed trial is left to its clean-up, since the sweep may depend on how it ends."""
        failed = graph.activities.get(self.failure.process.pid)
        is_tolerated = failed is not None and may_be_tolerated(self.failure, graph.snapshot)
        return failed is not None and is_tolerated and not is_stuck_for_good(failed, graph)

    def survivors(self, snapshot: JobSnapshot) -> list[Process]:
        """Return the failed process, if it lingers, and its peers that are alive."""
        failed = next((process for process in snapshot.processes if process.pid == self.failure.process.pid), None)
        everyone = (failed, *peers_of(failed, snapshot)) if failed else ()
        return [process for process in everyone if not process.ending]

    def is_over(self, snapshot: JobSnapshot, last_progress: float, failures: list[ProcessFailure]) -> bool:
        """Say whether the job has left the failure behind: it goes on without it, or has been started anew."""
        if self.survivors(snapshot):
            return last_progress > self.opened + RECOVERED_SECONDS
        newer = {process.pid for process in snapshot.processes if process.started_at > self.failure.time}
        trains_again = any(process.steps or process.groups for process in snapshot.processes if process.pid in newer)
        return (
            trains_again
            or any(failure.process.pid in newer for failure in failures)
            or (last_progress > self.opened + RECOVERED_SECONDS)
        )

    def doomed(self, graph: WaitGraph) -> list[Process]:
        """Return the processes that can never finish because of the failure, busy or not."""
        survivors = self.survivors(graph.snapshot)
        waiting = [process for process in survivors if process.pid in graph.calls]
        lingering = [process for process in survivors if any(error.fate == "fatal" for error in process.errors)]
        if waiting and (len(waiting) > 1 or waiting[0].pid != self.failure.process.pid):
            return lingering if self._is_of_another_job(graph.snapshot) else survivors
        return lingering

    def _is_of_another_job(self, snapshot: JobSnapshot) -> bool:
        """A rank may start a small job of its own, which inherits the variables that tell jobs apart."""
        failed = self.failure.process
        namesakes = (each for each in snapshot.processes if (each.world, each.rank) == (failed.world, failed.rank))
        return any(
            each.pid != failed.pid and not each.ending and each.started_at < failed.started_at for each in namesakes
        )

    def cannot_finish(self, graph: WaitGraph, idle_for: float, hang_timeout: float) -> Scope:
        return "ranks" if self.may_stop(graph, idle_for, hang_timeout) else "nothing"

    def needs_report(self, graph: WaitGraph, *, is_certain: bool) -> bool:
        is_due = is_certain or (self.age > REPORT_AFTER_SECONDS and not self.may_end_by_itself(graph))
        return is_due and not self.shown and bool(self.doomed(graph))

    def may_stop(self, graph: WaitGraph, idle_for: float, hang_timeout: float) -> bool:
        """A rank that still works is not stopped. The failed one gets longer to save than to compute."""
        if not self.doomed(graph) or graph.excuse or self.age < STUCK_SECONDS:
            return False
        if self.may_end_by_itself(graph):
            return idle_for >= hang_timeout
        if idle_for >= STUCK_SECONDS:
            return not any(each.saving for each in graph.activities.values()) or self.age > hang_timeout
        failed = graph.activities.get(self.failure.process.pid)
        if failed is None or [worker for worker, _ in graph.workers] != [failed]:
            return False
        if failed.saving:
            return self.age > hang_timeout
        main_works = failed.wait.kind != "thread" or failed.work or failed.side_work
        return self.age > (_BUSY_GRACE_SECONDS if main_works else STUCK_SECONDS + 2)

    def launcher_is_stuck(self, graph: WaitGraph, idle_for: float) -> bool:
        """Say whether what is left after the ranks were ended waits for them in vain, rather than starting anew."""
        if self.ranks_ended_at is None or self.failure.process.rank is None or self.failure.process.restartable:
            return False
        if may_be_tolerated(self.failure, graph.snapshot):
            return False
        anew = any(each.process.started_at > self.failure.time for each in graph.activities.values())
        pauses = any(graph.focus(subject).wait.kind == "sleep" for subject in graph.subjects)
        return idle_for >= STUCK_SECONDS - 1 and not (anew or pauses or graph.excuse or graph.out_of_sight)


def needs_no_diagnosis(snapshot: JobSnapshot, *, reader_gone: bool) -> bool:
    """Of a command that has failed: the reader of its output has gone, or a `stallwart run` inside it has said why."""
    failures = principal_failures(snapshot)
    first = next((each for each in failures if each.kind != "exit"), None)
    if reader_gone and (first is None or "BrokenPipeError" in first.text):
        return True
    return first is None and any(each.supervises and each.ending and each.ending.status for each in snapshot.processes)


def is_worth_reporting(failure: ProcessFailure) -> bool:
    """Of a job that carried on: programs end their own workers, and scripts try things that may fail."""
    process = failure.process
    return process.rank is not None and (
        failure.kind in ("error", "crash") or (process.restartable and not failure.secondary)
    )
