"""Finds and reads saved incidents, also where no history knows them."""

import contextlib
import math
import os
from pathlib import Path

import msgspec
from msgspec import structs

from stallwart.diagnose.engine import diagnose
from stallwart.diagnosis import Incident
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.logs import documents
from stallwart.report.timeline import SHARED_FOLDER, read_timeline

_DEPTHS = ("", "*/", "*/*/")


def is_incident(folder: Path) -> bool:
    return os.path.exists(folder / "diagnosis.json")


def find_in_folder(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the incidents and the timelines of one run."""
    if path.is_file():
        return [path], []
    is_one = is_incident(path)
    # A job's folder has its incidents, and below it a folder with timelines for each time that the job ran.
    job = path.parent if is_one or ((path / SHARED_FOLDER).is_dir() and not incidents_under(path)) else path
    runs = {_began_at(folder): folder for depth in _DEPTHS[:2] for folder in job.glob(depth + SHARED_FOLDER)}
    times = {place: _detected_at(place) for place in ([path] if is_one else incidents_under(job))}
    fitting = [at for at, folder in runs.items() if (at <= times[path] if is_one else folder.is_relative_to(path))]
    if not fitting:
        return list(times), []
    began = max(fitting)
    ended = min((at for at in runs if at > began), default=math.inf)
    places = [place for place, at in times.items() if began <= at < ended or at == math.inf]
    return places, sorted(runs[began].glob("*.json"))


def _began_at(timelines: Path) -> float:
    times = []
    for file in timelines.glob("*.json"):
        with contextlib.suppress(UserError):
            times.append(read_timeline(file).began_at)
    return min(times, default=0)


def _detected_at(folder: Path) -> float:
    try:
        return read_incident(folder).detected_at
    except (UserError, OSError):  # it is read again, and then complained of
        return math.inf


def incidents_under(folder: Path) -> list[Path]:
    return [file.parent for depth in _DEPTHS for file in folder.glob(f"{depth}incident-*/diagnosis.json")]


def read_incident(place: Path) -> Incident:
    if place.is_file():
        evidence = read_evidence(place)
        detected_at = evidence.job.look.time if evidence.job else place.stat().st_mtime
        if evidence.stress:
            detected_at = evidence.stress.started_at + evidence.stress.seconds
        return Incident(**structs.asdict(diagnose(evidence)), detected_at=detected_at)
    file = place / "diagnosis.json"
    try:
        incident = msgspec.json.decode(file.read_bytes(), type=Incident)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UserError(f"{file} is damaged, or of a newer version: {error}") from None
    if incident.schema != 1:
        raise UserError(f"{file} is a diagnosis of format {incident.schema}; this version reads 1")
    return incident


def read_evidence(file: Path) -> Evidence:
    with file.open("rb") as stream:
        head = stream.read(200)
        data = head + stream.read() if documents.begins_as_saved_evidence(head) else b""
    evidence = documents.read_saved_evidence(str(file), data, documents.parse_json(data) or {})
    if evidence is None:
        raise UserError(f"{file} is damaged, or is no saved evidence; `stallwart explain` reads logs")
    return evidence
