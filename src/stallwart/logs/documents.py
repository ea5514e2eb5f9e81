"""Reads the inputs that are whole documents, not lines: pickles, notebooks and saved evidence."""

import re
from collections.abc import Iterator

import msgspec

from stallwart.errors import UserError
from stallwart.evidence.bundle import SCHEMA, Evidence

_EVIDENCE_OPENING = re.compile(rb'\s{0,9}\{\s{0,9}"schema": ?\d{1,4},\s{0,9}"(?:hung|job|logs)":')
LARGEST_DOCUMENT = 64 << 20

Document = dict[str, msgspec.Raw]
"""A JSON object whose values are not parsed until its kind is known."""


def read_whole(chunks: Iterator[bytes]) -> tuple[bytes, bool]:
    """Return up to `LARGEST_DOCUMENT` bytes, and whether that is all."""
    taken, size = [], 0
    for chunk in chunks:
        taken.append(chunk)
        size += len(chunk)
        if size > LARGEST_DOCUMENT:
            return b"".join(taken), False
    return b"".join(taken), True


def may_be_json_document(head: bytes) -> bool:
    """Tell one document from a log with a JSON record on each line, without parsing either."""
    if not head[:200].lstrip().startswith(b"{"):
        return False
    first, _, rest = head.lstrip().partition(b"\n")
    return not (first.rstrip().endswith(b"}") and rest.strip())


def parse_json(data: bytes) -> Document | None:
    try:
        return msgspec.json.decode(data, type=Document)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        return None


def read_saved_evidence(name: str, data: bytes, document: Document) -> Evidence | None:
    if not {"schema", "hung", "logs"} <= document.keys():
        return None
    schema = bytes(document["schema"])[:20].decode(errors="replace")
    if schema != str(SCHEMA):
        raise UserError(f"{name} is evidence of format {schema}; this version reads {SCHEMA}")
    try:
        return msgspec.json.decode(data, type=Evidence)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UserError(f"{name} is damaged evidence: {error}") from None


def begins_as_saved_evidence(data: bytes) -> bool:
    return bool(_EVIDENCE_OPENING.match(data))


def is_diagnosis(document: Document) -> bool:
    """Stallwart's own conclusions quote errors, and must not be taken for them."""
    return "schema" in document and ({"symptom", "causes"} <= document.keys() or "incidents" in document)


def is_timeline(document: Document) -> bool:
    return "kind" in document and bytes(document["kind"]) == b'"stallwart.timeline"'


class _Output(msgspec.Struct):
    text: str | list[str] = ""
    traceback: list[str] = []


class _Cell(msgspec.Struct):
    outputs: list[_Output] = []


def notebook_output(document: Document) -> bytes | None:
    """Return what a Jupyter notebook's cells printed, without their code."""
    try:
        cells = msgspec.json.decode(document["cells"], type=list[_Cell])
    except (KeyError, UnicodeDecodeError, msgspec.MsgspecError):
        return None
    parts = ("".join(output.text) or "\n".join(output.traceback) for cell in cells for output in cell.outputs)
    return "".join(part.rstrip("\n") + "\n" for part in parts if part).encode(errors="replace")
