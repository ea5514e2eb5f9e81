"""The pickles of PyTorch's distributed checkpoint format, made without PyTorch.

Its own writer would need a live interpreter with PyTorch loaded, which is what a rescue does not have.
"""

import math
import pickle
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stallwart.checkpoint.store.snapshot import Item

_METADATA = "torch.distributed.checkpoint.metadata"


class Stored(NamedTuple):
    """An item, whose `start` and `length` are now those of its archive in a file."""

    item: Item
    file: str


class _Code(bytes):
    """Opcodes that leave one object on the unpickler's stack."""


def tensor(item: Item) -> bytes:
    """What `torch.save` writes for a contiguous tensor whose bytes are the archive's `data/0`."""
    shape = tuple(item.shape or ())
    strides = tuple(math.prod(max(1, extent) for extent in shape[axis + 1 :]) for axis in range(len(shape)))
    key = ("storage", _name("torch.storage", "UntypedStorage"), "0", "cpu", item.length)
    storage, hooks = _Code(_encode(key) + pickle.BINPERSID), _call("collections", "OrderedDict")
    dtype = _name("torch", str(item.dtype))
    return _finish(_call("torch._utils", "_rebuild_tensor_v3", storage, 0, shape, strides, False, hooks, dtype))


def metadata(values: Mapping[str, Sequence[Stored]]) -> bytes:
    """The `.metadata` file, from the chunks that are stored under each name."""
    places = _dictionary(
        (
            _object(_METADATA, "MetadataIndex", {"fqn": name, "index": None, "offset": _size(item.corner)}),
            _object(
                "torch.distributed.checkpoint.filesystem",
                "_StorageInfo",
                {"relative_path": file, "offset": item.start, "length": item.length},
            ),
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
