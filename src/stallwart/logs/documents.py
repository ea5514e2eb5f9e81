"""Reads the inputs that are whole documents, not lines: saved evidence, notebooks and pickles.

Pickles are read as plain data. Nothing here can import a module or call an object, whatever the file holds.
"""

import io
import re
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from stallwart.errors import UserError
from stallwart.evidence.bundle import SCHEMA, Evidence

_EVIDENCE_OPENING = re.compile(rb'\s{0,9}\{\s{0,9}"schema": ?\d{1,4},\s{0,9}"(?:hung|job|logs)":')
LARGEST_DOCUMENT = 64 << 20

Document = dict[str, msgspec.Raw]
"""A JSON object whose values are not parsed until its kind is known."""

# The limit and the opcodes of the pickle reader.
MOST_INSTRUCTIONS = 2_000_000
PICKLE_OPENINGS = (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
_STRINGS = {0x58: 4, 0x8C: 1, 0x8D: 8}  # opcode: bytes of length
_INTEGERS = {0x4B: (1, False), 0x4D: (2, False), 0x4A: (4, True)}
_GETS, _PUTS = {0x68: 1, 0x6A: 4}, {0x71: 1, 0x72: 4}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False}
_SMALL_TUPLES = {0x29: 0, 0x85: 1, 0x86: 2, 0x87: 3}
_SKIPPED = {0x80: 1, 0x95: 8}  # PROTO, FRAME
_MARK, _STOP, _MEMOIZE, _LONG, _FLOAT = 0x28, 0x2E, 0x94, 0x8A, 0x47
_EMPTY_LIST, _EMPTY_DICT, _TUPLE, _APPEND, _APPENDS, _SET_ITEM, _SET_ITEMS = 0x5D, 0x7D, 0x74, 0x61, 0x65, 0x73, 0x75


def read_whole(chunks: Iterator[bytes], most: int = LARGEST_DOCUMENT) -> tuple[bytes, bool]:
    """Read until there are more than `most` bytes. Return them, and whether they are all."""
    data = io.BytesIO()
    while data.tell() <= most and (chunk := next(chunks, None)) is not None:
        data.write(chunk)
    return data.getvalue(), data.tell() <= most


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


class NotPlainData(ValueError):
    """Raised for a pickle that is damaged, too long, or holds Python objects."""


def load_plain(data: bytes) -> Any:
    """Return the dicts, lists, strings and numbers of a pickle. Tuples become lists."""
    try:
        return _PickleReader(data).run()
    except (LookupError, OverflowError, TypeError, AttributeError, struct.error):
        raise NotPlainData("it is damaged or cut short") from None


class _PickleReader:
    def __init__(self, data: bytes) -> None:
        self._take = io.BytesIO(data).read
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        for _ in range(MOST_INSTRUCTIONS):
            opcode = self._take(1)[0]
            if opcode == _STOP:
                return self._stack[-1]
            if opcode in _GETS:
                self._stack.append(self._memo[self._number(_GETS[opcode])])
            elif opcode in _PUTS:
                self._memo[self._number(_PUTS[opcode])] = self._stack[-1]
            elif opcode == _MEMOIZE:
                self._memo[len(self._memo)] = self._stack[-1]
            elif opcode == _MARK:
                self._marks.append(len(self._stack))
            elif opcode in _SKIPPED:
                self._take(_SKIPPED[opcode])
            elif opcode in (_APPEND, _APPENDS):
                items = self._pop(1) if opcode == _APPEND else self._pop_marked()
                self._stack[-1].extend(items)
            elif opcode in (_SET_ITEM, _SET_ITEMS):
                items = self._pop(2) if opcode == _SET_ITEM else self._pop_marked()
                self._stack[-1].update(zip(items[::2], items[1::2], strict=False))
            else:
                self._stack.append(self._value(opcode))
        raise NotPlainData(f"it has more than {MOST_INSTRUCTIONS:,} instructions")

    def _value(self, opcode: int) -> Any:
        if opcode in _STRINGS:
            return self._take(self._number(_STRINGS[opcode])).decode(errors="replace")
        if opcode in _INTEGERS or opcode == _LONG:
            size, signed = _INTEGERS.get(opcode) or (self._number(1), True)
            return int.from_bytes(self._take(size), "little", signed=signed)
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in (_EMPTY_LIST, _EMPTY_DICT):
            return [] if opcode == _EMPTY_LIST else {}
        if opcode in _SMALL_TUPLES or opcode == _TUPLE:
            return self._pop_marked() if opcode == _TUPLE else self._pop(_SMALL_TUPLES[opcode])
        if opcode == _FLOAT:
            return struct.unpack(">d", self._take(8))[0]
        raise NotPlainData("it holds Python objects, which Stallwart does not load")

    def _number(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _pop(self, count: int) -> list[Any]:
        start = len(self._stack) - count
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(len(self._stack) - self._marks.pop())
