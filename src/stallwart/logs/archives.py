"""Finds the evidence in an archive of `stallwart report`. Nothing is ever unpacked to the disk."""

import io
import os
import re
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from stallwart.errors import UserError
from stallwart.logs.documents import read_whole

SCHEMA = 1
KIND = "stallwart.report"
FOLDER = "stallwart-report"
MANIFEST = "manifest.json"
LARGEST = 256 << 20
_FIRST_MEMBER = f"{FOLDER}/{MANIFEST}".encode()
_LARGEST_MANIFEST = 1 << 16


class Manifest(Struct, kw_only=True):
    """The first file of a report archive. It gives the format and names the evidence."""

    schema: int = SCHEMA
    kind: str = KIND
    evidence: str = ""
    """The file that `explain` diagnoses: that of the latest incident."""


def is_report(head: bytes) -> bool:
    is_tar = head[257:262] == b"ustar" and head.startswith(_FIRST_MEMBER)
    return is_tar or (head.startswith(b"PK\3\4") and head[30:].startswith(_FIRST_MEMBER))


def evidence_in_archive(name: str, chunks: Iterator[bytes]) -> bytes:
    import tarfile
    import zipfile
    import zlib

    data, _ = read_whole(chunks, LARGEST)
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as zipped:
                wanted = _named_in(name, zipped.open(_FIRST_MEMBER.decode()).read(_LARGEST_MANIFEST))
                return zipped.open(f"{FOLDER}/{wanted}").read(LARGEST)
        with tarfile.open(fileobj=io.BytesIO(data), mode="r|") as archive:
            files = ((each.name, stream) for each in archive if each.isfile() and (stream := archive.extractfile(each)))
            wanted = _named_in(name, next(files)[1].read(_LARGEST_MANIFEST))
            return next(stream for path, stream in files if path == f"{FOLDER}/{wanted}").read(LARGEST)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, StopIteration,
            ValueError, OSError):  # fmt: skip
        raise UserError(f"{name} is a report that is damaged, cut short or too large") from None


def evidence_in_directory(directory: str) -> str | None:
    """Return the file to diagnose, if this is a report that has been unpacked."""
    try:
        with open(os.path.join(directory, MANIFEST), "rb") as stream:
            data = stream.read(_LARGEST_MANIFEST)
    except OSError:
        return None
    return os.path.join(directory, _named_in(directory, data)) if f'"{KIND}"'.encode() in data else None


def _named_in(name: str, data: bytes) -> str:
    try:
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is a report that is damaged, or of a newer version: {error}") from None
    if manifest.schema != SCHEMA:
        raise UserError(f"{name} is a report of format {manifest.schema}; this version reads {SCHEMA}")
    if not re.fullmatch(r"(?:incident-[0-9]+/)?evidence\.json", manifest.evidence):
        raise UserError(f"{name} is a damaged report: its manifest names no evidence")
    return manifest.evidence
