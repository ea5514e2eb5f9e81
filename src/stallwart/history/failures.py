"""Reduces an incident to the facts by which it is compared with others."""

from stallwart.diagnosis import Culprit, Diagnosis
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.history import Failure
from stallwart.evidence.job import JobEvidence, Process

_REPORT_SECONDS = 0.6
"""The probe reports its steps this often at the least, and when an exception ends the process."""


def failure_of(diagnosis: Diagnosis, time: float, job: JobEvidence | None) -> Failure:
    culprit = diagnosis.culprit or Culprit()
    failure = Failure(time=time, symptom=diagnosis.symptom, host=culprit.host, rank=culprit.rank)
    failure.location = culprit.location
    # Without a UUID the culprit's GPU has only its index, which may be another card tomorrow.
    failure.gpu = culprit.gpu if culprit.gpu and " " not in culprit.gpu else None
    if diagnosis.causes:
        failure.cause, failure.confidence = diagnosis.causes[0].id, diagnosis.causes[0].confidence
    if job:
        _add_progress(failure, job, culprit)
    return failure


def _add_progress(failure: Failure, job: JobEvidence, culprit: Culprit) -> None:
    processes = job.look.processes
    ranks = [process for process in processes if process.rank is not None]
    if failure.host is None and all((process.world_size or 0) <= len(ranks) for process in ranks):
        failure.host = job.host
    probed = [process for process in processes if process.probed]
    witnesses = [process for process in probed if process.pid == culprit.pid and process.steps] or probed
    if witnesses:
        failure.steps = max(process.steps for process in witnesses)
    told_of_its_end = any(error.fate != "thread" for process in witnesses for error in process.errors)
    if failure.steps and failure.symptom != "hang" and not told_of_its_end:
        failure.uncounted_steps = int(_REPORT_SECONDS / (job.step_seconds or 1)) + 1


def gpus_of(processes: list[Process], gpus: list[GpuIdentity]) -> list[str]:
    used = {index for process in processes for index in process.gpus}
    return [gpu.uuid for gpu in gpus if gpu.index in used and gpu.uuid]
