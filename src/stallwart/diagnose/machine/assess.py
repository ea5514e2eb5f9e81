"""Runs every rule over a machine, and turns the findings into clues: for a failure, or where no log shows any."""

from stallwart.assessment import (
    ALL_IN_COLLECTIVE,
    CPU_ONLY,
    FIRST_COLLECTIVE,
    GPU_IDLE,
    GPU_WAIT,
    HINT,
    MULTI_GPU,
    SINGLE_PROCESS,
    STRONG,
    Assessment,
    Clue,
)
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.logs.wording import headline
from stallwart.diagnose.machine.active_checks import check_trials
from stallwart.diagnose.machine.driver import check_driver
from stallwart.diagnose.machine.facts import cite, grouped
from stallwart.diagnose.machine.gpu_health import check_gpus
from stallwart.diagnose.machine.host import check_host, check_wsl, suspect_the_bios
from stallwart.diagnose.machine.kernel import check_kernel_log
from stallwart.diagnose.machine.links import check_links
from stallwart.diagnose.machine.nccl import check_nccl
from stallwart.diagnose.machine.nccl_settings import resolve
from stallwart.diagnose.machine.p2p import WORKAROUND, check_p2p
from stallwart.diagnose.machine.relevance import FAIR, RELEVANCE
from stallwart.diagnose.machine.resources import check_resources
from stallwart.diagnose.machine.software import check_software
from stallwart.diagnosis import Symptom
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.gpu import GpuSample
from stallwart.evidence.machine import Machine
from stallwart.findings import Check, Finding

HOT = 90
_COLLECTIVE_TAGS = {MULTI_GPU, FIRST_COLLECTIVE, ALL_IN_COLLECTIVE}
_AT_SET_UP = ("p2p.", "nccl.transports", "nccl.interface")
_NEXT_TESTS = {
    "platform.p2p": "Run `stallwart doctor --active`: it tests each pair of GPUs, with P2P and without.",
    "config.nccl": "Run `stallwart doctor --active`: it repeats a failed all-reduce without these settings.",
}
_KEEPS_JOBS_FROM_STARTING = ("install.", "platform.")


def judge_machine(machine: Machine, knowledge: Knowledge) -> list[Finding]:
    findings = [
        *check_wsl(machine),
        *check_driver(machine),
        *check_software(machine),
        *check_gpus(machine),
        *check_links(machine),
        *check_p2p(machine),
        *check_nccl(machine),
        *check_host(machine),
        *check_resources(machine),
        *check_kernel_log(machine, knowledge),
        *check_trials(machine, knowledge),
    ]
    suspect_the_bios(findings)
    remedy = "Look for a stalled file system, or a sandbox."
    for part, reason in machine.unfinished.items():
        findings.append(Check("snapshot").unknown(f"Reading {part} failed: {reason}.", remedy))
    return findings


def assess_machine(machine: Machine, situation: Assessment, knowledge: Knowledge) -> Assessment:
    """A flaw of the machine was there before the failure too, so only an active check can prove it the cause."""
    symptom = situation.symptom
    if symptom in (None, "none"):
        return Assessment()
    readings = list(grouped(machine.samples, lambda sample: sample.index).values())
    tags = situation.tags | _activity(readings)
    is_proven = any(clue.proof and clue.weight > 0 for clue in situation.clues)
    supported = {clue.cause for clue in situation.clues if clue.weight > 0}
    p2p_off = all(settings.p2p_off() for settings in resolve(machine))
    clues = _heat(machine, readings) if symptom in ("cuda_fault", "hang") else []
    for finding in judge_machine(machine, knowledge):
        weight = _weight(finding, str(symptom), tags)
        if finding.check.startswith("p2p.") and p2p_off:  # NCCL does not use it, though PyTorch's own copies do
            weight = min(weight, HINT) if finding.status == "warn" else 0
        if weight and finding.cause and (finding.cause in supported or not is_proven):
            clues.append(_clue(finding, finding.cause, weight, tags))
    # A process that drives several GPUs also copies between them without NCCL.
    if p2p_off and SINGLE_PROCESS not in tags and all(clue.cause != "platform.p2p" for clue in clues):
        clues.append(Clue(cause="platform.p2p", weight=-FAIR))
    return Assessment(clues=sorted(clues, key=lambda clue: -clue.weight), tags=tags - situation.tags)


def _weight(finding: Finding, symptom: str, tags: set[str]) -> float:
    relevance = RELEVANCE.get(finding.check)
    if relevance is None or (relevance.scope != "any" and CPU_ONLY in tags):
        return 0
    if finding.details.get("all_dead"):  # after a crash, those are the job's own processes
        return 0
    weight = relevance.weights.get(symptom, 0)
    doubtful = relevance.scope == "several_gpus" and not tags & _COLLECTIVE_TAGS and not symptom.startswith("comm_")
    if weight and finding.check == "nccl.interface" and "multi_node" in tags:
        return STRONG
    if finding.status not in ("warn", "fail"):
        return min(weight, HINT) if relevance.suspects and not doubtful else 0
    if doubtful and SINGLE_PROCESS in tags:  # it was watched, and seen on one GPU only
        return min(weight, HINT) / 2
    if doubtful:
        return min(weight, FAIR) if weight >= STRONG else weight / 2
    if weight >= FAIR and finding.check.startswith(_AT_SET_UP) and tags & {FIRST_COLLECTIVE, ALL_IN_COLLECTIVE}:
        return weight + (FAIR if FIRST_COLLECTIVE in tags else HINT)
    if weight and finding.check == "wsl.kernel" and tags & {GPU_IDLE, GPU_WAIT}:
        return weight + HINT
    return weight


def _clue(finding: Finding, cause: str, weight: float, tags: set[str]) -> Clue:
    is_problem = finding.status in ("warn", "fail") or weight > HINT
    tested = finding.check.startswith("active.") and bool(finding.details.get("cure"))
    return Clue(
        cause=cause,
        weight=weight,
        evidence=finding.evidence,
        proof=tested and FIRST_COLLECTIVE in tags and weight >= STRONG,
        summary=finding.summary if is_problem else None,
        # A diagnosis shows the workaround on a line of its own.
        remedy=finding.remedy.removesuffix(WORKAROUND).strip() if is_problem and finding.remedy else None,
        next_test=None if tested else _NEXT_TESTS.get(cause),
    )


def _activity(readings: list[list[GpuSample]]) -> set[str]:
    """Read a pasted `nvidia-smi dmon`: a GPU that fell idle, or one that spins without touching its memory."""
    tags = set()
    for samples in readings:
        loads = [sample.utilisation for sample in samples if sample.utilisation is not None]
        if len(loads) > 3 and max(loads) >= 50 and max(loads[-3:]) <= 10:
            tags.add(GPU_IDLE)
        if len(loads) >= 3 and min(loads[-3:]) >= 99 and all(each.memory_utilisation == 0 for each in samples[-3:]):
            tags.add(GPU_WAIT)
    return tags


def _heat(machine: Machine, readings: list[list[GpuSample]]) -> list[Clue]:
    temperatures = {gpu.index: gpu.temperature or 0 for gpu in machine.gpus}
    temperatures |= {samples[0].index: max(each.temperature or 0 for each in samples) for samples in readings}
    evidence = [
        cite(machine, "samples" if readings else f"gpu{index}", "NVML", f"GPU {index} at {degrees} °C")
        for index, degrees in temperatures.items()
        if degrees >= HOT
    ]
    return [Clue(cause="hardware.thermal_power", weight=FAIR, evidence=evidence)] if evidence else []


def assess_machine_alone(evidence: Evidence, machine: Machine, knowledge: Knowledge) -> Assessment:
    """For evidence without a failure: a fault of the machine is then the result, unless training ran on it."""
    is_snapshot = machine.origin != "reports" and not evidence.job and not evidence.logs
    shown = ("fail", "warn") if is_snapshot else ("fail",)
    findings = [finding for finding in judge_machine(machine, knowledge) if finding.status in shown]
    has_run = bool(evidence.job) or any(log.progress for log in evidence.logs)
    faults = [] if has_run else [finding for finding in findings if _symptom_of(finding, is_snapshot)]
    faults.sort(key=lambda finding: finding.status != "fail")
    notes = [_note_on(finding) for finding in findings if finding not in faults]
    if not faults:
        title = "No job has failed here, but the machine needs attention" if is_snapshot and notes else None
        return Assessment(headline=title, notes=notes)
    symptom = _symptom_of(faults[0], is_snapshot) or "cuda_fault"
    clues = [
        Clue(cause=str(each.cause), weight=STRONG, evidence=each.evidence, summary=each.summary, remedy=each.remedy)
        for each in faults
    ]
    return Assessment(symptom=symptom, headline=headline(symptom, faults[0].summary), clues=clues, notes=notes)


def _symptom_of(finding: Finding, is_snapshot: bool) -> Symptom | None:
    cause = finding.cause or ""
    if finding.check == "kernel_log.gpu":
        return "cuda_fault" if cause else None
    if finding.status != "fail":
        return None
    if cause.startswith("hardware."):
        return "cuda_fault"
    # Pasted reports are partial, and may be of different days: they do not show that an install is broken.
    is_sure = is_snapshot or finding.check == "fabric_manager"
    return "startup_failure" if is_sure and cause.startswith(_KEEPS_JOBS_FROM_STARTING) else None


def _note_on(finding: Finding) -> str:
    if finding.status == "fail":
        return f"The machine has a fault of its own: {finding.summary}"
    return " ".join(filter(None, ("Warning:", finding.summary, finding.remedy)))
