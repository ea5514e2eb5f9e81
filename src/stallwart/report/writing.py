"""Makes a report that can be shared, in the format of its file's name: HTML, Markdown, or an archive with both."""

import contextlib
import functools
import io
import os
import socket
import sys
import tarfile
import time
import zipfile
from collections.abc import Iterator

import msgspec

from stallwart.diagnose.engine import diagnose
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.logs.archives import FOLDER, MANIFEST, Manifest
from stallwart.privacy import gate
from stallwart.privacy.names import Anonymiser
from stallwart.privacy.structures import labelled_text, map_labelled
from stallwart.report.gather import ReportData, gather
from stallwart.report.markdown import as_markdown
from stallwart.report.page import as_html
from stallwart.report.sections import installed
from stallwart.terminal.console import to_json

MOST_INCIDENTS = 10


def redact(data: ReportData, *, keep_names: bool) -> ReportData:
    """Return a copy without secrets and, unless they are kept, with aliases for users, hosts and addresses."""
    data = gate.clean(data)
    if not keep_names:
        commands = [("", " ".join(record.command)) for record in (data.run, *data.remedies) if record]
        versions = [("version", text) for text in installed(data).values()]  # 4.12.0.88 is no address
        anonymiser = Anonymiser([*labelled_text(data), *commands, *versions, *_this_account()])
        data = map_labelled(data, functools.cache(anonymiser.labelled))
    data.names_kept = keep_names
    return data


def _this_account() -> Iterator[tuple[str, str]]:
    yield "host", socket.gethostname()
    yield from ((name, os.environ.get(name, "")) for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER"))
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):  # a container's user may have no name
            yield "user", pwd.getpwuid(os.getuid()).pw_name


def as_tar(data: ReportData) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6, format=tarfile.USTAR_FORMAT) as archive:
        for name, content in _members(data):
            member = tarfile.TarInfo(f"{FOLDER}/{name}")  # it names no owner
            member.size, member.mtime = len(content), int(time.time())
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def as_zip(data: ReportData) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _members(data):
            archive.writestr(f"{FOLDER}/{name}", content)
    return packed.getvalue()


def _members(data: ReportData) -> Iterator[tuple[str, bytes]]:
    """The manifest and the evidence that it names come first, so that a reader can stop there."""
    latest = [entry for entry in reversed(data.entries[-MOST_INCIDENTS:]) if entry.evidence]
    evidence = f"incident-{latest[0].number}/evidence.json" if latest else "evidence.json"
    yield MANIFEST, to_json(Manifest(evidence=evidence))
    if not latest:
        yield "evidence.json", msgspec.json.encode(Evidence(machine=data.machine))
    for entry in latest:
        yield f"incident-{entry.number}/evidence.json", msgspec.json.encode(entry.evidence)
        yield f"incident-{entry.number}/diagnosis.json", to_json(entry.incident)
        yield f"incident-{entry.number}/output.log", entry.output.encode()
    if data.machine:
        yield "machine.json", to_json(data.machine)
    yield "report.html", as_html(data).encode()
    yield "report.md", as_markdown(data).encode()


_ARCHIVES = {".tar.gz": as_tar, ".tgz": as_tar, ".zip": as_zip}
_DOCUMENTS = {".md": as_markdown, ".markdown": as_markdown, ".html": as_html, ".htm": as_html}


def make_report(run: str | None, file_name: str, *, keep_names: bool) -> tuple[bytes, list[str]]:
    """Return the report, and what the user should know of it."""
    ending = next(filter(file_name.lower().endswith, (*_ARCHIVES, *_DOCUMENTS)), None)
    if ending is None:
        raise UserError(f"the name {file_name} shows no format; end it with .md, .html, .tar.gz or .zip")
    real = gather(run, in_depth=MOST_INCIDENTS if ending in _ARCHIVES else 1)
    shared = redact(real, keep_names=keep_names)
    warnings = list(real.gaps)
    if ending in _ARCHIVES and _conclusion(real.evidence) != _conclusion(shared.evidence):
        advice = "" if keep_names else "; --keep-names may help"
        warnings.append(f"without its names and secrets, the evidence leads to another diagnosis{advice}")
    hosts = [each.main.incident.culprit.host for each in (shared, real) if each.main and each.main.incident.culprit]
    if len(set(hosts)) > 1 and len(real.ranks_by_host) > 1:
        warnings.append(f"in the report, {hosts[0]} stands for {hosts[1]}")
    return _ARCHIVES[ending](shared) if ending in _ARCHIVES else _DOCUMENTS[ending](shared).encode(), warnings


def _conclusion(evidence: Evidence) -> object:
    diagnosis = diagnose(evidence)
    return diagnosis.symptom, [cause.id for cause in diagnosis.causes], diagnosis.culprit and diagnosis.culprit.rank
