"""A checked computation on one core at a time, which lets that core reach its highest boost clock."""

from __future__ import annotations

import itertools
import os
import time
import zlib

import numpy as np

from .host_memory import Words, compare
from .task import Task

SIDE = 128
LONGEST_VISIT = 1.0
_MULTIPLIER = 0x9E3779B97F4A7C15
_MULTIPLICATIONS = 16


class HostCores:
    """Tests each core with floating-point vectors, integers and branches, whose answers are known beforehand."""

    def __init__(self, task: Task) -> None:
        self.task = task
        generator = np.random.default_rng(task.orders["seed"])
        # Sums of these stay under 2**53, so the floating-point product is exact in any order.
        left, right = generator.integers(1, 1 << 23, (2, SIDE, SIDE))
        self._left, self._right = left.astype(np.float64), right.astype(np.float64)
        self._product = (left @ right).astype(np.float64).view(np.uint64).ravel()
        self._integers = generator.integers(0, 1 << 64, SIDE * SIDE, np.uint64)
        self._multiplied = self._integers * np.uint64(pow(_MULTIPLIER, _MULTIPLICATIONS, 1 << 64))
        self._text = generator.geometric(0.3, 2 * SIDE * SIDE).astype(np.uint8).view(np.uint64)
        self._packed = zlib.compress(self._text.tobytes())

    def run(self) -> None:
        task, cores = self.task, self.task.orders["cores"]
        visit = min(LONGEST_VISIT, task.seconds / len(cores))
        task.begin("cores")
        for turn, core in enumerate(itertools.cycle(cores)):
            if task.stop.is_set() or (turn >= len(cores) and task.is_over):
                return
            os.sched_setaffinity(0, {core})
            task.core = core
            task.report()  # so that a crash is blamed on the right core
            leave = time.monotonic() + visit
            self.compute()
            while time.monotonic() < leave and not task.is_over:
                self.compute()
            if turn < len(cores):
                task.tally["cores"].append(core)

    def compute(self) -> None:
        product = (self._left @ self._right).view(np.uint64).ravel()
        if self.task.must_plant:
            index, bit = self.task.choose_bit(product.nbytes)
            product[index] ^= np.uint64(1 << bit)
        self._check("matrix product", self._product, product, 2 * SIDE**3)
        integers = self._integers.copy()
        for _ in range(_MULTIPLICATIONS):
            integers *= np.uint64(_MULTIPLIER)
        self._check("integer products", self._multiplied, integers, _MULTIPLICATIONS * len(integers))
        try:
            text = np.frombuffer(zlib.decompress(self._packed), np.uint64)
        except zlib.error:  # the stream's own checksum noticed first
            self.task.found(1, [])
            self.task.tally["notes"] = [f"Decompression failed on core {self.task.core}."]
        else:
            self._check("decompression", self._text, text, 0)

    def _check(self, name: str, expected: Words, actual: Words, operations: int) -> None:
        count, words = compare(expected, actual, self.task.room_for_words)
        if count:
            self.task.found(count, [{**word, "place": f"{name} on core {self.task.core}"} for word in words])
        self.task.credit(bytes_verified=actual.nbytes, operations=operations)
