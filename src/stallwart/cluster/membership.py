"""This supervisor's place in a job of many, from the first attempt to the last word."""

import contextlib
import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from stallwart.cluster import exclusion
from stallwart.cluster.link import Link
from stallwart.cluster.messages import Status
from stallwart.cluster.ties import Ties
from stallwart.cluster.wiring import Wires
from stallwart.diagnosis import RunReport
from stallwart.scheduler.placement import placement_of
from stallwart.storage import Errand
from stallwart.watch.followers import Run

_KEPT_JOBS = 100
_IN_USE_SECONDS = 86400
_ENDINGS = {
    "time_limit": "Slurm ended the job at its time limit",
    "preemption": "Slurm pre-empted the job",
    "requeue": "Slurm requeued the job",
    "cancelled": "the job was cancelled",
}


class Membership:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.placement = placement_of(run.environment, run.command, run.settings.job_dir)
        self.ties, self.wires = Ties(self.placement), Wires()
        now = time.monotonic()
        first = Status(ties=self.ties.kind, progress_at=now, worked_at=now, hang_timeout=0)
        self.link = Link(run, self.placement, first) if self.placement.folder else None
        if self.link:
            self.link.start()
        self.obeyed = 0
        self.hosts_at_fault: list[str] = []
        """Of the verdicts that the nodes have shared."""
        self.stopped_by: str | None = None
        self.asked_slurm = False
        self.has_last_word = True
        """Of all the job's supervisors, this one says how it ended and tells Slurm."""

    def close(self, report: RunReport, say: Callable[[str], None], *, warned: bool) -> None:
        run, environment = self._run, self._run.environment
        was_signalled = warned or report.cancelled_by is not None
        if self.link:
            self.link.leave()
        if was_signalled and self.has_last_word and not self.asked_slurm and "SLURM_JOB_ID" in environment:
            from stallwart.scheduler.slurm import why_ending

            self.stopped_by = why_ending(environment, warned=report.cancelled_by != "SIGTERM")
        own = [self.placement.host for each in report.incidents if exclusion.blames_this_host(each)]
        report.stopped_by, report.hosts_at_fault = self.stopped_by, sorted({*self.hosts_at_fault, *own})
        if not self.has_last_word:
            return
        if self.stopped_by in _ENDINGS:
            say(f"{_ENDINGS[self.stopped_by]}{'' if report.incidents else '; nothing in it had failed'}")
        elif self.stopped_by:
            say("Slurm ended the job, as it lost contact with one of its nodes")
        if report.hosts_at_fault:
            exclusion.record(report.hosts_at_fault, run.settings.exclude_file, self.placement.folder, say)
        if run.settings.requeue and report.exit_status and not was_signalled:
            exclusion.requeue(report.hosts_at_fault, environment, say)
        if self.placement.folder and not run.settings.job_dir:
            with contextlib.suppress(OSError):
                Errand(functools.partial(_prune, self.placement.folder.parent)).result(2)


def _prune(jobs: Path) -> None:
    """Keep the last folders with incidents, as many without, and any that may still be in use."""
    used = {job: max(each.stat().st_mtime for each in (job, *job.iterdir())) for job in jobs.iterdir() if job.is_dir()}
    troubled = {job for job in used if any(job.glob("incident-*"))}
    for kind in (troubled, used.keys() - troubled):
        for job in sorted(kind, key=used.__getitem__)[:-_KEPT_JOBS]:
            if used[job] < time.time() - _IN_USE_SECONDS:
                shutil.rmtree(job, ignore_errors=True)
