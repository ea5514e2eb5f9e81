"""Picks out of a stress run everything that went wrong, in one shape."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from stallwart.diagnosis import Citation
from stallwart.evidence.stress import StressEvidence, StressRun, StressTest, Tally, WrongWord
from stallwart.findings import Finding
from stallwart.terminal.text import count

MOST_BITS_NAMED = 6


@dataclass(frozen=True, kw_only=True)
class Failure:
    test: StressTest | None
    """None when a child that ran several tests at once crashed or hung."""
    gpu: int | None
    kind: Literal["wrong", "crashed", "hung", "disagrees"]
    together: bool = False
    steps: frozenset[str] = frozenset()
    wrong_words: int = 0
    citations: list[Citation] = field(default_factory=list)


def find_failures(stress: StressEvidence) -> list[Failure]:
    return [failure for run in stress.runs for failure in _failures_of(run)] + list(_disagreements(stress))


def is_planted(word: WrongWord, tally: Tally) -> bool:
    planted = tally.planted
    return planted is not None and (word.offset, word.flipped_bits) == (planted.offset, [planted.bit])


def check_name(test: str, gpu: int | None) -> str:
    return test if gpu is None else f"{test} (GPU {gpu})"


def about_gpu(finding: Finding, gpu: int | None) -> Finding:
    if gpu is None:
        return finding
    return replace(finding, summary=f"GPU {gpu}: {finding.summary}", details={"gpu": gpu, **finding.details})


def describe_word(word: WrongWord) -> str:
    bits = word.flipped_bits
    flipped = count(len(bits), "bit")
    if len(bits) <= MOST_BITS_NAMED:
        flipped = f"bit{'s' if len(bits) > 1 else ''} {', '.join(map(str, bits))}"
    addresses = (("offset", word.offset), ("address", word.address), ("physical", word.physical_address))
    where = [f"{name} {value:#x}" for name, value in addresses if value is not None]
    if word.place:
        where.append(word.place)
    return f"{flipped} flipped at {', '.join(where)}: expected {word.expected:#018x}, read {word.actual:#018x}"


def _failures_of(run: StressRun) -> Iterator[Failure]:
    for test, tally in run.tests.items():
        planted = next((word for word in tally.wrong if is_planted(word, tally)), None)
        counts = collections.Counter({step: work.wrong_words for step, work in tally.work.items()})
        counts -= collections.Counter([planted.step] if planted else [])
        distinct: dict[object, WrongWord] = {}
        for word in tally.wrong:
            if word is not planted:
                distinct.setdefault((word.offset, word.expected ^ word.actual, word.place), word)
        if counts:
            yield Failure(
                test=test,
                gpu=run.gpu,
                kind="wrong",
                together=run.together,
                steps=frozenset(counts),
                wrong_words=counts.total(),
                citations=[_cite(run, test, word.step, describe_word(word)) for word in distinct.values()],
            )
    if run.ending == "crashed" or run.ending == "hung":
        only = next(iter(run.tests)) if len(run.tests) == 1 else None
        step = run.tests[only].step if only else None
        yield Failure(
            test=only,
            gpu=run.gpu,
            kind=run.ending,
            together=run.together,
            steps=frozenset([step] if step else []),
            citations=[_cite(run, only, step, f"{run.ending}: {run.reason}")],
        )


def _cite(run: StressRun, test: StressTest | None, step: str | None, text: str) -> Citation:
    core = None if run.core is None else f"core {run.core}"
    parts = (check_name(test or "all tests", run.gpu), step, core, "under combined load" if run.together else None)
    return Citation(source=", ".join(part for part in parts if part), text=text)


def _disagreements(stress: StressEvidence) -> Iterator[Failure]:
    """Compare the products of GPUs of one model. Without a majority, nothing says which of them is right."""
    by_product: dict[str, dict[int, set[int]]] = {}
    for run in stress.runs:
        tally = run.tests.get("compute")
        # A GPU that contradicts itself has failed already, and must not cast doubt on its siblings.
        if tally and run.gpu is not None and not tally.wrong_words:
            for product, digest in tally.digests.items():
                by_product.setdefault(product, {}).setdefault(digest, set()).add(run.gpu)
    for product, groups in by_product.items():
        largest, *others = sorted(groups.values(), key=len, reverse=True)
        if not others:
            continue
        has_majority = len(largest) > len(others[0])
        sides = " against ".join("GPU " + ", ".join(map(str, sorted(gpus))) for gpus in (largest, *others))
        for gpu in sorted(set().union(*others) | (set() if has_majority else largest)):
            citation = Citation(source=check_name("compute", gpu), text=f"{product} has different bits: {sides}")
            yield Failure(test="compute", gpu=gpu, kind="disagrees", citations=[citation])
