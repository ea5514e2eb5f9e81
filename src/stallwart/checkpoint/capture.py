"""Splits the job's state into tensors and pickles, checks the tensors, and copies all of it to a buffer."""

import enum
import functools
import io
import json
import math
import pickle
import sys
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stallwart.checkpoint.errors import CheckpointError
from stallwart.checkpoint.holders import Holder, Path, leaves
from stallwart.checkpoint.memory import Buffer
from stallwart.checkpoint.ranks import RankGroup
from stallwart.checkpoint.store import snapshot
from stallwart.checkpoint.store.snapshot import OUTLINE, Item

_ALIGNMENT = 64
_PROTOCOL = 2  # as torch.save
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


class Outline(NamedTuple):
    """Records what flattening loses of one object's state: the types of its containers and keys, and the empty ones."""

    kind: str
    tensors: list[tuple[Path, str, int, str, Any]]
    """Each one's path in the object, name, owner, device and placements."""
    pickled: bytes
    """The state, with a call of `tensor_number` for each of those."""


def tensor_number(number: int) -> Any:
    """A placeholder for a tensor, which loading replaces. Checkpoints store its module and name, so it cannot move."""
    raise NotImplementedError


class Lane(enum.IntEnum):
    """The way by which a tensor gets into the buffer. Those of one lane and type are neighbours there."""

    MIRRORED = 0
    LATE = 1
    DIRECT = 2


class Copy(NamedTuple):
    """A tensor with its place in the buffer."""

    start: int
    tensor: Any
    lane: Lane


@dataclass(slots=True)
class Piece:
    """A tensor of the state, or this rank's shard of it."""

    name: str
    path: Path
    whole: Any
    local: Any
    trained: bool
    owner: int
    corner: list[int]
    ours: bool = True
    """Whether this rank is the one to save it."""
    placements: Any = None


class StateCapture:
    """Flattens this rank's state for one snapshot, lays it out and copies it to a buffer."""

    def __init__(self, holders: Mapping[str, Holder], group: RankGroup) -> None:
        self._holders, self._group = holders, group
        self._states = {name: holder.state() for name, holder in holders.items()}
        self.pieces: list[Piece] = []
        self._values: list[tuple[str, Path, Any]] = []
        self._copies: list[Copy] = []
        self._pickles: list[tuple[int, bytes]] = []
        self.length, self._time = snapshot.DATA_OFFSET, time.time()
        names = set()
        for path, value in leaves(self._states):
            name = ".".join(map(str, path))
            while name in names:
                name += "'"
            names.add(name)
            if piece := self._piece(name, path, value):
                self.pieces.append(piece)
            else:
                self._values.append((name, path, value))
        self.gpus = {piece.local.device for piece in self.pieces if piece.local.is_cuda}

    def _piece(self, name: str, path: Path, value: Any) -> Piece | None:
        if not isinstance(value, torch.Tensor):
            return None
        trained = self._holders[str(path[0])].is_trained(path[1:])
        if is_ordinary(value):
            return Piece(name, path, value, value, trained, self._group.rank, [0] * value.ndim)
        return _shard(name, path, value, trained, self._group.rank) if is_sharded(value) else None

    @functools.cached_property
    def buffers(self) -> set[int]:
        """The addresses of the modules' buffers, which a forward pass may change."""
        return set().union(*(holder.buffers() for holder in self._holders.values()))

    def share_copies(self) -> None:
        """Have one rank save each weight that all have alike. Equality is tested, never assumed."""
        buffers = self.buffers
        alike: dict[tuple[Any, ...], list[Piece]] = {}
        for piece in self.pieces:
            # Indices and masks can differ in order alone, which a fingerprint does not show.
            weights = piece.trained and (piece.local.is_floating_point() or piece.local.dtype == torch.uint8)
            if weights and piece.whole is piece.local and piece.local.data_ptr() not in buffers:
                alike.setdefault(_identity(piece), []).append(piece)
        groups = sorted(alike.values(), key=lambda tied: (-tied[0].local.nbytes, tied[0].name))
        listed = repr([(piece.name, piece.local.dtype, piece.local.shape) for tied in groups for piece in tied])
        if not all(self._group.all_equal([len(groups), zlib.crc32(listed.encode())])):
            return
        loads = [0] * self._group.size
        sameness = self._group.all_equal(fingerprints([tied[0].local for tied in groups]))
        for tied in (tied for tied, same in zip(groups, sameness, strict=True) if same):
            rank = loads.index(min(loads))
            loads[rank] += tied[0].local.nbytes
            for piece in tied:
                piece.owner, piece.ours = 0, rank == self._group.rank

    def lay_out(self, lanes: Mapping[int, Lane] | None = None) -> None:
        """Give every item its offset in the buffer. Afterwards `length` is the size that the buffer needs.

        `lanes` are by the id of the piece.
        """
        items, starts = [], dict[tuple[Any, ...], int]()
        ways: dict[tuple[Lane, Any], list[Piece]] = {}
        for piece in (piece for piece in self.pieces if piece.ours):
            ways.setdefault(((lanes or {}).get(id(piece), Lane.DIRECT), piece.local.dtype), []).append(piece)
        for lane, piece in ((way[0], piece) for way in sorted(ways, key=lambda way: way[0]) for piece in ways[way]):
            local = piece.local
            if (start := starts.get(identity := _identity(piece))) is None:
                start = starts[identity] = self._reserve(local.nbytes - (lane is Lane.LATE))  # which leaves no gap
                self._copies.append(Copy(start, local, lane))
            form = str(local.dtype).removeprefix("torch."), list(local.shape), list(piece.whole.shape), piece.corner
            items.append(Item(piece.name, list(piece.path), piece.owner, start, local.nbytes, *form))
        for name, path, value in self._values:
            items.append(self._add_pickle(name, path, _pickled(name, value)))
        outlines = {name: tuple(self._outline(name)) for name in self._states}
        items.append(self._add_pickle(OUTLINE, (), _pickled(OUTLINE, outlines, pickle.DEFAULT_PROTOCOL)))
        self._listed = json.dumps(items).encode()
        self._pickles.append((self._reserve(len(self._listed)), self._listed))

    def _reserve(self, length: int) -> int:
        start = self.length
        self.length += (length // _ALIGNMENT + 1) * _ALIGNMENT
        return start

    def _add_pickle(self, name: str, path: Path, data: bytes) -> Item:
        start = self._reserve(len(data))
        self._pickles.append((start, data))
        return Item(name, list(path), self._group.rank, start, len(data))

    def _outline(self, name: str) -> Outline:
        pieces = [piece for piece in self.pieces if piece.path[0] == name]
        pickler = _OutlinePickler(stream := io.BytesIO(), pickle.DEFAULT_PROTOCOL)
        pickler.numbers = {id(piece.whole): number for number, piece in enumerate(pieces)}
        try:
            pickler.dump(self._states[name])
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise CheckpointError(f"{name} cannot be saved: {error}") from error
        tensors = [(p.path[1:], p.name, p.owner, str(p.local.device), p.placements) for p in pieces]
        return Outline(type(self._holders[name].subject).__name__, tensors, stream.getvalue())

    def copies(self, lane: Lane) -> list[Copy]:
        return [copy for copy in self._copies if copy.lane is lane]

    def copy_to(self, buffer: Buffer, step: int) -> None:
        """The blocking copy, of a capture without lanes."""
        self.copy_direct(buffer)
        self.synchronize()
        self.seal(buffer, step)

    def copy_direct(self, buffer: Buffer) -> None:
        snapshot.set_mark(buffer.descriptor, snapshot.Mark.VOID)
        for start, tensor, _ in sorted(self.copies(Lane.DIRECT), key=lambda copy: not copy.tensor.is_cuda):
            buffer.tensor_at(start, tensor).copy_(tensor, non_blocking=tensor.is_cuda)
        for start, data in self._pickles:
            buffer.view[start : start + len(data)] = data

    def seal(self, buffer: Buffer, step: int) -> None:
        snapshot.seal(buffer.descriptor, step, self._time, self._pickles[-1][0], self._listed)

    def synchronize(self) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)


class _OutlinePickler(pickle.Pickler):
    numbers: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        number = self.numbers.get(id(value))
        return NotImplemented if number is None else (tensor_number, (number,))


def _pickled(name: str, value: Any, protocol: int = _PROTOCOL) -> bytes:
    try:
        return pickle.dumps(value, protocol)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{name} cannot be saved: {error}") from error


def is_ordinary(tensor: Any) -> bool:
    """Say whether it is a plain dense tensor. The others, such as sparse and quantised ones, are pickled."""
    dense = type(tensor) in _ORDINARY and tensor.layout == torch.strided
    return dense and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def is_sharded(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def _identity(piece: Piece) -> tuple[Any, ...]:
    """Return a key that is the same for tied weights."""
    local = piece.local
    return local.data_ptr(), local.dtype, local.shape, local.stride(), local.is_conj()


def _shard(name: str, path: Path, whole: Any, trained: bool, rank: int) -> Piece:
    mesh, replicate = whole.device_mesh, torch.distributed.tensor.Replicate()
    placements = [replicate if each.is_partial() else each for each in whole.placements]
    settled = whole if placements == list(whole.placements) else whole.redistribute(placements=placements)
    local, position = settled.to_local(), mesh.get_coordinate()
    first_copy = position is not None and not any(
        index and placement.is_replicate() for index, placement in zip(position, placements, strict=True)
    )
    owner = int(mesh.mesh.min())
    ours = first_copy and (local.numel() > 0 or rank == owner)
    corner = list(map(int, settled.__create_chunk_list__()[0].offsets)) if ours else []
    return Piece(name, path, whole, local, trained, owner, corner, ours, placements)


def non_finite(tensors: list[Any]) -> dict[int, str]:
    """Return the positions of those that hold "NaN" or else "infinity"."""
    real, found = real_tensors(tensors), {}
    for (at, tensor), total in zip(real.items(), _reduced(list(real.values()), _totals), strict=True):
        if not math.isfinite(total):  # or the sum has only overflowed
            extremes = [float(extreme) for extreme in torch.aminmax(tensor)]
            if not all(map(math.isfinite, extremes)):
                found[at] = "NaN" if any(map(math.isnan, extremes)) else "infinity"
    return found


def real_tensors(tensors: list[Any]) -> dict[int, Any]:
    """Return those that could hold NaN or infinity, by their position and as real numbers."""
    return {
        at: torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        for at, tensor in enumerate(tensors)
        if tensor.dtype in _CHECKED and tensor.numel()
    }


def _totals(tensors: list[Any]) -> list[Any]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, math.inf))
    return [tensor.sum() for tensor in tensors]


def fingerprints(tensors: list[Any]) -> list[int]:
    """Return the sum of each tensor's bits. Two ranks' weights that differ almost surely have different sums."""
    return _reduced(tensors, lambda group: [_words(tensor).sum(dtype=torch.int64) for tensor in group])


def _words(tensor: Any) -> Any:
    flat = tensor.resolve_conj().contiguous().view(-1)
    if not flat.numel():
        return flat.new_zeros(1, dtype=torch.int64)
    offset = flat.storage_offset() * flat.element_size()
    return flat.view(next(word for word in _WORDS if not (flat.nbytes % word.itemsize or offset % word.itemsize)))


def _reduced(tensors: list[Any], reduce: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Return a number for each tensor, with one wait for each device and type."""
    groups: dict[tuple[Any, Any], list[int]] = {}
    for at, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(at)
    numbers: list[Any] = [None] * len(tensors)
    for positions in groups.values():
        for at, number in zip(positions, torch.stack(reduce([tensors[at] for at in positions])).tolist(), strict=True):
            numbers[at] = number
    return numbers
