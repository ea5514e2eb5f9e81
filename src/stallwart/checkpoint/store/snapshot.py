"""One rank's snapshot in a file of shared memory: a header, the data, and an index of the data."""

import enum
import json
import os
import struct
import zlib
from typing import NamedTuple

DATA_OFFSET = 4096
_HEADER = struct.Struct("<QdQQI")
_MARK_OFFSET = 64
OTHER_RANKS = "_ranks"
"""In a checkpoint, a name belongs to the lowest rank that has it. The others' values are under this key."""
OUTLINE = "_outline"
"""The item from which a rank's state is put together again. PyTorch's readers are not shown it."""


class Mark(enum.IntEnum):
    """The state of a snapshot. It is one byte, so a kill cannot leave it half written."""

    VOID = 0
    WHOLE = 1
    AGREED = 2
    """Every rank is known to have this step."""
    ORDERED = 3
    """Every rank was to write it."""


class Item(NamedTuple):
    """A tensor, a shard of one or, without a `dtype`, a pickle. Tied tensors have the same `start`."""

    name: str
    path: list[str | int]
    owner: int
    """The lowest of the ranks that share the value."""
    start: int
    length: int
    dtype: str | None = None
    shape: list[int] | None = None
    whole_shape: list[int] | None = None
    corner: list[int] | None = None


class Snapshot(NamedTuple):
    """The header of a complete snapshot, and the descriptor of its memory."""

    descriptor: int
    mark: Mark
    step: int
    time: float
    list_start: int
    list_length: int
    list_checksum: int

    def items(self) -> list[Item]:
        listed = os.pread(self.descriptor, self.list_length, self.list_start)
        if zlib.crc32(listed) != self.list_checksum:
            raise OSError("the snapshot in memory is damaged")
        return [Item(*fields) for fields in json.loads(listed)]


def name_for_rank(name: str, rank: int) -> str:
    return f"{OTHER_RANKS}.{rank}.{name}"


def set_mark(descriptor: int, mark: Mark) -> None:
    os.pwrite(descriptor, bytes([mark]), _MARK_OFFSET)


def seal(descriptor: int, step: int, time: float, list_start: int, listed: bytes) -> None:
    """Declare the snapshot whole, once its data and its list are in place."""
    os.pwrite(descriptor, _HEADER.pack(step, time, list_start, len(listed), zlib.crc32(listed)), 0)
    set_mark(descriptor, Mark.WHOLE)


def read(descriptor: int) -> Snapshot | None:
    header = os.pread(descriptor, _MARK_OFFSET + 1, 0)
    if len(header) <= _MARK_OFFSET or header[_MARK_OFFSET] == Mark.VOID:
        return None
    return Snapshot(descriptor, Mark(header[_MARK_OFFSET]), *_HEADER.unpack_from(header))
