"""The findings of a stress run: one for each test on each GPU or the host."""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, get_args

import msgspec

from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.stress.blame import StressFailure, blame, describe_word, find_failures, is_planted
from stallwart.diagnose.stress.health import about_gpu, health_findings
from stallwart.diagnosis import Citation
from stallwart.evidence.stress import StressEvidence, StressResult, StressRun, StressTest, Work
from stallwart.findings import Check, Finding
from stallwart.util.text import count, duration, size

TOGETHER = "together"
CHECKS: tuple[str, ...] = (*get_args(StressTest), TOGETHER)
LEAST_GPU_COVERAGE = 0.9
LEAST_TIMES_THE_CACHE = 4
MOST_CITATIONS = 32
_NOT_FORMATS = ("reference", "bursts", "launches")
_NOT_RULED_OUT = {
    "gpu-memory": "faults in memory that was in use, or that need hours of heat",
    "compute": "faults that take hours, or that only other kernels provoke",
    "transfer": "a link that fails rarely, or broken copies between GPUs (`stallwart doctor` tries those)",
    "host-memory": "faults in RAM that was in use or not reached (a bootable tester covers all), or that take hours",
    TOGETHER: "a power supply or cooling that gives way only after hours",
}


def stress_findings(stress: StressEvidence, knowledge: Knowledge) -> list[Finding]:
    failures = find_failures(stress)
    causes = {gpu: clues[0].cause for gpu, clues in blame(stress, failures).items()}
    groups: dict[tuple[str, int | None], list[StressRun]] = {}
    for run in stress.runs:
        groups.setdefault((TOGETHER if run.together else next(iter(run.tests)), run.gpu), []).append(run)
    findings = []
    for (check, gpu), runs in groups.items():
        own = [f for f in failures if f.gpu == gpu and (TOGETHER if f.together else f.test) == check]
        summed = _CheckRuns(stress, check, runs)
        finding = summed.failure(own, causes[gpu]) if own else summed.verdict()
        finding.details = summed.details() | finding.details
        findings.append(about_gpu(finding, gpu))
    never_run = [skip for skip in stress.skipped if (skip.test, skip.gpu) not in groups]
    for skip in never_run:
        findings.append(about_gpu(Check(skip.test).unknown(skip.reason, skip.remedy), skip.gpu))
    findings.sort(key=lambda finding: (CHECKS.index(finding.check), finding.details.get("gpu", -1)))
    listed = {skip.gpu for skip in never_run}
    for gpu, reason in dict.fromkeys((skip.gpu, skip.reason) for skip in stress.skipped if skip.gpu not in listed):
        findings.append(about_gpu(Check("run").warn(f"later phases: {reason}"), gpu))
    if stress.stopped:
        summary = f"stopped after {duration(stress.seconds)} by {stress.stopped}; these are the results so far"
        findings.append(Check("run").warn(summary))
    return findings + health_findings(stress, knowledge)


def _total(works: Iterable[Work]) -> Work:
    rows = [msgspec.structs.asdict(work) for work in works]
    return Work(**{name: sum(row[name] for row in rows) for name in Work.__struct_fields__})


def _decimal(amount: float, unit: str) -> str:
    for prefix, power in (("E", 18), ("P", 15), ("T", 12), ("G", 9), ("M", 6)):
        if amount >= 10**power:
            return f"{amount / 10**power:.1f} {prefix}{unit}"
    return f"{amount / 1000:.1f} k{unit}"


def _rate(amount: int, work: Work, unit: str) -> str:
    return _decimal(amount / work.seconds if work.seconds else 0, unit)


def _in_words(number: int) -> str:
    for name, power in (("quadrillion", 15), ("trillion", 12), ("billion", 9), ("million", 6)):
        if number >= 10**power:
            return f"{number / 10**power:,.1f} {name}"
    return f"{number:,}"


class _CheckRuns:
    """All runs of one check on one part: one for each round and, on the host, for each core."""

    def __init__(self, stress: StressEvidence, check: str, runs: list[StressRun]) -> None:
        self.stress, self.check, self.runs = stress, check, runs
        self.results = [result for run in runs for result in run.tests.values()]
        names = dict.fromkeys(step for result in self.results for step in result.work)
        self.steps = {name: _total(t.work[name] for t in self.results if name in t.work) for name in names}
        self.total = _total(self.steps.values())
        # Each round takes its buffers anew, so only those of different cores add up.
        self.largest: dict[int | None, StressResult] = {}
        for run in runs:
            for result in run.tests.values():
                if result.buffer_bytes > self.largest.get(run.core, StressResult()).buffer_bytes:
                    self.largest[run.core] = result
        self.buffer_bytes = sum(result.buffer_bytes for result in self.largest.values())
        self.free_bytes = next((result.free_bytes for result in self.largest.values()), None)
        self.coverage = self.buffer_bytes / self.free_bytes if self.free_bytes else 0.0
        replays = [run.pcie_replays for run in runs if run.pcie_replays is not None]
        self.replays = sum(replays) if replays else None
        self.notes = list(dict.fromkeys(note for result in self.results for note in result.notes))

    def failure(self, failures: list[StressFailure], cause: str) -> Finding:
        wrong = sum(failure.wrong_words for failure in failures)
        kinds = {failure.kind for failure in failures}
        parts = [f"{count(wrong, 'wrong word')} in {_decimal(self.total.bytes_verified, 'B')} verified"] * bool(wrong)
        parts += [f"the test {kind}" for kind in ("crashed", "hung") if kind in kinds]
        parts += ["its products differ from those of another GPU of its model"] * ("disagrees" in kinds)
        steps = ", ".join(sorted(set().union(*(failure.steps for failure in failures))))
        return Check(self.check, cause).fail(
            "; ".join(parts) + (f" ({steps})" if steps else ""),
            why=" ".join(self.notes) or None,
            evidence=[citation for failure in failures for citation in failure.citations][:MOST_CITATIONS],
        )

    def verdict(self) -> Finding:
        """Judge runs that found no fault."""
        reasons = [run.reason for run in self.runs if run.reason and run.ending in ("unable", "stopped")]
        spared_ram = self.check == "host-memory" and not any(t.bytes_verified for t in self.largest.values())
        if spared_ram or not self.total.bytes_verified:
            reason = reasons[0] if reasons else "it ended before it had verified anything"
            return Check(self.check).unknown(reason)
        if self.stress.self_test:
            return self._self_test()
        gaps = [*(f"cut short: {reason}" for reason in reasons[:1]), *self._gaps()]
        return Check(self.check).finding(
            "warn" if gaps else "ok",
            "; ".join([f"no errors in {self._work_done()}", *gaps]),
            why=" ".join([*self.notes, f"Does not rule out {_NOT_RULED_OUT[self.check]}."]),
        )

    def _self_test(self) -> Finding:
        planted = [result for result in self.results if result.planted]
        caught = [word for result in planted for word in result.wrong if is_planted(word, result)]
        # A run that was stopped may not have come to the word.
        must_catch = [t for run in self.runs if run.ending == "finished" for t in run.tests.values() if t.planted]
        missed = [result for result in must_catch if not any(is_planted(word, result) for word in result.wrong)]
        summary = f"caught and located {len(caught)} of {count(len(planted), 'planted bit')}"
        return Check(self.check).finding(
            "fail" if missed else "ok" if caught else "unknown",
            f"{summary}; {describe_word(caught[0])}" if caught else summary,
            why="The test cannot be trusted on this machine." if missed else None,
            evidence=[Citation(source=word.step, text=describe_word(word)) for word in caught[:MOST_CITATIONS]],
            details={"planted": [result.planted for result in planted]},
        )

    def _work_done(self) -> str:
        verified = f"{_decimal(self.total.bytes_verified, 'B')} verified"
        operations = f"{_in_words(self.total.operations)} operations"
        if self.check == "gpu-memory":
            return f"{verified} over {size(self.buffer_bytes)}, {self.coverage:.0%} of free memory"
        if self.check == "transfer":
            rates = (f"{name} {_rate(work.bytes_moved, work, 'B/s')}" for name, work in self.steps.items())
            replays = "" if self.replays is None else f", with {count(self.replays, 'PCIe replay')}"
            return f"{verified} after a round trip ({', '.join(rates)}, both ways added){replays}"
        if self.check == "compute":
            formats = {name: work for name, work in self.steps.items() if name not in _NOT_FORMATS}
            rates = (f"{name} {_rate(work.operations, work, 'FLOP/s')}" for name, work in formats.items())
            bursts = f", {duration(self.steps['bursts'].seconds)} of bursts" if "bursts" in self.steps else ""
            return (
                f"{operations} ({', '.join(rates)}){bursts} and {self.total.launches:,} tiny launches; {verified} "
                f"on the GPU, {self.total.elements:,} elements on the CPU"
            )
        if self.runs[0].gpu is not None:
            return f"{verified} and {operations}, with every part under load"
        memory = self.stress.host.memory_total if self.stress.host else None
        share = f" of the host's {size(memory)}" if memory else ""
        done = f"{verified} over {size(self.buffer_bytes)}{share} on {count(len(self.largest), 'core')}"
        cores = {core for result in self.results for core in result.cores}
        return f"{done}, and {operations} on {count(len(cores), 'core')} in turn" if cores else done

    def _gaps(self) -> Iterator[str]:
        if self.check == "gpu-memory" and self.coverage < LEAST_GPU_COVERAGE:
            yield f"that is less than the {LEAST_GPU_COVERAGE:.0%} that the test aims for"
        caches = sum(result.cache_bytes or 0 for result in self.largest.values())
        if self.check == "host-memory" and self.buffer_bytes < LEAST_TIMES_THE_CACHE * caches:
            yield f"the CPU's caches ({size(caches)}) can hold much of so small a buffer, which spares the RAM"

    def details(self) -> dict[str, Any]:
        words = [word for result in self.results for word in result.wrong][:MOST_CITATIONS]
        return {
            "bytes_verified": self.total.bytes_verified,
            "operations": self.total.operations,
            "buffer_bytes": self.buffer_bytes,
            "free_bytes": self.free_bytes,
            "pcie_replays": self.replays,
            "steps": self.steps,
            "wrong_words": self.total.wrong_words,
            # As text, because many JSON readers round numbers of 64 bits.
            "flipped_mask": hex(functools.reduce(operator.or_, (word.expected ^ word.actual for word in words), 0)),
            "errors": [
                msgspec.to_builtins(word)
                | {"expected": hex(word.expected), "actual": hex(word.actual), "bits": word.flipped_bits}
                for word in words
            ],
        }
