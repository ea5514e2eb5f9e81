"""Counts the optimizer steps of each rank, across the processes and attempts that were that rank."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stallwart.supervisor.job import Job

_CALLS_BETWEEN_GLANCES = 30


class StepCounter:
    def __init__(self) -> None:
        self.gpus: dict[int, set[int]] = {}
        """The ranks on each GPU that the job has used."""
        self._counted: dict[tuple[int, float], int] = {}
        self._ranks: dict[int, int | None] = {}
        self._calls = 0

    def new_steps(self, job: "Job") -> dict[int, int]:
        """Return the steps since the last call, by rank. A process that trains without a rank counts as rank 0."""
        totals = {
            (member.pid, member.started_at): member.report.progress.steps
            for member in job.tree.everyone()
            if member.report and member.report.progress.steps
        }
        self._calls += 1
        # Working out the ranks costs more than all else here, and they seldom change.
        if totals.keys() - self._counted.keys() or self._calls % _CALLS_BETWEEN_GLANCES == 3:
            self._quick_snapshot(job)
        steps = {rank: 0 for rank in self._ranks.values() if rank is not None}
        for (pid, started_at), total in totals.items():
            rank = self._ranks.get(pid) or 0
            steps[rank] = steps.get(rank, 0) + max(0, total - self._counted.get((pid, started_at), 0))
        self._counted = totals
        return steps

    def _quick_snapshot(self, job: "Job") -> None:
        for process in job.observer.quick_snapshot().processes:
            self._ranks[process.pid] = process.rank
            for index in process.gpus:
                self.gpus.setdefault(index, set()).update([] if process.rank is None else [process.rank])
        known = {member.pid for member in job.tree.everyone()}
        self._ranks = {pid: rank for pid, rank in self._ranks.items() if pid in known}
