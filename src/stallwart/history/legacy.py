"""Makes records of the incidents and stress results that were saved before there was a database."""

import contextlib
import glob
import re
import time
from pathlib import Path

import msgspec

from stallwart.diagnosis import Incident, RunReport
from stallwart.evidence.bundle import Evidence
from stallwart.history.drafts import gpus_of, how_far, stress_record
from stallwart.history.fingerprint import fingerprint_of
from stallwart.history.records import RunRecord
from stallwart.privacy import gate

_STAMPED = re.compile(r"\d{8}-\d{6}-[\w.-]+", re.ASCII)
_UNREADABLE = (OSError, ValueError, msgspec.MsgspecError)


def unrecorded(home: Path, known: set[str]) -> list[RunRecord]:
    """`known` holds the ids of records, and the names of directories and files that have had one."""
    records = []
    for directory, read in (("runs", _run), ("stress", _stress)):
        for name in glob.glob("*", root_dir=home / directory):
            if _STAMPED.fullmatch(name) and name not in known:
                with contextlib.suppress(*_UNREADABLE):
                    records.append(gate.clean(read(home / directory / name)))
    return sorted(records, key=lambda record: record.began_at)


def _run(directory: Path) -> RunRecord:
    saved: list[tuple[Incident, Path]] = []
    for each in directory.glob("incident-*"):
        with contextlib.suppress(*_UNREADABLE):
            saved.append((msgspec.json.decode((each / "diagnosis.json").read_bytes(), type=Incident), each))
    if not saved:
        raise ValueError("no incident")
    saved.sort(key=lambda pair: pair[0].detected_at)
    last = saved[-1][0]
    began_at = time.mktime(time.strptime(directory.name[:15], "%Y%m%d-%H%M%S"))
    record = RunRecord(id=directory.name, kind="run", outcome="failed", began_at=began_at, summary=last.headline)
    for incident, each in saved:
        evidence = Evidence()
        with contextlib.suppress(*_UNREADABLE):
            evidence = msgspec.json.decode((each / "evidence.json").read_bytes(), type=Evidence)
        failure = how_far(evidence, incident.detected_at, evidence.job.host if evidence.job else None)
        record.failures.append(failure.diagnosed_as(incident))
        record.incident_folders.append(str(each))
        record.machine = evidence.machine or record.machine
        if job := evidence.job:
            record.host, record.exit_status = job.host, job.exit_status
            record.uses_gpu = any(process.uses_gpu for process in job.look.processes)
            record.gpus = gpus_of(job.look.processes, job.gpus)
    record.ended_at = last.detected_at
    record.fingerprint = fingerprint_of(record.machine) if record.machine else {}
    # The run's own status was not saved.
    record.report = RunReport(exit_status=record.exit_status or 1, incidents=[incident for incident, _ in saved])
    return record


def _stress(file: Path) -> RunRecord:
    from stallwart.diagnose.engine import diagnose
    from stallwart.diagnose.knowledge import built_in_knowledge

    evidence = msgspec.json.decode(file.read_bytes(), type=Evidence)
    if evidence.stress is None:
        raise ValueError("no stress result")
    record = stress_record(evidence.stress, evidence.stress.host.name if evidence.stress.host else None, exit_status=1)
    record.machine, record.fingerprint = evidence.machine, fingerprint_of(evidence.machine) if evidence.machine else {}
    record.add_diagnosis(diagnose(evidence, built_in_knowledge()))
    record.id, record.incident_folders = file.stem, [str(file)]
    return record
