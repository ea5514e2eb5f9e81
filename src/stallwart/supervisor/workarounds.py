"""Finds a change to the job's environment that may get it past a fault, tries it, and judges whether it helped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stallwart.collect.evidence import knowledge_for_a_job
from stallwart.collect.gpus import Telemetry, visible_gpus
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.diagnosis import Cause, Workaround
from stallwart.doctor.active import neutral_value
from stallwart.evidence.machine import Machine
from stallwart.policy.restart import Attempt
from stallwart.supervisor.incidents import IncidentRecord
from stallwart.supervisor.monitor import JobMonitor

_CAUSES_TRIED = 3
_IDLE_BYTES = 1 << 30


def switches_for(attempt: Attempt, machine: Machine | None, knowledge: Knowledge) -> Iterator[Workaround]:
    """Yield the most promising first."""
    for cause in attempt.incident.causes[:_CAUSES_TRIED] if attempt.incident else ():
        entry = knowledge.causes.get(cause.id)
        if entry and (switch := entry.switch) and attempt.symptom in switch.symptoms:
            yield Workaround(cause=cause.id, change=switch.variables, cost=switch.cost)
        if cause.id == "config.nccl" and machine and (change := _override_files(cause, machine, attempt)):
            yield Workaround(
                cause=cause.id, change=change, cost="whatever those lines were meant to prevent may return"
            )


def _override_files(cause: Cause, machine: Machine, attempt: Attempt) -> dict[str, str]:
    """Only the lines that the diagnosis cites. What the user has put into the environment is left alone."""
    cited = {(citation.source, citation.line) for citation in cause.evidence}
    return {
        setting.name: neutral_value(setting.name)
        for setting in resolve(machine)[0].effective.values()
        if setting.in_file
        and (setting.origin.source, setting.origin.line) in cited
        and (not attempt.spans_nodes or setting.name in ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"))
    }


def gpu_that_keeps_failing(attempts: list[Attempt], telemetry: Telemetry) -> int | None:
    """Return a GPU that is blamed for a fault of its own, or for two that are not the code's."""

    def blamed(attempt: Attempt) -> str | None:
        in_code = attempt.cause and attempt.cause.id.startswith("code.") and attempt.cause.confidence != "possible"
        culprit = attempt.incident.culprit if attempt.incident else None
        return culprit.gpu if culprit and attempt.symptom == "cuda_fault" and not in_code else None

    uuid, cause = blamed(attempts[-1]), attempts[-1].cause
    its_own = cause and cause.id.startswith("hardware.gpu") and cause.confidence != "possible"
    if uuid is None or not (its_own or any(blamed(earlier) == uuid for earlier in attempts[:-1])):
        return None
    return next((gpu.index for gpu in telemetry.gpus if gpu.uuid == uuid), None)


def spare_for(
    bad: int, attempt: Attempt, environment: Mapping[str, str], telemetry: Telemetry
) -> tuple[Workaround, int] | None:
    """Return the change, and the spare: an idle GPU of the same model, among those that the job was given."""
    gpus = {gpu.index: gpu for gpu in telemetry.gpus}
    allowed = visible_gpus(dict(environment), telemetry.gpus)
    if bad not in allowed or not all(gpus[index].uuid for index in allowed):
        return None
    taken = {bad, *attempt.gpus, *(process.index for process in telemetry.processes)}
    idle = {s.index for s in telemetry.latest_since(0) if not s.fault and (s.memory_used or 0) < _IDLE_BYTES}
    spare = next((index for index in allowed if index in idle - taken and gpus[index].name == gpus[bad].name), None)
    if spare is None:
        return None
    order = [spare if index == bad else index for index in allowed if index != spare]
    change = {"CUDA_VISIBLE_DEVICES": ",".join(str(gpus[index].uuid) for index in order)}
    cause = attempt.cause.id if attempt.cause and attempt.cause.id.startswith("hardware.gpu") else "hardware.gpu"
    return Workaround(cause=cause, change=change, cost=f"GPU {spare} is taken in place of GPU {bad}"), spare


def has_helped(before: Attempt, after: Attempt) -> bool:
    """The job must end well, outlast the old failure by far, or reach a different one later."""
    if after.status == 0 or after.steps > 2 * before.steps + before.uncounted_steps:
        return True
    return after.symptom != before.symptom and after.steps > before.steps


@dataclass
class WorkaroundTrial:
    """A workaround, and the failure that it is tried against."""

    workaround: Workaround
    failed: Attempt
    case: IncidentRecord | None
    needed: bool = False
    """It keeps an unfit GPU out, so it stays whatever becomes of the attempt."""


class WorkaroundTrials:
    """The workarounds of one run: which are in force, and which is on trial."""

    def __init__(self, workarounds: list[Workaround]) -> None:
        self._workarounds = workarounds
        self.running: WorkaroundTrial | None = None
        self.proposed: WorkaroundTrial | None = None
        """For the next attempt, if there is one."""

    @property
    def changes(self) -> dict[str, str]:
        kept = (each for each in self._workarounds if each.helped is not False)
        return {name: value for each in kept for name, value in each.change.items()}

    def untried_switch(self, failed: Attempt, monitor: JobMonitor) -> Workaround | None:
        case, environment = monitor.reporter.last_record, monitor.job.child.environment
        switches = switches_for(failed, case.evidence.machine if case else None, knowledge_for_a_job()[0])
        unset = (each for each in switches if not each.change.keys() & environment.keys())  # the user's choice stands
        return next(filter(self._is_new, unset), None)

    def propose(self, trial: WorkaroundTrial) -> bool:
        """One change at a time, and each only once. One that is still on trial gets its attempt first."""
        accepted = self.proposed is None and (trial.needed or (self._is_new(trial.workaround) and not self._on_trial))
        self.proposed = trial if accepted else self.proposed
        return accepted

    @property
    def _on_trial(self) -> bool:
        return self.running is not None and not self.running.needed

    def begin(self) -> None:
        if self.proposed:
            self._workarounds.append(self.proposed.workaround)
            self.running, self.proposed = self.running if self._on_trial else self.proposed, None

    def judge(self, attempt: Attempt, monitor: JobMonitor, *, was_cancelled: bool) -> None:
        """An attempt that was cut short from outside shows nothing, and the trial goes on."""
        if (trial := self.running) is None:
            return
        helped = has_helped(trial.failed, attempt)
        if helped or not (was_cancelled or trial.needed or attempt.symptom == "killed"):
            self.running, trial.workaround.helped = None, helped
            monitor.job.console.say(verdict_on_workaround(trial.workaround, trial.failed))
            if trial.case:
                monitor.reporter.reconsider(trial.case, trial.workaround)

    def _is_new(self, workaround: Workaround) -> bool:
        return all(each.change != workaround.change for each in self._workarounds)


def announce_workaround(workaround: Workaround, failed: Attempt) -> str:
    text = f"trying {workaround.text}, in this job's environment only. The cost: {workaround.cost}."
    return text + _lasting_fix(workaround, failed)


def verdict_on_workaround(workaround: Workaround, failed: Attempt) -> str:
    if not workaround.helped:
        return f"{workaround.text} did not help, and is dropped"
    text = f"with {workaround.text} the job got past its failure, which points to {workaround.cause}."
    return text + _lasting_fix(workaround, failed)


def _lasting_fix(workaround: Workaround, failed: Attempt) -> str:
    causes = failed.incident.causes if failed.incident else []
    return next((f" The lasting fix: {cause.remedy}" for cause in causes if cause.id == workaround.cause), "")
