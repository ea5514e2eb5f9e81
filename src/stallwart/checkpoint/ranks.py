"""Collectives among the ranks that save together. One process is a group of size 1."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from stallwart.checkpoint.errors import CheckpointError

T = TypeVar("T")


class RankGroup:
    """Runs collectives on the job's default group and thread: a second group could fail where that one works."""

    def __init__(self, gpu: Any, *, distributed: bool) -> None:
        joined = distributed and dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank() if joined else 0
        self.size: int = dist.get_world_size() if joined else 1
        self._gpu = None
        if self.size > 1 and "cpu:" not in dist.get_backend_config():
            self._gpu = gpu or torch.device("cuda", torch.cuda.current_device())

    @property
    def is_destroyed(self) -> bool:
        return self.size > 1 and not dist.is_initialized()

    def all_max(self, numbers: list[int]) -> list[int]:
        """Return the largest of all ranks' numbers at each position."""
        if self.size == 1 or not numbers:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._gpu or "cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return list(tensor.tolist())

    def all_equal(self, numbers: list[int]) -> list[bool]:
        """Say at each position whether all ranks have the same number."""
        most = self.all_max([*numbers, *(~number for number in numbers)])
        return [high == ~low for high, low in zip(most, most[len(numbers) :], strict=False)]

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
                dist.all_gather_object(values, value)
        return values

    def on_all(self, work: Callable[[], T]) -> T:
        """Do the work on every rank. If it fails on one it fails on all, so that none is left waiting."""
        try:
            result = work()
        except Exception as error:
            self.gather(str(error) or type(error).__name__)
            raise
        for rank, problem in enumerate(self.gather("")):
            if problem:
                raise CheckpointError(f"on rank {rank}: {problem}")
        return result

    def on_rank_0(self, work: Callable[[], T]) -> T:
        results: list[Any] = self.gather(self.on_all(lambda: work() if self.rank == 0 else None))
        first: T = results[0]
        return first
