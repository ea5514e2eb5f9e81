"""Which jobs each check concerns, and which symptoms its findings can explain."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from stallwart.assessment import DECISIVE, HINT, STRONG
from stallwart.findings import Finding

Scope = Literal["any", "gpu", "several_gpus"]
FAIR = (HINT + STRONG) / 2


class CheckRelevance(NamedTuple):
    """Which jobs one check concerns, and how much its finding weighs for each symptom."""

    scope: Scope
    weights: Mapping[str, float]
    """By symptom, for a warning or a failure."""
    suspects: bool = False
    """A finding that is only information, but names a cause, is worth a hint."""
    announce: bool = True
    """It is printed when a job starts."""


def _each(weight: float, *symptoms: str) -> dict[str, float]:
    return dict.fromkeys(symptoms, weight)


_STALL = ("hang", "comm_timeout")
_COMMUNICATION = (*_STALL, "comm_error")
_GPU_ERRORS = ("cuda_fault", "wrong_result")
_CRASH = (*_GPU_ERRORS, "native_crash")
_START = "startup_failure"
_FAULTY_GPU = _each(FAIR, *_COMMUNICATION, "native_crash") | _each(STRONG, *_GPU_ERRORS, _START)
_BAD_INSTALL = {_START: STRONG} | _each(FAIR, "cuda_fault", "comm_error")
_BAD_PEERS = _each(FAIR, *_STALL) | _each(HINT, "comm_error", *_GPU_ERRORS)
_TESTED_PEERS = _each(DECISIVE, *_COMMUNICATION) | _each(FAIR, *_GPU_ERRORS)

RELEVANCE = {
    "wsl.kernel": CheckRelevance(
        "gpu", {"hang": STRONG + HINT, "comm_timeout": STRONG} | _each(FAIR, _START, "cuda_fault"), True
    ),
    "wsl.driver": CheckRelevance("gpu", {_START: STRONG, "native_crash": FAIR}),
    "wsl.memory": CheckRelevance("any", _each(FAIR, "killed"), suspects=True),
    "driver.state": CheckRelevance("gpu", _FAULTY_GPU),
    "driver.libraries": CheckRelevance("gpu", _BAD_INSTALL),
    "driver.architecture": CheckRelevance("gpu", _BAD_INSTALL),
    "driver.binding": CheckRelevance("gpu", {_START: STRONG}),
    "fabric_manager": CheckRelevance("gpu", {_START: STRONG} | _each(FAIR, *_COMMUNICATION)),
    "cuda.runtime": CheckRelevance("gpu", _BAD_INSTALL),
    "cuda.architecture": CheckRelevance("gpu", _BAD_INSTALL | {"cuda_fault": STRONG, "hang": HINT}),
    "libraries": CheckRelevance("gpu", _BAD_INSTALL | _each(HINT, "native_crash")),
    "nccl.version": CheckRelevance("several_gpus", _each(STRONG, "comm_error", "cuda_fault") | _each(HINT, *_STALL)),
    "gpu.state": CheckRelevance("gpu", _FAULTY_GPU),
    "gpu.inforom": CheckRelevance("gpu", _each(HINT, *_GPU_ERRORS), announce=False),
    "gpu.memory": CheckRelevance("gpu", _FAULTY_GPU),
    "gpu.throttling": CheckRelevance("gpu", _each(FAIR, *_GPU_ERRORS) | _each(HINT, *_STALL)),
    "gpu.clock_offsets": CheckRelevance("gpu", _each(STRONG, *_GPU_ERRORS) | _each(HINT, *_STALL)),
    "gpu.processes": CheckRelevance("gpu", {"out_of_memory": FAIR}),
    "pcie.width": CheckRelevance("gpu", _each(HINT, *_GPU_ERRORS), announce=False),
    "pcie.errors": CheckRelevance("gpu", _each(FAIR, *_GPU_ERRORS, _START) | _each(HINT, *_STALL)),
    "nvlink": CheckRelevance("several_gpus", _each(FAIR, *_COMMUNICATION, *_GPU_ERRORS)),
    "p2p.driver": CheckRelevance("several_gpus", _BAD_PEERS | _each(STRONG, *_STALL), suspects=True),
    "p2p.iommu": CheckRelevance("several_gpus", _BAD_PEERS, suspects=True),
    "p2p.acs": CheckRelevance("several_gpus", _BAD_PEERS),
    "nccl.transports": CheckRelevance(
        "several_gpus", {"hang": STRONG} | _each(FAIR, "comm_timeout", "comm_error"), True
    ),
    "nccl.ineffective": CheckRelevance("several_gpus", _each(HINT, *_COMMUNICATION)),
    "nccl.forced": CheckRelevance("several_gpus", _each(HINT, *_COMMUNICATION), suspects=True),
    "nccl.host_allocations": CheckRelevance("several_gpus", _each(HINT, "comm_error", "native_crash"), suspects=True),
    "nccl.interface": CheckRelevance("several_gpus", {"comm_error": STRONG} | _each(HINT, *_STALL)),
    "nccl.network": CheckRelevance("several_gpus", {"comm_error": FAIR}),
    "host.microcode": CheckRelevance("any", _each(STRONG, *_CRASH), suspects=True),
    "host.memory": CheckRelevance("any", _each(STRONG, *_CRASH) | {"killed": HINT}),
    "host.bios": CheckRelevance("any", _each(HINT, *_CRASH), suspects=True, announce=False),
    "limits.shared_memory": CheckRelevance("any", _each(HINT, "native_crash", "comm_error")),
    "limits.locked_memory": CheckRelevance("several_gpus", {"comm_error": FAIR}),
    "limits.open_files": CheckRelevance("any", {"comm_error": HINT}),
    "limits.disk": CheckRelevance("any", {"native_crash": HINT}),
    "build_locks": CheckRelevance("any", _each(HINT, *_STALL)),
    "kernel_log.gpu": CheckRelevance("gpu", _each(FAIR, *_GPU_ERRORS, _START) | _each(HINT, *_COMMUNICATION)),
    "kernel_log.host": CheckRelevance("any", _each(FAIR, *_CRASH)),
    "kernel_log.memory": CheckRelevance("any", {}, announce=False),
    "active.compute": CheckRelevance("gpu", _FAULTY_GPU),
    "active.peer_copy": CheckRelevance("several_gpus", _TESTED_PEERS),
    "active.all_reduce": CheckRelevance("several_gpus", _TESTED_PEERS),
    "active.all_reduce_one_process": CheckRelevance("several_gpus", _TESTED_PEERS),
}


def findings_for_job(findings: Iterable[Finding], *, uses_gpu: bool, several_gpus: bool) -> list[Finding]:
    """Pick the warnings and failures that are worth interrupting this job's output for."""
    concerns = {"any": True, "gpu": uses_gpu or several_gpus, "several_gpus": several_gpus}
    return [
        finding
        for finding in findings
        if finding.status in ("warn", "fail")
        and (relevance := RELEVANCE[finding.check]).announce
        and concerns[relevance.scope]
    ]
