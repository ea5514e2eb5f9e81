"""Reduces an incident to the facts by which it is compared with others."""

import re
from typing import TYPE_CHECKING

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.history import Failure
from stallwart.evidence.job import REPORT_SECONDS, JobEvidence, Process

if TYPE_CHECKING:
    from stallwart.evidence.bundle import Evidence

_EPOCH = r"(?i)epoch\W{0,4}(\d{1,9})"
_STEP = r"(?i)(?:step|iter|iteration|batch|update)s?\W{1,12}(\d{1,12})|\| *(\d{1,12})/\d"


def how_far(evidence: "Evidence", time: float, host: str | None) -> Failure:
    """Return what is known before the diagnosis, which `Failure.diagnosed_as` adds.

    The failure is that of `host`, unless some of the job's ranks are elsewhere.
    """
    failure = Failure(time=time, symptom="none", printed=_printed_position(evidence))
    if evidence.job:
        _add_job(failure, evidence.job, host)
    return failure


def _printed_position(evidence: "Evidence") -> tuple[int, int] | None:
    marks = [mark.text for log in evidence.logs for mark in log.progress if not mark.finished]
    epochs, steps = ([found for text in marks if (found := re.search(pattern, text))] for pattern in (_EPOCH, _STEP))
    epoch, step = int(epochs[-1][1]) if epochs else 0, int(steps[-1][1] or steps[-1][2]) if steps else 0
    return (epoch, step) if epoch or step else None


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
