"""Copies a snapshot from the GPU on a side stream, while the next step's forward and backward pass run.

Small tensors are copied within the GPU at once. Large weights and optimizer state are read later, and only the next
optimizer step waits for that. Anything else could change them meanwhile, through `.data` too, which no version counter
shows. So their bits are summed at once, and again as they pass through a staging area: the sums must agree.
"""

import enum
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from stallwart.checkpoint.capture import Copy, Lane, Piece, StateCapture, real_tensors
from stallwart.checkpoint.memory import Buffer

STAGING_BYTES = 64 << 20
"""Of GPU memory, for each of the two kinds of tensor."""
LARGE_BYTES = 1 << 20
_LEAST_FREE_BYTES = 1 << 30
_BYTES_A_SECOND = 4e11
"""What the sums and the staging cost the training, roughly."""
_WORD = torch.int64
_PARALLEL_STREAMS = 4
_PRIORITY = -2
"""PyTorch hands out each priority's 32 streams in turn. FSDP and NCCL use other priorities, and share none of these."""


class Outcome(enum.Enum):
    """Whether a hidden copy is of use."""

    WHOLE = enum.auto()
    CHANGED = enum.auto()
    NOT_FINITE = enum.auto()


class SideStream:
    """All that a hidden copy asks of CUDA."""

    def __init__(self, gpu: Any) -> None:
        self._gpu, self._stream = gpu, torch.cuda.Stream(gpu, priority=_PRIORITY)
        self._parallel = [torch.cuda.Stream(gpu, priority=_PRIORITY) for _ in range(_PARALLEL_STREAMS)]
        self._done, self._held = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._has_held = False

    @staticmethod
    def serves(tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    @staticmethod
    def has_room(gpu: Any) -> bool:
        return bool(torch.cuda.mem_get_info(gpu)[0] >= _LEAST_FREE_BYTES)

    def run_at_once(self, tasks: list[Callable[[], list[Any]]]) -> list[list[Any]]:
        """Queue tasks that the training waits for. On several streams, their short kernels fill each other's gaps."""
        training, results = torch.cuda.current_stream(self._gpu), []
        for stream in self._parallel:
            stream.wait_stream(training)
        for task, stream in zip(tasks, itertools.cycle(self._parallel)):
            with torch.cuda.stream(stream):
                results.append(task())
        for stream in self._parallel:
            training.wait_stream(stream)
        return results

    def run(self, work: Callable[[], None]) -> None:
        """Queue the work behind all that the training has queued so far."""
        self._stream.wait_stream(torch.cuda.current_stream(self._gpu))
        with torch.cuda.stream(self._stream):
            work()
        self._done.record(self._stream)
        self._has_held = False

    def hold_training(self) -> None:
        if not (self._has_held or torch.cuda.is_current_stream_capturing()):
            self._held.record(stream := torch.cuda.current_stream(self._gpu))
            stream.wait_event(self._done)
            self._has_held = True

    def is_done(self) -> bool:
        return bool(self._done.query())

    def wait(self) -> float:
        """Return for how many seconds it has held the training."""
        self._done.synchronize()
        return max(0, self._held.elapsed_time(self._done)) / 1000 if self._has_held and self._held.query() else 0.0


class _Chunk(NamedTuple):
    """Parts of large tensors of one type that are neighbours in the buffer, and fit the staging area together."""

    start: int
    dtype: Any
    words: list[Any]

    def sums(self) -> list[Any]:
        return [words.sum() for words in self.words]


class HiddenCopy:
    """Makes one rank's hidden copies, one at a time."""

    def __init__(self, gpu: Any) -> None:
        self.seconds = 0.0
        """What the last one has cost the training on the GPU."""
        self._side = SideStream(gpu)
        self._staging = torch.empty(STAGING_BYTES // _WORD.itemsize, dtype=_WORD, device=gpu)
        self._mirror = torch.zeros(STAGING_BYTES, dtype=torch.uint8, device=gpu)
        self._views: dict[tuple[Any, ...], Any] = {}
        self._chunks: list[_Chunk] = []
        self._before: list[list[Any]] = []
        """Other streams made these, so they must outlive the side stream's reading."""
        self._results: Any = None
        self._is_under_way = False
        self._hook = register_optimizer_step_pre_hook(self._before_update)

    @staticmethod
    def lanes(pieces: list[Piece], buffers: set[int]) -> dict[int, Lane]:
        """Choose the way of each piece, by its id. Those that are left out are copied by the training's own stream."""
        chosen, room = {}, STAGING_BYTES
        served = [piece for piece in pieces if SideStream.serves(piece.local) and piece.local.is_contiguous()]
        all_fit = sum(piece.local.nbytes + 64 for piece in served) <= room
        for piece in served:
            size, address = piece.local.nbytes, piece.local.data_ptr()
            if not size or piece.local.is_conj():
                continue
            if (all_fit or size < LARGE_BYTES) and size + 64 <= room:
                chosen[id(piece)], room = Lane.MIRRORED, room - size - 64
            elif piece.trained and address not in buffers and not (size % 64 or address % _WORD.itemsize):
                chosen[id(piece)] = Lane.LATE
        return chosen

    def start(self, capture: StateCapture, buffer: Buffer, unchecked: list[Any]) -> None:
        """`unchecked` are tensors on the GPU that take no lane, and must be finite too."""
        late = capture.copies(Lane.LATE)
        chunks = self._chunks = list(_chunks(late))
        regions = self._fill_mirror(capture.copies(Lane.MIRRORED))
        checked = [*(copy.tensor for copy in late), *(region for _, region in regions), *unchecked]
        tasks: list[Callable[[], list[Any]]] = [functools.partial(self._all_finite, checked)]
        before = self._before = self._side.run_at_once([*tasks, *(chunk.sums for chunk in chunks)])
        capture.copy_direct(buffer)

        def copy_out() -> None:
            after = []
            for start, region in itertools.chain(regions, map(self._stage, chunks)):
                buffer.tensor_at(start, region).copy_(region, non_blocking=True)
                after += [region.view(_WORD).sum()] if region.data_ptr() == self._staging.data_ptr() else []
            self._results = torch.stack([*itertools.chain(*before), *after]).to("cpu", non_blocking=True)

        self._side.run(copy_out)
        self._is_under_way, self.seconds = True, capture.length / _BYTES_A_SECOND

    def _fill_mirror(self, copies: list[Copy]) -> list[tuple[int, Any]]:
        """Return the mirror's part for each type, with its place in the buffer."""
        regions, first, known = [], copies[0].start if copies else 0, len(self._views)
        pairs = [(self._view(copy.start - first, copy.tensor), copy) for copy in copies]
        if len(self._views) != known:
            self._mirror.zero_()  # the gaps between the tensors are checked too
        for dtype, group in itertools.groupby(pairs, lambda pair: pair[0].dtype):
            views, alike = zip(*group, strict=True)
            torch._foreach_copy_(list(views), [copy.tensor for copy in alike])
            start, end = alike[0].start, alike[-1].start + alike[-1].tensor.nbytes
            regions.append((start, self._mirror[start - first : end - first].view(dtype)))
        return regions

    def _view(self, offset: int, like: Any) -> Any:
        if (view := self._views.get(key := (offset, like.dtype, like.shape))) is None:
            if len(self._views) > 1 << 17:  # a state that keeps changing its layout
                self._views.clear()
            view = self._views[key] = self._mirror[offset : offset + like.nbytes].view(like.dtype).view(like.shape)
        return view

    def _stage(self, chunk: _Chunk) -> tuple[int, Any]:
        sizes = [words.numel() for words in chunk.words]
        staged = self._staging[: sum(sizes)]
        torch._foreach_copy_(staged.split_with_sizes(sizes), chunk.words)
        return chunk.start, staged.view(chunk.dtype)

    def _all_finite(self, tensors: list[Any]) -> list[Any]:
        """Return one word on the GPU. A list of one type takes a few kernels, and a mixed one a kernel a tensor."""
        by_type: dict[Any, list[Any]] = {}
        for tensor in real_tensors(tensors).values():
            by_type.setdefault(tensor.dtype, []).append(tensor)
        finite = self._staging.new_ones(())
        for alike in by_type.values():
            finite &= torch.stack(torch._foreach_norm(alike, math.inf)).isfinite().all()
        return [finite]

    def _before_update(self, _optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Lightning gives the optimizer the forward and the backward pass as its closure."""
        if torch.compiler.is_compiling() or not self._is_under_way:
            return None
        if not callable(closure := keywords.get("closure")):
            self._side.hold_training()
            return None

        def closure_then_hold() -> Any:
            loss = closure()
            self._side.hold_training()
            return loss

        return arguments, keywords | {"closure": closure_then_hold}

    def ends_within(self, seconds: float) -> bool:
        """For a job that has failed, whose GPU may be dead or stuck."""
        end = time.monotonic() + seconds
        try:
            while not (is_done := self._side.is_done()) and time.monotonic() < end:
                time.sleep(0.002)
        except RuntimeError:
            return False
        return is_done

    def finish(self) -> Outcome:
        self.seconds += self._side.wait()
        chunks, self._chunks, self._is_under_way = self._chunks, [], False
        numbers = iter(self._results.tolist())
        is_finite = next(numbers)
        before = [sum(itertools.islice(numbers, len(chunk.words))) for chunk in chunks]
        if any((first - second) % (1 << 64) for first, second in zip(before, numbers, strict=True)):
            return Outcome.CHANGED
        return Outcome.WHOLE if is_finite else Outcome.NOT_FINITE

    def close(self) -> None:
        self._hook.remove()
        self._is_under_way = False


def _chunks(copies: list[Copy]) -> Iterator[_Chunk]:
    chunk, room = None, 0
    for start, tensor, _ in copies:
        words = tensor.view(-1).view(_WORD)
        while size := words.nbytes:
            if chunk is None or not room or chunk.dtype != tensor.dtype:
                yield from [chunk] if chunk else ()
                chunk, room = _Chunk(start, tensor.dtype, []), STAGING_BYTES
            taken = min(size, room)
            chunk.words.append(words if taken == size else words[: taken // _WORD.itemsize])
            start, room = start + taken, room - taken
            if taken == size:
                break
            words = words[taken // _WORD.itemsize :]
    yield from [chunk] if chunk else ()
