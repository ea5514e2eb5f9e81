"""Turns a snapshot into an incident: gathers the remaining evidence and diagnoses it."""

import os
import re
import socket
from collections.abc import Callable
from typing import Literal

from msgspec import structs

from stallwart.collect import procfs
from stallwart.collect.observer import Observer
from stallwart.collect.source import source_lines
from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import Knowledge, built_in_knowledge, load_knowledge
from stallwart.diagnosis import Diagnosis, Symptom
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.job import JobEvidence, JobSnapshot, Occasion, Process
from stallwart.evidence.machine import Machine
from stallwart.logs.scan import scan_bytes
from stallwart.machine.kernel_log import KernelLogUnreadable, read_kernel_log
from stallwart.privacy import gate
from stallwart.scheduler.kubernetes import pod_of
from stallwart.util.background import BackgroundCall

_ABOUT_A_PROCESS = re.compile(r"\[(\d+)\]:? (?:segfault|general protection|trap )|Killed process (\d+)")
_ADDRESS = re.compile(r"([\da-fA-F]{4}:[\da-fA-F]{2}:[\da-fA-F]{2})(?![\da-fA-F:])")
_OF_AN_INSTANCE = re.compile(r"GPU-I:\d{1,3}[^)]{0,30}\): \d{1,5}(?:, pid=(\d{1,9}))?")
_OF_A_PROGRAM = re.compile(r"\): (?:13|31|43), pid=(\d{1,9}), name=")
_NVLINK_XIDS = range(144, 151)
_MARGIN_SECONDS = 30
_SOURCE_SECONDS = 2.0
_GPU_SYMPTOMS = ("cuda_fault", "hang", "comm_timeout", "comm_error", "killed", "native_crash")


def knowledge_for_a_job() -> tuple[Knowledge, list[str]]:
    """A mistake in the user's rule file must not cost the diagnosis."""
    try:
        return load_knowledge(), []
    except UserError as error:
        return built_in_knowledge(), [f"Your own rules were left out: {error}"]


def _compiles(process: Process) -> bool:
    """torch.compile gives its workers a PYTHONPATH of its own, which the user cannot help."""
    return any("/_inductor/compile_worker/" in frame.file for frame in process.threads[0].stack)


def job_evidence(
    observer: Observer, snapshot: JobSnapshot, occasion: Occasion, stalled_for: float, *, no_probe: bool = False
) -> JobEvidence:
    telemetry = observer.telemetry
    source = BackgroundCall(lambda: source_lines(snapshot))  # its file system may be what hangs
    since = snapshot.time - stalled_for - _MARGIN_SECONDS
    gaps = [_stack_gap(problem, snapshot, occasion) for problem in observer.stacks.problems]
    on_gpu = any(process.uses_gpu for process in snapshot.processes)
    if telemetry.failure and on_gpu:
        gaps.append(f"The GPUs could not be read. {telemetry.failure}.")
    unprobed = [p for p in snapshot.processes if p.python and p.threads and not p.probed and not _compiles(p)]
    if unprobed and no_probe:
        gaps.append("The job was watched from outside only (--no-probe).")
    elif unprobed and occasion != "attach":
        gaps.append(
            f"The probe did not load in {unprobed[0].name}, so it was watched from outside only. "
            "Python's -I, -E and -S keep it out. Otherwise, install Stallwart in the job's own environment."
        )
    try:
        lines = source.result_unless_stalled(_SOURCE_SECONDS)
    except (OSError, RecursionError) as error:
        lines = []
        gaps.append(f"The job's source files could not be read: {error}.")
    pod = None if occasion == "attach" else pod_of(os.environ)
    return JobEvidence(
        host=(pod and pod.node) or socket.gethostname(),
        pod=pod.name if pod and (pod.node or pod.name != socket.gethostname()) else None,
        occasion=occasion,
        failed=occasion == "failure",
        look=snapshot,
        stalled_for=stalled_for,
        gpus=telemetry.gpus,
        healthy_samples=telemetry.healthy,
        recent_samples=telemetry.samples_since(snapshot.time - _MARGIN_SECONDS),
        xids=[event for event in list(telemetry.xids) if event.time >= since],
        nvml_hung=telemetry.failure is not None and telemetry.failure.state == "hung",
        source=lines,
        scheduler=None if occasion == "attach" else _scheduler(),
        gaps=gaps,
    )


def _scheduler() -> Literal["slurm", "kubernetes", "none"]:
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    return "kubernetes" if "KUBERNETES_SERVICE_HOST" in os.environ else "none"


def _stack_gap(problem: str, snapshot: JobSnapshot, occasion: Occasion) -> str:
    if any(process.probed for process in snapshot.processes):
        return f"The stacks have no native frames: {problem}."
    if problem == "ptrace is denied":
        when, pid = ("Run", snapshot.root) if occasion == "attach" else ("While it hangs, run", "PID")
        has_stacks = any(thread.stack for process in snapshot.processes for thread in process.threads)
        missing = "native frames" if has_stacks else "stacks"
        return (
            f'No {missing}: ptrace is denied. {when}: sudo env "PATH=$PATH" stallwart attach {pid} '
            "(a container needs --cap-add SYS_PTRACE)."
        )
    return f"Stacks are missing or have no native frames: {problem}."


def complete(
    job: JobEvidence,
    output: bytes,
    snapshot: Callable[[Symptom], Machine | None],
    add_more: Callable[[Evidence], None] | None = None,
) -> tuple[Evidence, Diagnosis]:
    """Add the job's output, the kernel's and, where it could matter, the machine. Diagnose the whole."""
    gate.learn_output(output)
    knowledge, gaps = knowledge_for_a_job()
    kernel_text, unreadable = _kernel_text(job)
    texts = {"output": output, "kernel log": kernel_text.encode()}
    logs = [scan_bytes(source, data, knowledge) for source, data in texts.items() if data.strip()]
    evidence = Evidence(logs=logs, job=structs.replace(job, gaps=job.gaps + gaps))
    diagnosis = diagnose(evidence, knowledge)
    if diagnosis.symptom not in ("exception", "none"):
        evidence.machine = snapshot(diagnosis.symptom)
    if add_more:
        add_more(evidence)
    if add_more or evidence.machine:
        diagnosis = diagnose(evidence, knowledge)
    could_tell_more = diagnosis.symptom == "killed" or any(process.uses_gpu for process in job.look.processes)
    settled = bool(diagnosis.causes) and diagnosis.causes[0].confidence == "confirmed"
    if unreadable and could_tell_more and diagnosis.symptom in _GPU_SYMPTOMS and not settled:
        diagnosis.notes.append("The kernel log was not readable. It may say more: sudo dmesg | stallwart explain -")
    return evidence, diagnosis


def _kernel_text(job: JobEvidence) -> tuple[str, bool]:
    """Return the kernel's lines that concern this job, with NVML's Xid events where the kernel's own are missing."""
    try:
        lines, unreadable = (
            read_kernel_log(since=job.look.time - job.stalled_for - _MARGIN_SECONDS).splitlines(),
            False,
        )
    except KernelLogUnreadable:
        lines, unreadable = [], True
    pids = {process.pid for process in job.look.processes}
    used = {index for process in job.look.processes for index in process.gpus}
    addresses = {gpu.index: gpu.pci_address[:-2] for gpu in job.gpus if gpu.pci_address}
    own = {address for index, address in addresses.items() if index in used or not used}
    is_shared = any(gpu.mig_uuids for gpu in job.gpus if gpu.index in used or not used)
    logged = "\n".join(lines)
    lines = [line for line in lines if _concerns(line, pids, own, is_shared=is_shared)]
    for event in [] if is_shared else job.xids:
        address = None if event.index is None else addresses.get(event.index)
        line = f"NVRM: Xid (PCI:{address or '0000:00:00'}): {event.xid},"
        if (address is None or address in own) and line not in logged:
            # Only the kernel's line says whether such an error of NVLink was fatal.
            lines.append(f"{line} reported by NVML{', and may be Nonfatal' * (event.xid in _NVLINK_XIDS)}")
    return "\n".join(lines), unreadable


def _concerns(line: str, pids: set[int], own_gpus: set[str], *, is_shared: bool) -> bool:
    """On a shared machine, other people's processes crash and other people's GPUs fault.

    A container hides their GPUs from NVML, but not from the kernel's log. With MIG, they share a card with the job.
    """
    if "NVRM" in line:
        address, instance = _ADDRESS.search(line), _OF_AN_INSTANCE.search(line)
        if address and own_gpus and address[1].lower() not in own_gpus:
            return False
        if (fault := _OF_A_PROGRAM.search(line)) and procfs.has_the_kernels_pids():
            return int(fault[1]) in pids
        return not (is_shared and instance) or int(instance[1] or 0) in pids
    if found := _ABOUT_A_PROCESS.search(line):
        return int(found[1] or found[2]) in pids
    return "oom" not in line.lower()
