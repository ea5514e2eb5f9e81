"""Findings from what the sensors and counters showed while the tests ran."""

import collections
import time
from collections.abc import Iterator

from msgspec.structs import replace

from stallwart.assessment import HINT
from stallwart.diagnose.knowledge import Knowledge
from stallwart.evidence.stress import GpuRecord, HostRecord, StressEvidence
from stallwart.findings import Check, Finding
from stallwart.util.text import count, duration

POWER_CAP = "power cap"
"""The one reason for low clocks that every healthy card shows under full load."""
MANY_REPLAYS_A_MINUTE = 60
ORDINARY_HEAT = 85
_HEAT = Check("temperature", "hardware.thermal_power")
_COOLING = "Check the fans, the dust filters and the airflow, then run the test again."


def about_gpu(finding: Finding, gpu: int | None) -> Finding:
    if gpu is None:
        return finding
    return replace(finding, summary=f"GPU {gpu}: {finding.summary}", details={"gpu": gpu, **finding.details})


def health_findings(stress: StressEvidence, knowledge: Knowledge) -> list[Finding]:
    findings = []
    if earlier := stress.unfinished:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(earlier.phase_began_at))
        check = Check("earlier run", "hardware.host" if earlier.phase == "host-memory" else _HEAT.cause)
        summary = f"it never ended, and the machine has restarted since; it was in `{earlier.phase}`, begun {when}"
        why = "If the machine froze or switched off by itself, that was the test's result."
        findings.append(check.warn(summary, why=why))
    for gpu in stress.gpus:
        troubles = [
            *_heat(gpu),
            *_xids(gpu, knowledge),
            *_ecc(gpu, "hardware.gpu_memory", "its memory"),
            *_link(gpu, stress.seconds),
        ]
        findings += [about_gpu(finding, gpu.identity.index) for finding in (*troubles, *_readings(gpu))]
    if host := stress.host:
        if host.overheated_at is not None:
            summary = f"the CPU reached {host.peak_temperature} C, and the run stops above {host.overheated_at} C"
            findings.append(_HEAT.fail(summary, remedy=_COOLING))
        findings += _ecc(host, "hardware.host", "the host's RAM")
    if stress.driver_hang:
        summary = f"the driver stopped answering: {stress.driver_hang}"
        why = "A wedged driver and a GPU that has dropped off the bus both do this."
        remedy = "Read the kernel log for an Xid, then reboot."
        findings.append(Check("driver", "platform.driver_bug").fail(summary, why=why, remedy=remedy))
    elif stress.nvml_trouble and stress.gpus:
        summary = f"temperature, Xids, ECC counts and PCIe replays were not watched to the end: {stress.nvml_trouble}"
        findings.append(Check("sensors").unknown(summary))
    return findings


def _heat(gpu: GpuRecord) -> Iterator[Finding]:
    if gpu.overheated_at is not None:
        # The user may have set a limit that a healthy card passes.
        cause = _HEAT.cause if (gpu.peak_temperature or 0) >= ORDINARY_HEAT else None
        summary = f"reached {gpu.peak_temperature} C, and the run stops at {gpu.overheated_at} C"
        yield _HEAT.fail(summary, cause=cause, remedy=_COOLING)
    if reasons := {reason: seconds for reason, seconds in gpu.throttled_seconds.items() if reason != POWER_CAP}:
        yield Check("throttling", "hardware.thermal_power").warn(
            ", ".join(f"{reason} for {duration(seconds)}" for reason, seconds in reasons.items()),
            why="The card cut its clocks to protect itself from heat or from a sagging power supply.",
            remedy=_COOLING if all("thermal" in reason for reason in reasons) else "Check power cables and cooling.",
            details={"seconds": reasons},
        )


def _xids(gpu: GpuRecord, knowledge: Knowledge) -> Iterator[Finding]:
    for xid, times in collections.Counter(gpu.xids or []).items():
        rule = next((rule for rule in knowledge.rules.values() if xid in rule.xid and not rule.when), None)
        weights = rule.weights if rule else {}
        # In a job an Xid often means a bug in its code. The tests' kernels are known to be correct.
        ours = {cause: weight for cause, weight in weights.items() if not cause.startswith("code.")}
        maybe_theirs = gpu.shared and len(ours) < len(weights)
        is_severe = not maybe_theirs and (rule is None or rule.role == "error")
        causes = {} if maybe_theirs else ours or ({"hardware.gpu": HINT} if is_severe else {})
        why = rule.says if rule and len(ours) == len(weights) else None
        yield Check("xid").finding(
            "fail" if is_severe else "warn",
            f"the driver reported Xid {xid}, {count(times, 'time')}",
            cause=max(causes, key=causes.__getitem__, default=None),
            why="Another process was using this GPU, and may have caused it." if maybe_theirs else why,
            details={"xid": xid, "count": times, "weights": causes},
        )


def _ecc(record: GpuRecord | HostRecord, cause: str, memory: str) -> Iterator[Finding]:
    check, where = Check("ecc", cause), f"in {memory} during the run"
    if rise := record.ecc_uncorrected:
        yield check.fail(f"{count(rise, 'uncorrected error')} {where}", details={"uncorrected": rise})
    if rise := record.ecc_corrected:
        why = "ECC hid them from the tests; memory that keeps needing it is failing."
        yield check.warn(f"{count(rise, 'corrected error')} {where}", why=why, details={"corrected": rise})


def _link(gpu: GpuRecord, seconds: float) -> Iterator[Finding]:
    if gpu.fault:
        causes = {"lost": "hardware.gpu_lost", "power": "hardware.thermal_power"}
        cause = next((cause for word, cause in causes.items() if word in gpu.fault.lower()), "hardware.gpu")
        yield Check("driver", cause).fail(f"NVML: {gpu.fault}")
    if gpu.pcie_replays and gpu.pcie_replays > MANY_REPLAYS_A_MINUTE * max(1.0, seconds / 60):
        yield Check("pcie", "hardware.gpu_lost").warn(
            f"{count(gpu.pcie_replays, 'PCIe replay')} in {duration(seconds)}",
            why="The link resends damaged packets. This many mean a poor signal, which can end in a lost GPU.",
            remedy="Reseat the card, remove any riser, or set the slot one PCIe generation lower in the BIOS.",
            details={"pcie_replays": gpu.pcie_replays},
        )


def _readings(gpu: GpuRecord) -> Iterator[Finding]:
    if not gpu.samples:
        return
    limit = f" of {gpu.power_limit_watts:.0f} W" if gpu.power_limit_watts else ""
    errors = None if gpu.ecc_corrected is None else gpu.ecc_corrected + (gpu.ecc_uncorrected or 0)
    readings = {
        "temperature": None if gpu.peak_temperature is None else f"at most {gpu.peak_temperature} C",
        "power": None if gpu.peak_power_watts is None else f"at most {gpu.peak_power_watts:.0f} W{limit}",
        "Xids": None if gpu.xids is None else count(len(gpu.xids), "Xid"),
        "ECC": None if errors is None else count(errors, "ECC error"),
        "PCIe replays": None if gpu.pcie_replays is None else count(gpu.pcie_replays, "PCIe replay"),
    }
    shown = ", ".join(text for text in readings.values() if text)
    missing = ", ".join(name for name, text in readings.items() if text is None)
    summary = "; ".join(filter(None, [gpu.identity.name, shown, missing and f"not reported: {missing}"]))
    yield Check("sensors").finding("info" if shown else "unknown", summary)
