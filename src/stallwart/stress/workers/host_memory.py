"""The host-memory test: one core's share of the memory, and a checked computation on each core in turn."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import struct
import time
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .patterns import ADDRESS, CONSTANT, FIRST, Pattern, Sweep, march
from .task import MIB, WORD, Task, Unable

Words = NDArray[np.uint64]
BLOCK = 256 << 10
"""Checked and rewritten while it is in the core's own cache, so RAM sees one read and one write of it a sweep."""
BLOCK_WORDS = BLOCK // WORD
BLOCKS_A_CREDIT = 128
HUGE_PAGE = 2 * MIB
GROWTH_SHARE = 0.25
LEAST_BYTES, TIMES_THE_CACHE = 64 * MIB, 8
_LINE = 64
SIDE = 128
LONGEST_VISIT = 1.0
_MULTIPLIER = 0x9E3779B97F4A7C15
_MULTIPLICATIONS = 16

# numpy has no comparison that writes no result, and libc's is vectorised for the CPU at hand.
_libc = ctypes.PyDLL(None)
_memcmp, _memset = _libc.memcmp, _libc.memset
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memset.argtypes = (ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t)


class _Constant:
    def __init__(self, pattern: Pattern) -> None:
        self._value = np.uint64(pattern.mask)
        self._byte = pattern.mask & 0xFF
        self._line = bytes([self._byte]) * _LINE

    def write(self, number: int, block: Words, address: int) -> None:
        _memset(address, self._byte, BLOCK)

    def check(self, number: int, block: Words, address: int) -> tuple[Words, Words] | None:
        """Return what was expected and what was read, if they differ."""
        # A right first line that equals each next one: no second buffer has to pass through the cache.
        if _memcmp(address, self._line, _LINE) or _memcmp(address, address + _LINE, BLOCK - _LINE):
            return np.full_like(block, self._value), block
        return None


class _Tiled:
    """A pattern as one tile XORed with a key for each block: exact for addresses, and as good as a hash for noise."""

    def __init__(self, pattern: Pattern, tile: Words) -> None:
        self._pattern = pattern
        self._tile = tile
        self._tile_address = tile.ctypes.data
        self._key = np.zeros((), np.uint64)

    def write(self, number: int, block: Words, address: int) -> None:
        self._key[()] = self._pattern.word(number * BLOCK_WORDS)
        np.bitwise_xor(self._tile, self._key, block)

    def check(self, number: int, block: Words, address: int) -> tuple[Words, Words] | None:
        self._key[()] = self._pattern.word(number * BLOCK_WORDS)
        np.bitwise_xor(block, self._key, block)
        if _memcmp(address, self._tile_address, BLOCK):
            return self._tile ^ self._key, block ^ self._key
        return None


class HostMemory:
    """The `host-memory` test of one buffer, pinned to one core."""

    def __init__(self, task: Task) -> None:
        self.task = task
        task.core = task.orders["core"]
        task.tally["cache_bytes"] = task.orders["cache_bytes"]
        os.sched_setaffinity(0, {task.orders["core"]})
        # Keeps room for the thread that runs the test, if the address space is limited.
        set_aside = _allocate(4 * LEAST_BYTES)
        self.blocks = _allocate(task.orders["host_bytes"]).reshape(-1, BLOCK_WORDS)
        self.address: int = self.blocks.ctypes.data
        del set_aside
        self._offsets, self._noise = _allocate(2 * BLOCK).reshape(2, BLOCK_WORDS)
        self._offsets[:] = np.arange(0, BLOCK, WORD, dtype=np.uint64)
        self._noise[:] = np.frombuffer(task.random.getrandbits(8 * BLOCK).to_bytes(BLOCK, "little"), np.uint64)

    def run(self) -> None:
        self.grow()
        _plant(self.task, self.blocks.reshape(-1))
        for sweep in march(self.task):
            self.sweep(sweep)

    def grow(self) -> None:
        """Fill as much of the buffer as fits in the time: the first touch of a page is far slower than its test."""
        task, first, filled = self.task, self._filler(FIRST), 0
        least = max(LEAST_BYTES, TIMES_THE_CACHE * (task.orders["cache_bytes"] or 0))
        task.begin("fill")
        while filled < len(self.blocks) and not task.stop.is_set():
            if filled * BLOCK >= least and task.elapsed > GROWTH_SHARE * task.seconds:
                break
            first.write(filled, self.blocks[filled], self.address + filled * BLOCK)
            filled += 1
            task.tally["buffer_bytes"] = filled * BLOCK
            task.credit(bytes_moved=BLOCK)
        self.blocks = self.blocks[:filled]

    def sweep(self, sweep: Sweep) -> None:
        check, write = self._filler(sweep.expected).check, self._filler(sweep.written).write
        numbers = range(len(self.blocks))[:: -1 if sweep.descending else 1]
        for start in range(0, len(numbers), BLOCKS_A_CREDIT):
            batch = numbers[start : start + BLOCKS_A_CREDIT]
            for number in batch:
                block, address = self.blocks[number], self.address + number * BLOCK
                mismatch = check(number, block, address)
                if mismatch:
                    self._locate(number, *mismatch)
                write(number, block, address)
            self.task.credit(bytes_verified=len(batch) * BLOCK, bytes_moved=2 * len(batch) * BLOCK)
            if self.task.stop.is_set():
                return

    def _filler(self, pattern: Pattern) -> _Constant | _Tiled:
        if pattern.kind == CONSTANT:
            return _Constant(pattern)
        return _Tiled(pattern, self._offsets if pattern.kind == ADDRESS else self._noise)

    def _locate(self, number: int, expected: Words, actual: Words) -> None:
        count, words = compare(expected, actual, self.task.room_for_words)
        for word in words:
            word["offset"] += number * BLOCK
            word["address"] = self.address + word["offset"]
            word["physical_address"] = _physical_address(word["address"])
        self.task.found(max(1, count), words)  # a misread that a second look does not repeat is an error too


class HostCores:
    """Tests each core with floating-point vectors, integers and branches, whose answers are known beforehand.

    Only one core works at a time, which lets it reach its highest boost clock.
    """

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
        _plant(self.task, product)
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


def _plant(task: Task, words: Words) -> None:
    if task.must_plant and len(words):
        index, bit = task.choose_bit(words.nbytes)
        words[index] ^= np.uint64(1 << bit)


def compare(expected: Words, actual: Words, most: int) -> tuple[int, list[dict[str, Any]]]:
    """Return how many words differ, and the first `most` of them."""
    wrong = np.flatnonzero(expected != actual)
    first = wrong[:most].tolist()
    return len(wrong), [{"offset": i * WORD, "expected": int(expected[i]), "actual": int(actual[i])} for i in first]


def _allocate(byte_count: int) -> Words:
    """Reserve memory without touching it, aligned so that the kernel can back it with huge pages."""
    byte_count -= byte_count % BLOCK
    try:
        region = mmap.mmap(-1, byte_count + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        if byte_count > LEAST_BYTES:  # under `ulimit -v`, or where the kernel does not overcommit
            return _allocate(byte_count * 3 // 4)
        raise Unable(f"could not reserve {byte_count // MIB} MiB: {error.strerror}") from None
    with contextlib.suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    words = np.frombuffer(region, np.uint64)
    start = -words.ctypes.data % HUGE_PAGE // WORD
    return words[start : start + byte_count // WORD]


def _physical_address(address: int) -> int | None:
    """The kernel shows page frames only to root; others read 0."""
    page, within = divmod(address, mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            (entry,) = struct.unpack("Q", os.pread(pagemap.fileno(), 8, page * 8))
    except (OSError, struct.error):
        return None
    frame: int = entry & ((1 << 55) - 1)
    return frame * mmap.PAGESIZE + within if frame and entry >> 63 else None
