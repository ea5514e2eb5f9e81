"""Packs the evidence of a run, with both forms of its report."""

import io
import tarfile
import time
import zipfile
from collections.abc import Iterator

import msgspec

from stallwart.evidence.bundle import Evidence
from stallwart.logs.packs import FOLDER, MANIFEST, Manifest
from stallwart.report.dossier import Dossier
from stallwart.report.markdown import render_markdown
from stallwart.report.page import render_page
from stallwart.terminal.console import to_json

MOST_INCIDENTS = 10


def as_tar(dossier: Dossier) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6, format=tarfile.USTAR_FORMAT) as archive:
        for name, data in _members(dossier):
            member = tarfile.TarInfo(f"{FOLDER}/{name}")  # it names no owner
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def as_zip(dossier: Dossier) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in _members(dossier):
            archive.writestr(f"{FOLDER}/{name}", data)
    return packed.getvalue()


def _members(dossier: Dossier) -> Iterator[tuple[str, bytes]]:
    """The manifest and the evidence that it names come first, so that a reader can stop there."""
    latest = [entry for entry in reversed(dossier.entries[-MOST_INCIDENTS:]) if entry.evidence]
    yield (
        MANIFEST,
        to_json(Manifest(evidence=f"incident-{latest[0].number}/evidence.json" if latest else "evidence.json")),
    )
    if not latest:
        yield "evidence.json", msgspec.json.encode(Evidence(machine=dossier.machine))
    for entry in latest:
        yield f"incident-{entry.number}/evidence.json", msgspec.json.encode(entry.evidence)
        yield f"incident-{entry.number}/diagnosis.json", to_json(entry.incident)
        yield f"incident-{entry.number}/output.log", entry.output.encode()
    if dossier.machine:
        yield "machine.json", to_json(dossier.machine)
    yield "report.html", render_page(dossier).encode()
    yield "report.md", render_markdown(dossier).encode()
