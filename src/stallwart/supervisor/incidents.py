"""Makes, prints and keeps the incidents of one run."""

import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from stallwart.callbacks import Callback, CallbackList
from stallwart.collect import procfs
from stallwart.collect.machine_check import CheckRequest, MachineCheck, survey
from stallwart.collect.tree import TreeProcess
from stallwart.diagnose.live.context import uses_several_gpus
from stallwart.diagnosis import Incident, Symptom, Workaround
from stallwart.evidence.job import JobEvidence, JobSnapshot, Occasion
from stallwart.machine import cgroup
from stallwart.policy.failure import PendingFailure
from stallwart.policy.hang import Verdict
from stallwart.supervisor.job import Job
from stallwart.supervisor.sampler import PauseSampler
from stallwart.util.text import size

if TYPE_CHECKING:
    from stallwart.cluster.session import ClusterSession
    from stallwart.evidence.bundle import Evidence
    from stallwart.evidence.machine import Machine
    from stallwart.supervisor.archive import Archive
    from stallwart.supervisor.monitor import JobMonitor

_SURVEY_CHECK_SECONDS = 5.0
_OOM_MEMORY_SECONDS = 30.0


@dataclass
class IncidentRecord:
    incident: Incident
    evidence: "Evidence"
    output: bytes
    told: bool = False
    folder: Path | None = None
    spoken_here: bool = True
    """In a job with several supervisors, only one prints an incident and sends alerts."""


@dataclass
class RunState:
    """What lasts from one attempt to the next."""

    workarounds: list[Workaround] = field(default_factory=list)
    archive: "Archive | None" = None
    survey: MachineCheck | None = None
    surveyed_for: tuple[bool, bool, bool] = (False, False, False)
    announced: set[str] = field(default_factory=set)
    callbacks: CallbackList | None = None
    session: "ClusterSession | None" = None


class IncidentReporter:
    def __init__(self, job: Job, memory: RunState, monitor: "JobMonitor | None" = None) -> None:
        self.incidents: list[Incident] = []
        self.last_case: IncidentRecord | None = None
        self._monitor = monitor
        self._job, self._memory = job, memory
        self._last_failure: tuple[PendingFailure, IncidentRecord] | None = None
        self._survivors: dict[int, str] = {}
        self._survey_checked_at = time.monotonic()
        self._oom_counts = [(time.monotonic(), _oom_kills())] * 2

    def status_updated(self) -> None:
        """Do the little that must be known from before an incident."""
        now = time.monotonic()
        if self._job.progress.last_progress - self._oom_counts[1][0] > _OOM_MEMORY_SECONDS:
            self._oom_counts = [self._oom_counts[1], (now, _oom_kills())]
        if now - self._survey_checked_at > _SURVEY_CHECK_SECONDS and not all(self._memory.surveyed_for[1:]):
            self._survey_checked_at = now
            needs = self._needs()
            if needs > self._memory.surveyed_for:
                self._memory.surveyed_for = needs
                threading.Thread(target=self._announce_traps, name="survey", daemon=True).start()
        self._tell_callbacks(lambda callback, monitor: callback.status_updated(monitor))

    def _tell_callbacks(self, event: "Callable[[Callback, JobMonitor], None]") -> None:
        if (monitor := self._monitor) and self._memory.callbacks:
            self._memory.callbacks.tell(lambda callback: event(callback, monitor))

    def _needs(self) -> tuple[bool, bool, bool]:
        processes = self._job.observer.quick_snapshot().processes
        uses_gpu = any(process.uses_gpu for process in processes)
        return uses_gpu or self._job.progress.trains, uses_gpu, uses_several_gpus(processes)

    def _take_survey(self, nvml_deadline: float) -> MachineCheck | None:
        job = self._job
        _, uses_gpu, several = self._memory.surveyed_for
        request = CheckRequest(
            environment=job.child.environment | job.observer.rank_environment(),
            command=job.child.command,
            own_pids={member.pid for member in job.tree.everyone()},
            uses_gpu=uses_gpu,
            several_gpus=several,
            nvml_deadline=nvml_deadline,
        )
        self._memory.survey = survey(request) or self._memory.survey
        return self._memory.survey

    def _announce_traps(self) -> None:
        taken = self._take_survey(nvml_deadline=10)
        new = [finding for finding in taken.findings if finding.summary not in self._memory.announced] if taken else []
        self._memory.announced.update(finding.summary for finding in new)
        if new and not self._job.child.ended.is_set() and not self.incidents:
            self._job.console.show_findings(new)

    def _snapshot(self, symptom: Symptom) -> "Machine | None":
        telemetry, earlier = self._job.telemetry, self._memory.survey
        hung = telemetry.failure and telemetry.failure.state == "hung"
        cannot_wait = symptom == "killed" and self._job.settings.max_restarts  # a kill says little of the machine
        taken = earlier if cannot_wait or (hung and earlier) else self._take_survey(nvml_deadline=1.5)
        machine = taken.machine() if taken else None
        if machine and machine.nvml_failure and machine.nvml_failure.state == "hung" and telemetry.is_answering:
            # A new connection to NVML is slow on a busy host. That is no sign of a sick driver.
            machine = earlier.machine() if earlier else machine
            machine.nvml_failure = None
        return machine

    def hang(self, snapshot: JobSnapshot, verdict: Verdict, stall: PauseSampler) -> IncidentRecord:
        detected_at = stall.decided_at or time.time()
        age = time.time() - snapshot.time
        idle_for = stall.idle_for - age
        evidence = self.evidence(snapshot, verdict, stall.length - age)
        evidence.last_work, evidence.idle_for = stall.last_work, idle_for
        return self.case(evidence, detected_at)

    def failure(self, pending: PendingFailure | None, snapshot: JobSnapshot) -> IncidentRecord:
        """Each failure is diagnosed once, while its ranks can still be read."""
        if self._last_failure and self._last_failure[0] is pending:
            return self._last_failure[1]
        detected_at = pending.detected_at if pending else time.time()
        evidence = self.evidence(snapshot, "failure", pending.stalled_for + pending.age if pending else 0)
        evidence.earlier_look = pending.earlier_look if pending else None
        case = self.case(evidence, detected_at)
        self._last_failure = (pending, case) if pending else None
        return case

    def evidence(self, snapshot: JobSnapshot, occasion: Occasion, stalled_for: float) -> JobEvidence:
        # Diagnosis is imported only now, so that a healthy job's supervisor stays small.
        from stallwart.collect.evidence import job_evidence

        job = self._job
        if any(process.uses_gpu for process in snapshot.processes):
            job.telemetry.refresh(timeout=1.0)
            job.observer.place_on_gpus(snapshot)
        evidence = job_evidence(job.observer, snapshot, occasion, stalled_for, no_probe=job.settings.no_probe)
        before, now = self._oom_counts[0][1], _oom_kills()
        oom_kills = None if before is None or now is None else now - before
        evidence.workarounds = [each for each in self._memory.workarounds if each.helped is False]
        evidence.set_pythonpath = job.child.sets_pythonpath
        return structs.replace(
            evidence, exit_status=job.child.status, step_seconds=job.progress.step_seconds, oom_kills=oom_kills
        )

    def case(self, job_evidence: JobEvidence, detected_at: float) -> IncidentRecord:
        from stallwart.collect.evidence import complete

        self._job.child.relay.drain()
        output = self._job.child.relay.capture.contents()
        evidence, diagnosis = complete(job_evidence, output, self._snapshot, self._add_evidence)
        incident = Incident(**structs.asdict(diagnosis), detected_at=detected_at)
        self.incidents.append(incident)
        self.last_case = IncidentRecord(incident, evidence, output)
        return self.last_case

    def adopt(self, case: IncidentRecord) -> None:
        """Take the verdict of another node of the job."""
        self.incidents.append(case.incident)
        self.last_case = case
        self._tell_callbacks(lambda callback, monitor: callback.incident_reported(monitor, case))

    def _add_evidence(self, evidence: "Evidence") -> None:
        self._tell_callbacks(lambda callback, monitor: callback.add_evidence(monitor, evidence))

    def reconsider(self, case: IncidentRecord, workaround: Workaround) -> None:
        """Diagnose an earlier attempt's incident again, now that its workaround has been tried."""
        from stallwart.collect.evidence import knowledge_for_a_job
        from stallwart.diagnose.engine import diagnose

        if case.evidence.job is None:
            return  # another node has the evidence
        case.evidence.job.workarounds = [*case.evidence.job.workarounds, workaround]
        case.incident.causes = diagnose(case.evidence, knowledge_for_a_job()[0]).causes
        if case.folder and self._memory.archive:
            with contextlib.suppress(OSError):
                self._memory.archive.update(case.folder, case.incident, case.evidence)

    def name_survivors(self, members: list[TreeProcess]) -> None:
        """Note the processes that would not die, with the GPU memory that they hold."""
        if members:
            self._job.telemetry.refresh(timeout=2.0)
        for member in members:
            stat, channel = procfs.stat(member.pid), procfs.read(f"/proc/{member.pid}/wchan").strip("0")
            held = [process for process in self._job.telemetry.processes if process.pid == member.pid]
            memory = "".join(
                f", holding {size(p.memory_used) if p.memory_used else 'memory'} on GPU {p.index}" for p in held
            )
            stuck = stat is not None and stat.state in "DZ"
            why = (
                f"It is stuck in the kernel{f' ({channel})' if channel else ''}; if that lasts, only a reboot frees it."
                if stuck
                else f"It may belong to another user: sudo kill -9 {member.pid}"
            )
            self._survivors[member.pid] = f"{member.name} (pid {member.pid}) would not die{memory}. {why}"

    def tell(self, case: IncidentRecord, *, again: bool = True) -> None:
        """Print and save an incident. One that was printed before is only recalled, if `again`."""
        console, incident = self._job.console, case.incident
        if case.told:
            if again:
                console.say(f"{incident.headline} (diagnosed above)")
            return
        case.told = True
        if not incident.causes and incident.culprit is None:
            return  # a command that merely exits with a status has said all there is to say
        incident.notes += self._survivors.values()
        self._survivors.clear()
        console.show_diagnosis(incident)
        self._save(case)
        self._tell_callbacks(lambda callback, monitor: callback.incident_reported(monitor, case))

    def say_who_survived(self) -> None:
        for note in self._survivors.values():
            self._job.console.say(note)

    def _save(self, case: IncidentRecord) -> None:
        from stallwart.supervisor.archive import Archive

        memory = self._memory
        client = memory.session.client if memory.session else None
        archive = memory.archive = memory.archive or Archive(
            (None if client.problem else client.folder) if client else self._job.settings.job_dir,
            memory.callbacks.run.id if memory.callbacks else None,
        )
        try:
            case.folder = archive.save(case.incident, case.evidence, case.output)
            self._job.console.say(f"saved in {case.folder}")
        except OSError as error:
            self._job.console.say(f"the incident could not be saved: {error}")


def _oom_kills() -> int | None:
    """The root cgroup, as under WSL, has no count of its own."""
    own = cgroup.oom_kills()
    return procfs.oom_kills() if own is None else own
