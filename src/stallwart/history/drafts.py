"""Builds the record of a run, with its fingerprint and its failures, and without its secrets."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from msgspec import structs

from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.history import Fingerprint, Outcome, PastFailure
from stallwart.evidence.job import REPORT_SECONDS, Process
from stallwart.evidence.machine import Machine
from stallwart.evidence.status import RankStatus
from stallwart.history.commands import command_key, program_of
from stallwart.history.environment import EnvironmentCollector, ObservedEnvironment
from stallwart.history.records import Kind, RunRecord, new_id, this_host
from stallwart.logs.steps import last_position
from stallwart.privacy import gate
from stallwart.privacy.secrets import Scrubber

if TYPE_CHECKING:
    from stallwart.evidence.bundle import Evidence
    from stallwart.evidence.stress import StressEvidence

_MOST_WORDS, _LONGEST_WORD = 400, 2000


class Draft:
    """Builds one command's record, and caches the description of its machine."""

    def __init__(self, command: list[str], directory: str | None, environment: Mapping[str, str]) -> None:
        self._directory, self._environment = directory, environment
        self._words = gate.clean_command(command, environment)
        self._collector = EnvironmentCollector(command, directory, environment)
        self._described: tuple[ObservedEnvironment | None, Machine | None, Fingerprint] = (None, None, {})

    def begin(self, record_id: str, kind: Kind, began_at: float) -> RunRecord:
        return RunRecord(
            id=record_id,
            kind=kind,
            command=[word[:_LONGEST_WORD] for word in self._words[:_MOST_WORDS]],
            directory=self._directory,
            host=this_host(self._environment),
            began_at=began_at,
            command_key=command_key(self._words, self._directory, self._environment),
            program=program_of(self._words, self._directory),
        )

    def describe(self, sighting: ObservedEnvironment) -> None:
        """Read the machine, if what was observed has changed. A stalled file system can block this."""
        if sighting != self._described[0]:
            machine, fingerprint = self._collector.describe(sighting)
            self._described = sighting, gate.clean(machine), gate.clean(fingerprint)

    def finish(self, record: RunRecord, sighting: ObservedEnvironment | None) -> RunRecord:
        """Return the record as it may be stored. Given None, read no file and use the last description."""
        if sighting:
            self.describe(sighting)
        _, machine, fingerprint = self._described
        return structs.replace(gate.clean(record), machine=machine, fingerprint=fingerprint)


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None


def stress_record(stress: "StressEvidence", host: str | None, exit_status: int) -> RunRecord:
    """Return the record of a stress run. The outcome of a self-test is unknown: it says nothing of the machine."""
    passed: Outcome = "cancelled" if stress.stopped else "worked"
    tests = sorted({test for run in stress.runs for test in run.tests})
    options = ["--self-test"] * stress.self_test + ["--only", ",".join(tests)] * (0 < len(tests) < 4)
    record = RunRecord(
        id=new_id("stress", stress.started_at),
        kind="stress",
        outcome="unknown" if stress.self_test or exit_status > 1 else "failed" if exit_status else passed,
        command=["stallwart", "stress", *options],
        host=host,
        began_at=stress.started_at,
        ended_at=stress.started_at + stress.seconds,
        exit_status=exit_status,
        seconds=stress.seconds,
        uses_gpu=bool(stress.gpus),
        gpus=[gpu.identity.uuid for gpu in stress.gpus if gpu.identity.uuid],
    )
    if record.outcome == "failed":
        record.failures = [PastFailure(time=stress.started_at + stress.seconds, symptom="none", host=record.host)]
    return record


def how_far(evidence: "Evidence", time: float, host: str | None) -> PastFailure:
    """Return what is known before the diagnosis, which `PastFailure.diagnosed_as` adds.

    The failure is that of `host`, unless some of the job's ranks are elsewhere.
    """
    lines = [mark.text for log in evidence.logs for mark in log.progress if not mark.finished]
    failure = PastFailure(time=time, symptom="none", printed=last_position(lines))
    if job := evidence.job:
        processes = job.look.processes
        ranks = [process for process in processes if process.rank is not None]
        if all((process.world_size or 0) <= len(ranks) for process in ranks):
            failure.host = host
        failure.steps = max((process.steps for process in processes if process.probed), default=None)
        reported_at_exit = any(error.fate != "thread" for each in processes if each.steps for error in each.errors)
        if failure.steps and job.occasion == "failure" and not reported_at_exit:
            failure.uncounted_steps = int(REPORT_SECONDS / (job.step_seconds or 1)) + 1
    return failure


def gpus_of(processes: Iterable[Process | RankStatus], gpus: Iterable[GpuIdentity]) -> list[str]:
    used = {index for process in processes for index in process.gpus}
    return [gpu.uuid for gpu in gpus if gpu.index in used and gpu.uuid]


def scrubbed_output(output: bytes, scrubber: Scrubber) -> bytes:
    return scrubber.lines(output.decode(errors="surrogateescape")).encode(errors="surrogateescape")
