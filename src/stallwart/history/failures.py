"""Reduces an incident to the facts by which it is compared with others."""

from typing import TYPE_CHECKING

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.history import Failure
from stallwart.evidence.job import REPORT_SECONDS, JobEvidence, Process
from stallwart.logs.steps import last_position

if TYPE_CHECKING:
    from stallwart.evidence.bundle import Evidence


def how_far(evidence: "Evidence", time: float, host: str | None) -> Failure:
    """Return what is known before the diagnosis, which `Failure.diagnosed_as` adds.

    The failure is that of `host`, unless some of the job's ranks are elsewhere.
    """
    failure = Failure(time=time, symptom="none", printed=_printed_position(evidence))
    if evidence.job:
        _add_job(failure, evidence.job, host)
    return failure


def _printed_position(evidence: "Evidence") -> tuple[int, int] | None:
    return last_position([mark.text for log in evidence.logs for mark in log.progress if not mark.finished])


def _add_job(failure: Failure, job: JobEvidence, host: str | None) -> None:
    processes = job.look.processes
    ranks = [process for process in processes if process.rank is not None]
    if all((process.world_size or 0) <= len(ranks) for process in ranks):
        failure.host = host
    failure.steps = max((process.steps for process in processes if process.probed), default=None)
    told_of_its_end = any(error.fate != "thread" for process in processes if process.steps for error in process.errors)
    if failure.steps and job.occasion == "failure" and not told_of_its_end:
        failure.uncounted_steps = int(REPORT_SECONDS / (job.step_seconds or 1)) + 1


def gpus_of(processes: list[Process], gpus: list[GpuIdentity]) -> list[str]:
    used = {index for process in processes for index in process.gpus}
    return [gpu.uuid for gpu in gpus if gpu.index in used and gpu.uuid]
