"""Finds the failures of a stress run, and works out from them which part is at fault."""

import collections
import functools
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from stallwart.assessment import DECISIVE, HINT, STRONG, USES_GPU, Assessment, Clue
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.stress.health import health_findings
from stallwart.diagnosis import Citation, Culprit, Symptom
from stallwart.evidence.stress import StressEvidence, StressResult, StressRun, StressTest, WrongWord
from stallwart.findings import Finding
from stallwart.util.text import count

MOST_BITS_NAMED = 6
HOST, GPU, GPU_MEMORY, LINK = "hardware.host", "hardware.gpu", "hardware.gpu_memory", "hardware.gpu_lost"
POWER, OVERCLOCK, DRIVER = "hardware.thermal_power", "hardware.overclock", "platform.driver_bug"
GPU_CAUSES = frozenset({GPU, GPU_MEMORY, LINK, OVERCLOCK})
_LOAD_STEPS = frozenset({"bursts", "launches"})
_HOST_REMEDY = (
    "Turn off XMP, EXPO and any CPU overclock or undervolt, update the BIOS, and run "
    "`stallwart stress --only host-memory` again. If it still fails, "
)
_NEXT_TESTS = {
    HOST: "Run `stallwart stress --only host-memory --hours 1`, or MemTest86+ overnight.",
    GPU: "Repeat the test at default clocks with the card in another slot or machine. See if the errors follow.",
    GPU_MEMORY: "Repeat the test at the default memory clock. If it still fails, the card is faulty.",
    OVERCLOCK: "Repeat the test without any clock offset or undervolt, or with the clocks capped by `nvidia-smi -lgc`.",
    POWER: "Repeat the test one GPU at a time (`--gpus 0`), or at a power limit a third lower (`nvidia-smi -pl`).",
    LINK: "Move the card to another slot and run `stallwart stress --only transfer`.",
}
_MOST_CITATIONS = 8
_VERBS = {"wrong": "got wrong data", "crashed": "crashed", "hung": "hung", "disagrees": "differed from other GPUs"}
_MOST_NAMED = 3


class StressFailure(Struct, frozen=True, kw_only=True):
    """One way in which one test failed on a GPU or on the host."""

    test: StressTest | None
    """None when a child that ran several tests at once crashed or hung."""
    gpu: int | None
    kind: Literal["wrong", "crashed", "hung", "disagrees"]
    together: bool = False
    steps: frozenset[str] = frozenset()
    wrong_words: int = 0
    citations: list[Citation] = []


def find_failures(stress: StressEvidence) -> list[StressFailure]:
    return [failure for run in stress.runs for failure in _failures_of(run)] + list(_disagreements(stress))


def is_planted(word: WrongWord, result: StressResult) -> bool:
    planted = result.planted
    return planted is not None and (word.offset, word.flipped_bits) == (planted.offset, [planted.bit])


def check_name(test: str, gpu: int | None) -> str:
    return test if gpu is None else f"{test} (GPU {gpu})"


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


def _failures_of(run: StressRun) -> Iterator[StressFailure]:
    failure = functools.partial(StressFailure, gpu=run.gpu, together=run.together)
    for test, result in run.tests.items():
        planted = next((word for word in result.wrong if is_planted(word, result)), None)
        counts = collections.Counter({step: work.wrong_words for step, work in result.work.items()})
        counts -= collections.Counter([planted.step] if planted else [])
        distinct: dict[object, WrongWord] = {}
        for word in result.wrong:
            if word is not planted:
                distinct.setdefault((word.offset, word.expected ^ word.actual, word.place), word)
        if counts:
            citations = [_cite(run, test, word.step, describe_word(word)) for word in distinct.values()]
            words = counts.total()
            yield failure(test=test, kind="wrong", steps=frozenset(counts), wrong_words=words, citations=citations)
    if run.ending == "crashed" or run.ending == "hung":
        only = next(iter(run.tests)) if len(run.tests) == 1 else None
        step = run.tests[only].step if only else None
        citations = [_cite(run, only, step, f"{run.ending}: {run.reason}")]
        yield failure(test=only, kind=run.ending, steps=frozenset([step] if step else []), citations=citations)


def _cite(run: StressRun, test: StressTest | None, step: str | None, text: str) -> Citation:
    core = None if run.core is None else f"core {run.core}"
    parts = (check_name(test or "all tests", run.gpu), step, core, "under combined load" if run.together else None)
    return Citation(source=", ".join(part for part in parts if part), text=text)


def _disagreements(stress: StressEvidence) -> Iterator[StressFailure]:
    """Compare the products of GPUs of one model. Without a majority, nothing says which of them is right."""
    by_product: dict[str, dict[int, set[int]]] = {}
    for run in stress.runs:
        result = run.tests.get("compute")
        # A GPU that contradicts itself has failed already, and must not cast doubt on its siblings.
        if result and run.gpu is not None and not result.wrong_words:
            for product, digest in result.digests.items():
                by_product.setdefault(product, {}).setdefault(digest, set()).add(run.gpu)
    for product, groups in by_product.items():
        largest, *others = sorted(groups.values(), key=len, reverse=True)
        if not others:
            continue
        has_majority = len(largest) > len(others[0])
        sides = " against ".join("GPU " + ", ".join(map(str, sorted(gpus))) for gpus in (largest, *others))
        for gpu in sorted(set().union(*others) | (set() if has_majority else largest)):
            citation = Citation(source=check_name("compute", gpu), text=f"{product} has different bits: {sides}")
            yield StressFailure(test="compute", gpu=gpu, kind="disagrees", citations=[citation])


def blame(stress: StressEvidence, failures: list[StressFailure]) -> dict[int | None, list[Clue]]:
    """Return the clues from each GPU's failures and, under None, from the host's. The strongest comes first."""
    clues: dict[int | None, list[Clue]] = {}
    for gpu in dict.fromkeys(failure.gpu for failure in failures):
        own = [failure for failure in failures if failure.gpu == gpu]
        found = _host_clues(own) if gpu is None else _FailingGpu(stress, failures, gpu).clues()
        clues[gpu] = sorted(found, key=lambda clue: -clue.weight)
    return clues


def _citations(failures: list[StressFailure]) -> list[Citation]:
    """Return each failure's first citation before anyone's second."""
    ranked = [(rank, citation) for failure in failures for rank, citation in enumerate(failure.citations)]
    return [citation for _, citation in sorted(ranked, key=lambda pair: pair[0])[:_MOST_CITATIONS]]


def _host_clues(failures: list[StressFailure]) -> Iterator[Clue]:
    evidence = _citations(failures)
    if wrong := [failure for failure in failures if failure.kind == "wrong"]:
        in_cores = all(failure.steps == {"cores"} for failure in wrong)
        yield Clue(
            cause=HOST,
            weight=DECISIVE,
            proof=True,
            evidence=evidence,
            summary="The CPU got a computation wrong that fits in its caches."
            if in_cores
            else "The host's memory, or the CPU's path to it, returned wrong data in a test that uses no GPU.",
            remedy=_HOST_REMEDY + ("the CPU is faulty." if in_cores else "try one RAM stick at a time."),
        )
    else:
        # A worker that falls silent may only have been starved or swapped out.
        crashed = any(failure.kind == "crashed" for failure in failures)
        yield Clue(cause=HOST, weight=STRONG if crashed else HINT, evidence=evidence, next_test=_NEXT_TESTS[HOST])
    if all(failure.together for failure in failures):
        yield Clue(cause=POWER, weight=HINT, evidence=evidence)


class _FailingGpu:
    """One failing GPU, beside what the host and its siblings did."""

    def __init__(self, stress: StressEvidence, failures: list[StressFailure], gpu: int) -> None:
        self.stress = stress
        self.gpu = gpu
        self.all_failures = failures
        self.failures = [failure for failure in failures if failure.gpu == gpu]
        self.host_is_bad = any(failure.gpu is None and failure.kind != "hung" for failure in failures)
        tests = {failure.test for failure in self.failures}
        self.failing_siblings = {f.gpu for f in failures if f.test in tests and f.gpu not in (None, gpu)}
        self.healthy_siblings = [
            other
            for other in sorted({run.gpu for run in stress.runs if run.gpu is not None})
            if all(self._passed(test or "compute", other) for test in tests)
            and not any(failure.gpu == other for failure in failures)
        ]

    def clues(self) -> Iterator[Clue]:
        wrong_in = {failure.test for failure in self.failures if failure.kind == "wrong"}
        # The CPU's reference, and every launch and copy, depend on the host. Comparisons on the device do not.
        wrong_on_device = "gpu-memory" in wrong_in or any(
            failure.test == "compute" and failure.kind == "wrong" and failure.steps != {"reference"}
            for failure in self.failures
        )
        if self.host_is_bad and not wrong_on_device:
            yield self._clue(HOST, STRONG)
        elif all(failure.test == "transfer" for failure in self.failures):
            yield from self._transfers()
        elif self.failing_siblings and not self.healthy_siblings:
            yield from self._all_alike()
        elif "gpu-memory" in wrong_in:
            yield self._own(GPU_MEMORY, "returned other data from its memory than was written there")
            yield self._clue(OVERCLOCK, HINT)
        elif all(failure.together for failure in self.failures) and self._passed("compute", self.gpu):
            yield self._clue(POWER, STRONG, "Parts that passed alone failed with the whole machine under load.")
            yield self._clue(GPU, 2 * HINT if self.healthy_siblings else HINT)
        elif all(failure.steps and failure.steps <= _LOAD_STEPS for failure in self.failures):
            yield self._own(OVERCLOCK, "failed only when its load changed quickly, as cards short of voltage do")
            yield from (self._clue(POWER, HINT), self._clue(GPU, HINT))
        elif wrong_on_device or self.healthy_siblings:
            yield self._own(GPU, "gave wrong results" if wrong_on_device else "failed")
            yield self._clue(OVERCLOCK, HINT)
        else:
            yield self._clue(GPU, 2 * HINT)
            yield from (self._clue(cause, HINT) for cause in (OVERCLOCK, DRIVER, HOST))

    def _transfers(self) -> Iterator[Clue]:
        replays = next((gpu.pcie_replays for gpu in self.stress.gpus if gpu.identity.index == self.gpu), None)
        if replays or (self.healthy_siblings and not self.failing_siblings):
            clue = self._own(LINK, "failed only in transfers, which points to its PCIe link")
            clue.remedy = "Reseat the card, remove any riser, or set the slot one PCIe generation lower in the BIOS."
            yield from (clue, self._clue(HOST, HINT))
        elif self.failing_siblings:
            yield self._clue(HOST, STRONG, "Transfers failed on several GPUs, which have the host in common.")
        else:
            yield from (self._clue(HOST, 2 * HINT), self._clue(LINK, 1.5 * HINT))
        if not self._passed("gpu-memory", self.gpu):
            yield self._clue(GPU_MEMORY, HINT)

    def _all_alike(self) -> Iterator[Clue]:
        # Clues add up, and ten GPUs that fail alike say no more than two.
        share = 1 / (1 + len(self.failing_siblings))
        if all(failure.kind == "disagrees" for failure in self.failures):
            yield self._clue(GPU, 2 * HINT * share, "GPUs of one model disagree, and nothing shows which is right.")
            return
        yield self._clue(POWER, 2.5 * HINT * share, "Every GPU failed, which points to what they share, such as power.")
        yield from (self._clue(cause, 1.5 * HINT * share) for cause in (DRIVER, HOST, OVERCLOCK))

    def _own(self, cause: str, what: str) -> Clue:
        clue = self._clue(cause, STRONG + HINT * bool(self.healthy_siblings), f"GPU {self.gpu} {what}.")
        if self.healthy_siblings:
            text = f"GPU {', '.join(map(str, self.healthy_siblings))} passed the same tests"
            clue.evidence.insert(1, Citation(source="other GPUs", text=text))
        return clue

    def _clue(self, cause: str, weight: float, summary: str | None = None) -> Clue:
        evidence = _citations(self.failures)
        if cause == HOST and self._passed("gpu-memory", self.gpu):
            evidence.insert(1, Citation(source=check_name("gpu-memory", self.gpu), text="no errors on the device"))
        return Clue(cause=cause, weight=weight, summary=summary, evidence=evidence, next_test=_NEXT_TESTS.get(cause))

    def _passed(self, test: StressTest, gpu: int) -> bool:
        """Whether the test, run alone, verified something and found nothing."""
        results = [run.tests.get(test) for run in self.stress.runs if run.gpu == gpu and not run.together]
        worked = any(result.bytes_verified for result in results if result)
        return worked and not any((f.test, f.gpu, f.together) == (test, gpu, False) for f in self.all_failures)


def assess_stress(stress: StressEvidence, knowledge: Knowledge) -> Assessment:
    failures = find_failures(stress)
    alarms = [finding for finding in health_findings(stress, knowledge) if finding.status in ("warn", "fail")]
    severe = [finding for finding in alarms if finding.status == "fail"]
    blamed = blame(stress, failures)
    clues = [clue for own in blamed.values() for clue in own]
    return Assessment(
        symptom=_symptom(stress, failures, severe),
        headline=_headline(stress, failures, alarms),
        culprit=_culprit(stress, blamed, severe),
        clues=clues + [clue for alarm in alarms for clue in _sensor_clues(alarm)],
        tags={USES_GPU} if stress.gpus else set(),
    )


def _sensor_clues(alarm: Finding) -> list[Clue]:
    # A driver that hangs, or a GPU that is merely "faulty", may only be the consequence of what the tests show.
    is_specific = alarm.status == "fail" and alarm.cause not in (GPU, DRIVER)
    weights = alarm.details.get("weights") or {alarm.cause: DECISIVE if is_specific else 1.5 * HINT}
    evidence = [Citation(source=alarm.check, text=alarm.summary)]
    return [Clue(cause=cause, weight=weight, evidence=evidence) for cause, weight in weights.items() if cause]


def _symptom(stress: StressEvidence, failures: list[StressFailure], severe: list[Finding]) -> Symptom | None:
    if failures:
        first = failures[0]
        if first.kind == "crashed":
            return "native_crash" if first.gpu is None else "cuda_fault"
        return "hang" if first.kind == "hung" else "wrong_result"
    if severe:
        return "hang" if stress.driver_hang else "cuda_fault"
    return None


def _headline(stress: StressEvidence, failures: list[StressFailure], alarms: list[Finding]) -> str:
    severe = [alarm for alarm in alarms if alarm.status == "fail"]
    events = [f"{check_name(f.test or 'the combined load', f.gpu)} {_VERBS[f.kind]}" for f in failures]
    events = list(dict.fromkeys(events or (f"{finding.check}: {finding.summary}" for finding in severe)))
    if events:
        more = f", and {len(events) - _MOST_NAMED} more" if len(events) > _MOST_NAMED else ""
        return f"Stress test failed: {', '.join(events[:_MOST_NAMED])}{more}"
    if warnings := ", ".join(dict.fromkeys(alarm.check for alarm in alarms)):
        return f"No stress test failed, but there are warnings: {warnings}"
    if any(result.bytes_verified for run in stress.runs for result in run.tests.values()):
        return f"The stress tests that ran found no fault{' of the machine' * stress.self_test}"
    return "No stress test could be run"


def _culprit(stress: StressEvidence, blamed: dict[int | None, list[Clue]], severe: list[Finding]) -> Culprit | None:
    suspects = {gpu for gpu, clues in blamed.items() if clues[0].cause in GPU_CAUSES}
    host_is_bad = any(clues[0].cause == HOST for clues in blamed.values())
    if not host_is_bad:
        suspects |= {finding.details.get("gpu") for finding in severe}
    gpus = [record.identity for record in stress.gpus if record.identity.index in suspects]
    host = stress.host.name if stress.host else None
    if len(gpus) == 1:
        return Culprit(host=host, gpu=gpus[0].uuid or f"GPU {gpus[0].index}")
    return Culprit(host=host) if host and (blamed or severe) else None
