"""Writes PyTorch's distributed checkpoint format without PyTorch, which the writer and the supervisor never load.

A rank's part is a few files of concatenated `torch.save` archives, and a JSON record of them. The pickles in the
archives and in `.metadata` are built from opcodes.
"""

import math
import os
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stallwart.checkpoint.store import files
from stallwart.checkpoint.store.snapshot import Item, Snapshot

_MOST_FILES = 4
_BYTES_A_FILE = 64 << 20
_SYNC_BYTES = 128 << 20
"""Syncing on the way keeps the writing visible to the supervisor, and dirty pages out of the job's memory limit."""
_METADATA = "torch.distributed.checkpoint.metadata"
_FILESYSTEM = "torch.distributed.checkpoint.filesystem"


class Stored(NamedTuple):
    """An item on disk. Its `start` and `length` are those of its archive in the file."""

    item: Item
    file: str


def record_name(rank: int) -> str:
    return f"part-{rank}.json"


def write(snapshot: Snapshot, folder: Path, rank: int) -> None:
    """Write all of the part or, after an error, nothing."""
    items = snapshot.items()
    shares = _share_out(list({(item.start, item.length): item for item in items}.values()))
    paths = [folder / f"__{rank}_{number}.distcp" for number in range(len(shares))]
    try:
        with ThreadPoolExecutor(len(shares)) as pool:
            outputs = list(pool.map(_write_file, [snapshot] * len(shares), shares, paths))
        places = {source: place for output in outputs for source, place in output.places.items()}
        stored = [(item, *places[item.start, item.length]) for item in items]
        files.write_record(
            folder / record_name(rank),
            files={output.name: {"bytes": output.tell(), "crc32": output.checksum} for output in outputs},
            items=[(item._replace(start=start, length=length), file) for item, file, start, length in stored],
        )
    except OSError:
        for path in paths:
            path.unlink(missing_ok=True)
        raise


def _share_out(items: list[Item]) -> list[list[Item]]:
    count = min(_MOST_FILES, len(items), 1 + sum(item.length for item in items) // _BYTES_A_FILE)
    shares: list[list[Item]] = [[] for _ in range(count)]
    loads = [0] * count
    for item in sorted(items, key=lambda item: -item.length):
        lightest = loads.index(min(loads))
        shares[lightest].append(item)
        loads[lightest] += item.length
    return shares


class _Output:
    """A file that cannot seek, so that `zipfile` writes each byte once. Each archive counts from its own start."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self.name = name
        self.checksum = self.origin = 0
        self.places: dict[tuple[int, int], tuple[str, int, int]] = {}
        self._file = file
        self._length = self._synced = 0

    def write(self, data: bytes) -> int:
        self._file.write(data)
        self.checksum = zlib.crc32(data, self.checksum)
        self._length += len(data)
        if self._length - self._synced >= _SYNC_BYTES:
            self.sync()
        return len(data)

    def tell(self) -> int:
        return self._length - self.origin

    def flush(self) -> None:
        pass

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._synced = self._length


def _write_file(snapshot: Snapshot, items: list[Item], path: Path) -> _Output:
    with path.open("wb") as file:
        output = _Output(file, path.name)
        for item in items:
            start = output.origin = output.tell()
            _write_archive(output, item, _pieces(snapshot, item))
            output.places[item.start, item.length] = (path.name, start, output.tell())
            output.origin = 0
        output.sync()
    return output


def _write_archive(output: _Output, item: Item, pieces: Iterator[bytes]) -> None:
    with zipfile.ZipFile(output, "w") as archive:  # type: ignore[call-overload]
        if item.dtype:
            archive.writestr(zipfile.ZipInfo("archive/data.pkl"), tensor_pickle(item))
        entry = zipfile.ZipInfo("archive/data/0" if item.dtype else "archive/data.pkl")
        entry.file_size = item.length  # decides on ZIP64
        with archive.open(entry, "w") as content:
            for piece in pieces:
                content.write(piece)
        archive.writestr(zipfile.ZipInfo("archive/byteorder"), sys.byteorder)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")


def _pieces(snapshot: Snapshot, item: Item) -> Iterator[bytes]:
    """Reading, unlike mapping, adds nothing to this process's size, so the OOM killer has no reason to choose it."""
    position, end = item.start, item.start + item.length
    while position < end:
        piece = os.pread(snapshot.descriptor, min(files.PIECE_BYTES, end - position), position)
        if not piece:
            raise OSError("the snapshot in memory is cut short")
        position += len(piece)
        yield piece


class _Code(bytes):
    """Opcodes that leave one object on the unpickler's stack."""


def tensor_pickle(item: Item) -> bytes:
    """Return what `torch.save` writes for a contiguous tensor whose bytes are the archive's `data/0`."""
    shape = tuple(item.shape or ())
    strides = tuple(math.prod(max(1, extent) for extent in shape[axis + 1 :]) for axis in range(len(shape)))
    key = ("storage", _name("torch.storage", "UntypedStorage"), "0", "cpu", item.length)
    storage, hooks = _Code(_encode(key) + pickle.BINPERSID), _call("collections", "OrderedDict")
    dtype = _name("torch", str(item.dtype))
    return _finish(_call("torch._utils", "_rebuild_tensor_v3", storage, 0, shape, strides, False, hooks, dtype))


def metadata_pickle(values: Mapping[str, Sequence[Stored]]) -> bytes:
    """Return the `.metadata` file, from the chunks that are stored under each name."""
    places = _dictionary(
        (
            _object(_METADATA, "MetadataIndex", {"fqn": name, "index": None, "offset": _size(item.corner)}),
            _object(_FILESYSTEM, "_StorageInfo", {"relative_path": file, "offset": item.start, "length": item.length}),
        )
        for name, chunks in values.items()
        for item, file in chunks
    )
    fields = {
        "state_dict_metadata": {name: _describe([each.item for each in chunks]) for name, chunks in values.items()},
        "planner_data": {name: tuple(chunks[0].item.path) for name, chunks in values.items()},
        "storage_data": places,
        "storage_meta": None,
        "version": "1.0.0",
    }
    return _finish(_object(_METADATA, "Metadata", fields))


def _describe(chunks: list[Item]) -> _Code:
    first = chunks[0]
    if first.dtype is None:
        return _object(_METADATA, "BytesStorageMetadata", {})
    layout = _call("torch.serialization", "_get_layout", "torch.strided")
    properties = (_name("torch", first.dtype), layout, False, _call(_METADATA, "_MEM_FORMAT_ENCODING", 0), False)
    fields = {
        "properties": _object(_METADATA, "TensorProperties", properties),
        "size": _size(first.whole_shape),
        "chunks": [
            _object(_METADATA, "ChunkStorageMetadata", {"offsets": _size(chunk.corner), "sizes": _size(chunk.shape)})
            for chunk in chunks
        ],
    }
    return _object(_METADATA, "TensorStorageMetadata", fields)


def _size(extents: list[int] | None) -> _Code | None:
    return None if extents is None else _call("torch", "Size", tuple(extents))


def _name(module: str, name: str) -> _Code:
    return _Code(pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _call(module: str, name: str, *arguments: object) -> _Code:
    return _Code(_name(module, name) + _encode(arguments) + pickle.REDUCE)


def _object(module: str, name: str, state: object) -> _Code:
    return _Code(_name(module, name) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _encode(state) + pickle.BUILD)


def _dictionary(pairs: Iterable[tuple[object, object]]) -> _Code:
    content = b"".join(_encode(key) + _encode(value) for key, value in pairs)
    return _Code(pickle.EMPTY_DICT + pickle.MARK + content + pickle.SETITEMS)


def _encode(value: object) -> bytes:
    if isinstance(value, _Code):
        return value
    if isinstance(value, str):
        text = value.encode("utf-8", "surrogatepass")
        return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    if isinstance(value, tuple):
        return pickle.MARK + b"".join(map(_encode, value)) + pickle.TUPLE
    if isinstance(value, list):
        return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(_encode, value)) + pickle.APPENDS
    if isinstance(value, dict):
        return _dictionary(value.items())
    return pickle.dumps(value, 2)[2:-1]  # a number or None, without the protocol and the full stop


def _finish(code: _Code) -> bytes:
    return pickle.PROTO + b"\x02" + code + pickle.STOP
