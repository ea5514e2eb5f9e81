"""Matrix products, bursts from idle to full load, and storms of tiny launches."""

from __future__ import annotations

import functools
import itertools
import math
import time
from typing import Any, Callable, NamedTuple

import torch

from .card import Card
from .checker import Checker, flip
from .patterns import BLANK, Sweep, random_pattern
from .task import WORD, Task

BATCH_SECONDS = 0.05
LONGEST_CYCLE = 30.0
BURST_PERIODS = (0.02, 0.1, 0.25, 1.0)
STORM_BYTES = 4096
STORM_PATTERNS, STORM_LAPS = 61, 64
REFERENCE_LINES = 256


class Format(NamedTuple):
    """A number format in which products are tested."""

    name: str
    dtype: Any
    tolerance: float
    """Of an element's size plus that of a typical one: several times what rounding can do."""


FP32, TF32 = Format("fp32", torch.float32, 2**-13), Format("tf32", torch.float32, 2**-7)
BF16, FP16 = Format("bf16", torch.bfloat16, 2**-5), Format("fp16", torch.float16, 2**-7)


def formats_of(card: Card) -> list[Format]:
    """The fastest comes last."""
    if card.capability >= (8, 0):
        return [FP32, TF32, BF16]
    return [FP32, FP16] if card.capability >= (7, 0) else [FP32]


def matrix_side(card: Card) -> int:
    """Large enough to fill the chip, small enough for a display's watchdog and for half of the free memory."""
    side = 8192 if card.multiprocessors >= 64 else 4096 if card.multiprocessors >= 16 else 2048
    while 64 * side * side > card.free_bytes() // 2 and side > 64:
        side //= 2
    return side


class Product:
    """One product, repeated. cuBLAS gives the same bits each time, so every repeat must equal the first."""

    def __init__(self, checker: Checker, form: Format, side: int) -> None:
        self.checker, self.task, self.form, self.side = checker, checker.task, form, side
        card, seed = checker.card, self.task.orders["seed"]
        # A comparison costs the same at any depth, so a deep product leaves it a small share of the time.
        self.depth = 2 * side
        self.operations = 2 * side * side * self.depth
        self.task.begin(form.name)
        generator = torch.Generator(card.device).manual_seed(seed)
        inputs = torch.randn(2, side, self.depth, generator=generator, device=card.device, dtype=form.dtype)
        self.left, self.right = inputs[0], inputs[1].t()
        self.golden, self.result = torch.full((2, side, side), math.nan, device=card.device, dtype=form.dtype)
        self.words, golden_words = (matrix.view(-1).view(torch.int64) for matrix in (self.result, self.golden))
        self._compare = checker.comparer(self.words, golden_words)
        self._seconds_each = BATCH_SECONDS
        self.multiply(self.golden)
        name = f"the {form.name} product of side {side} and seed {seed} on {card.name} ({card.multiprocessors} SMs)"
        self.task.tally["digests"][name] = int(golden_words.sum())
        self._check_on_cpu()

    def multiply(self, into: Any) -> None:
        torch.backends.cuda.matmul.allow_tf32 = self.form is TF32
        torch.matmul(self.left, self.right, out=into)

    def repeat(self, seconds: float = BATCH_SECONDS) -> None:
        started, count = time.monotonic(), max(1, round(seconds / self._seconds_each))
        for _ in range(count):
            self.multiply(self.result)
            if self.task.must_plant:
                flip(self.words, *self.task.choose_bit(len(self.words) * WORD))
            self._compare()
        self.checker.collect(self._locate)
        self._seconds_each = (time.monotonic() - started) / count
        self.task.credit(operations=count * self.operations, bytes_verified=count * len(self.words) * WORD)

    def _check_on_cpu(self) -> None:
        """Recompute in float64 a grid of elements fine enough to hit every tile of the product."""
        self.task.begin("reference")
        band = max(1, self.side // REFERENCE_LINES)
        rows, columns = ([at + self.task.random.randrange(band) for at in range(0, self.side, band)] for _ in range(2))
        exact = self.left[rows].cpu().double() @ self.right.t()[columns].cpu().double().t()
        actual = self.golden[rows][:, columns].cpu()
        is_close = (actual.double() - exact).abs() <= self.form.tolerance * (exact.abs() + math.sqrt(self.depth))
        wrong = (~is_close).nonzero().tolist()
        words = []
        for row, column in wrong[: self.task.room_for_words]:
            offset = (rows[row] * self.side + columns[column]) * actual.element_size()
            expected = _bits(exact[row, column].to(actual.dtype))
            words.append({"offset": offset, "expected": expected, "actual": _bits(actual[row, column])})
        if wrong:
            self.task.found(len(wrong), [{**word, **self._locate(word["offset"])} for word in words])
        self.task.credit(elements=actual.numel())

    def _locate(self, offset: int) -> dict[str, Any]:
        row, column = divmod(offset // self.result.element_size(), self.side)
        return {"place": f"{self.form.name} product, row {row}, from column {column}"}


def _bits(number: Any) -> int:
    return int.from_bytes(bytes(number.reshape(1).view(torch.uint8).tolist()), "little")


class Storm:
    """Many tiny launches. Each checks what the last wrote, so one that is lost, repeated or out of order shows."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self._words = checker.card.allocate(STORM_BYTES)
        patterns = [random_pattern(checker.task) for _ in range(STORM_PATTERNS)]
        checker.sweeper(self._words, Sweep(BLANK, patterns[0]))()
        ring = zip(patterns, patterns[1:] + patterns[:1])
        self._launches = [checker.sweeper(self._words, Sweep(*pair)) for pair in ring] * STORM_LAPS

    def repeat(self) -> None:
        for launch in self._launches:
            launch()
        self.checker.collect(lambda offset: {"address": self._words.data_ptr() + offset})
        self.checker.task.credit(launches=len(self._launches), bytes_verified=len(self._launches) * STORM_BYTES)


class Compute:
    """The `compute` test on one GPU."""

    def __init__(self, task: Task, card: Card) -> None:
        self.task = task
        self.checker = Checker(card, task)
        side = matrix_side(card)
        with card.using(self.checker.stream):
            # Without tensor cores, a product of full size would take over ten times as long.
            self.products = [
                Product(self.checker, form, side // 2 if form is FP32 else side) for form in formats_of(card)
            ]
            self.storm = Storm(self.checker)

    def run(self) -> None:
        task = self.task
        steps: list[tuple[str, float, Callable[[], None]]] = [
            (product.form.name, 3 / len(self.products), product.repeat) for product in self.products
        ]
        if not task.orders["together"]:  # beside other load, the GPU is never idle
            steps += [("bursts", 1.25, functools.partial(self._burst, self.products[-1]))]
            steps += [("launches", 0.75, self.storm.repeat)]
        unit = task.seconds / math.ceil(task.seconds / LONGEST_CYCLE) / sum(share for _, share, _ in steps)
        until = 0.0
        with self.checker.card.using(self.checker.stream):
            for turn, (name, share, work) in enumerate(itertools.cycle(steps)):
                if task.stop.is_set() or (turn >= len(steps) and task.is_over):
                    return
                until += share * unit
                task.begin(name)
                task.report()
                work()
                while task.elapsed < until and not task.is_over:
                    work()

    def _burst(self, product: Product) -> None:
        """Every GPU goes by the machine's clock, so that all hit the power supply in the same instant."""
        now = time.monotonic()
        period = min(BURST_PERIODS[int(now) % len(BURST_PERIODS)], self.task.seconds / 8)
        self.task.stop.wait(period - now % period)
        product.repeat(period / 4)
