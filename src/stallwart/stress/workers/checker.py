"""Launches the kernels of kernels.cu on one stream, and reads what they found wrong."""

from __future__ import annotations

import ctypes
from typing import Any, Callable

from .card import Card
from .patterns import ONES, Sweep
from .task import WORD, Task

THREADS, PAIRS_A_THREAD, MOST_LOGGED = 256, 4, 32
_Word = ctypes.c_uint64


class _SweepJob(ctypes.Structure):
    _fields_ = (
        *((name, _Word) for name in ("data", "pairs", "first_word")),
        *((name, _Word * 3) for name in ("expected", "written")),
        *((name, _Word) for name in ("descending", "log")),
    )


class _ComparisonJob(ctypes.Structure):
    _fields_ = tuple((name, _Word) for name in ("data", "golden", "pairs", "log"))


class Checker:
    """Launches the checking kernels on its own stream, and collects the wrong words that they log."""

    def __init__(self, card: Card, task: Task) -> None:
        self.card = card
        self.task = task
        self.stream = card.new_stream()
        with card.using(self.stream):
            self._log = card.allocate((1 + 3 * MOST_LOGGED) * WORD).zero_()

    def sweeper(self, words: Any, sweep: Sweep, offset: int = 0) -> Callable[[], None]:
        """Return a function that launches the sweep over `words`, which lie `offset` bytes into the whole buffer."""
        job = _SweepJob(words.data_ptr(), len(words) // 2, offset // WORD, *sweep, self._log.data_ptr())
        return self._launcher("sweep", job)

    def comparer(self, words: Any, golden: Any) -> Callable[[], None]:
        job = _ComparisonJob(words.data_ptr(), golden.data_ptr(), len(words) // 2, self._log.data_ptr())
        return self._launcher("compare", job)

    def collect(self, locate: Callable[[int], dict[str, Any]]) -> int:
        """Wait for the stream, record its wrong words with what `locate` knows of their offsets, and count them."""
        with self.card.using(self.stream):
            self.stream.synchronize()  # a blocking copy alone would hold up the other threads' calls into the driver
            count, *entries = (word & ONES for word in self._log.tolist())
            if count:
                self._log.zero_()
        logged = list(zip(entries[0::3], entries[1::3], entries[2::3]))[:count]
        words = [
            {"offset": index * WORD, "expected": expected, "actual": actual, **locate(index * WORD)}
            for index, expected, actual in sorted(logged)
        ]
        if count:
            self.task.found(count, words)
        return int(count)

    def _launcher(self, kernel: str, job: ctypes.Structure) -> Callable[[], None]:
        blocks = -(-job.pairs // (THREADS * PAIRS_A_THREAD))
        return self.card.launcher(kernel, blocks, THREADS, job, self.stream)


def flip(words: Any, index: int, bit: int) -> None:
    words[index : index + 1].bitwise_xor_(ctypes.c_int64(1 << bit).value)


def is_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error)
