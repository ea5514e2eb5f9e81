"""The records of `stress` and of the user's notes."""

from msgspec import structs

from stallwart.diagnosis import Diagnosis, Incident, RunReport
from stallwart.evidence.history import Outcome
from stallwart.evidence.machine import Machine
from stallwart.evidence.stress import StressEvidence
from stallwart.history.failures import failure_of
from stallwart.history.fingerprint import fingerprint_of
from stallwart.history.records import RunRecord, new_id


def stress_record(stress: StressEvidence, machine: Machine | None, diagnosis: Diagnosis, exit_status: int) -> RunRecord:
    ended_at = stress.started_at + stress.seconds
    passed: Outcome = "cancelled" if stress.stopped else "worked"
    record = RunRecord(
        id=new_id("stress", stress.started_at),
        kind="stress",
        outcome="unknown" if stress.self_test or exit_status > 1 else "failed" if exit_status else passed,
        command=["stallwart", "stress"],
        host=stress.host.name if stress.host else None,
        began_at=stress.started_at,
        ended_at=ended_at,
        exit_status=exit_status,
        summary=diagnosis.headline,
        fingerprint=fingerprint_of(machine) if machine else {},
        seconds=stress.seconds,
        uses_gpu=bool(stress.gpus),
        gpus=[gpu.identity.uuid for gpu in stress.gpus if gpu.identity.uuid],
        report=RunReport(exit_status=exit_status),
        machine=machine,
    )
    if record.report and record.outcome == "failed":
        record.report.incidents = [Incident(**structs.asdict(diagnosis), detected_at=ended_at)]
        record.failures = [structs.replace(failure_of(diagnosis, ended_at, None), host=record.host)]
    return record
