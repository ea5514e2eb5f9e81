"""Rules for what NVML says of each GPU: its state, memory, clocks and users."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from stallwart.diagnose.machine.facts import ON_THE_MACHINE, cite_gpu, label, listed
from stallwart.evidence.machine import Gpu, Machine
from stallwart.findings import Check, Finding, Status
from stallwart.util.text import size

MANY_CORRECTED = 1000
BUSY_PERCENT = 10
BUSY_BYTES = 1 << 30
_RECOVERY = {1: "reset", 2: "reboot", 3: "drain of P2P traffic", 4: "drain and reset", 6: "bus reset", 7: "reboot"}
_SLOWDOWNS = {0x08: "hardware slowdown", 0x40: "hardware thermal slowdown", 0x80: "power brake"}
_SOFT_THERMAL = 0x20
_LEFT_OVER = {
    "orphan": "its launcher has ended",
    "zombie": "it has died",
    "stopped": "it is suspended",
    "gone": "it has ended",
}

_TURN_ON_ECC = "Turn ECC on with `sudo nvidia-smi -e 1`, and reboot."


class _Check(NamedTuple):
    name: str
    rule: Callable[[Machine, Gpu], Finding | None]
    field: str
    """Where this is None, the GPU gave the rule nothing to judge."""
    subject: str
    passed: str
    instead: str


def check_gpus(machine: Machine) -> Iterator[Finding]:
    if not machine.gpus:
        return
    if machine.origin == "root" or machine.nvml_failure:
        yield Check("gpu.health").unknown(
            "ECC, row remapping, NVLink, throttling, clock offsets and leftover processes were not checked: only "
            "NVML shows them.",
            "Get `nvidia-smi` to work." if machine.nvml_failure else ON_THE_MACHINE,
        )
        return
    yield from filter(None, (_state(machine, gpu) for gpu in machine.gpus))
    for check in _CHECKS:
        found = [finding for gpu in machine.gpus if (finding := check.rule(machine, gpu))]
        unreported = [gpu for gpu in machine.gpus if getattr(gpu, check.field) is None]
        yield from found
        if unreported:
            summary = f"NVML shows no {check.subject} for GPU {listed(gpu.index for gpu in unreported)}."
            switched_off = check.field == "ecc_uncorrected" and any(gpu.ecc_enabled is False for gpu in unreported)
            if switched_off:
                yield Check(check.name).unknown(summary, _TURN_ON_ECC)
            else:  # nothing would allow it
                yield Check(check.name).unknown(f"{summary} {check.instead}")
        elif not found:
            yield Check(check.name).ok(check.passed)


def busy_reason(gpu: Gpu) -> str | None:
    """Say why a test would disturb this GPU, or return None when it is idle. A desktop's own use is no reason."""
    if gpu.users:
        return f"in use by pid {listed(user.pid for user in gpu.users)}"
    if gpu.users is None and gpu.utilisation is None and gpu.memory_used is None:
        return "possibly in use: NVML does not tell"
    # Containers and WSL do not list the processes of others.
    if (gpu.memory_used or 0) >= max(2 * BUSY_BYTES, (gpu.memory_total or 0) // 8):
        return f"in use: {size(gpu.memory_used or 0)} of its memory is taken"
    if (gpu.utilisation or 0) >= 50 or (
        (gpu.utilisation or 0) >= BUSY_PERCENT and (gpu.memory_used or 0) >= BUSY_BYTES
    ):
        return f"in use: {gpu.utilisation}% busy"
    return None


def gpu_finding(
    machine: Machine, gpu: Gpu, check: str, status: Status, cause: str, *, fact: str, why: str, remedy: str
) -> Finding:
    return Check(check, cause).finding(
        status,
        f"{label(gpu)}: {fact}.",
        why=why,
        evidence=[cite_gpu(machine, gpu, fact)],
        remedy=remedy,
        details={"gpu": gpu.index, "uuid": gpu.uuid},
    )


def _reset(gpu: Gpu) -> str:
    return f"End its jobs and run `sudo nvidia-smi --gpu-reset -i {gpu.index}`, or reboot."


def _state(machine: Machine, gpu: Gpu) -> Finding | None:
    action = _RECOVERY.get(gpu.recovery_action or 0)
    if gpu.fault is None and action is None:
        return None
    fact = gpu.fault or f"the driver asks for a {action}"
    cause, remedy = "hardware.gpu", "Reboot the machine." if action == "reboot" else _reset(gpu)
    if "lost" in fact.lower():
        cause, remedy = "hardware.gpu_lost", "Power off, reseat the card, its riser and its power cables, and restart."
    elif "power" in fact.lower():
        cause, remedy = "hardware.thermal_power", "Power off, and connect each of the card's power sockets firmly."
    elif "inforom" in fact.lower():
        why, remedy = "The card can no longer record its memory errors.", "Ask the vendor to reflash or replace it."
        return gpu_finding(machine, gpu, "gpu.inforom", "warn", cause, fact=fact, why=why, remedy=remedy)
    return gpu_finding(machine, gpu, "gpu.state", "fail", cause, fact=fact, why="No job can rely on it.", remedy=remedy)


def _memory(machine: Machine, gpu: Gpu) -> Finding | None:
    replace = "Take it out of service, and send the output of `sudo nvidia-bug-report.sh` to the vendor."
    reset = _reset(gpu)
    cases: list[tuple[object, Status, str, str]] = [
        (gpu.remap_failed, "fail", "a bad memory row could not be remapped", replace),
        (gpu.sram_threshold_exceeded, "fail", "uncorrectable SRAM errors have passed NVIDIA's threshold", replace),
        (gpu.ecc_uncorrected, "fail", f"{gpu.ecc_uncorrected} uncorrectable ECC errors since the driver loaded", reset),
        (gpu.remap_pending or gpu.retirement_pending, "warn", "bad memory waits for a reset to be retired", reset),
        (
            gpu.ecc_corrected,
            "warn" if (gpu.ecc_corrected or 0) >= MANY_CORRECTED else "info",
            f"{gpu.ecc_corrected} corrected ECC errors since the driver loaded",
            "Watch `nvidia-smi -q -d ECC,ROW_REMAPPER`, and tell the vendor if the count keeps rising.",
        ),
    ]
    why = "Corrected errors do no harm by themselves. An uncorrectable one ends the job that touches it."
    for applies, status, fact, remedy in cases:
        if applies:
            return gpu_finding(
                machine, gpu, "gpu.memory", status, "hardware.gpu_memory", fact=fact, why=why, remedy=remedy
            )
    return None


def _throttling(machine: Machine, gpu: Gpu) -> Finding | None:
    reasons = gpu.clock_event_reasons or 0
    severe = [name for bit, name in _SLOWDOWNS.items() if reasons & bit]
    if not severe and not reasons & _SOFT_THERMAL:
        return None
    heat = "" if gpu.temperature is None else f", at {gpu.temperature} °C"
    return gpu_finding(
        machine,
        gpu,
        "gpu.throttling",
        "warn" if severe else "info",
        "hardware.thermal_power",
        fact=f"clocks are held down by {listed(severe) or 'its temperature limit'}{heat}",
        why="The card is protecting itself from heat or a weak supply, and every other rank waits for it.",
        remedy="Check its fans, airflow and power cables. Meanwhile, lower its limit with "
        f"`sudo nvidia-smi -i {gpu.index} -pl WATTS`.",
    )


def _offsets(machine: Machine, gpu: Gpu) -> Finding | None:
    offsets = {"core": gpu.core_offset_mhz or 0, "memory": gpu.memory_offset_mhz or 0}
    if max(offsets.values()) <= 0:
        return None
    return gpu_finding(
        machine,
        gpu,
        "gpu.clock_offsets",
        "warn",
        "hardware.overclock",
        fact=listed(f"{clock} clock offset {offset:+d} MHz" for clock, offset in offsets.items() if offset),
        why="An overclock or undervolt that is stable in games can crash training once in hours.",
        remedy="Set both offsets to 0 in the tool that made them (nvidia-settings, LACT, Afterburner), and keep it "
        "from restoring them at start.",
    )


def _leftovers(machine: Machine, gpu: Gpu) -> Finding | None:
    users = [user for user in gpu.users or [] if user.state in _LEFT_OVER]
    if not users:
        return None
    facts = (
        f"pid {user.pid} ({user.name or 'unnamed'}) holds {size(user.memory_used) if user.memory_used else 'memory'} "
        f"though {_LEFT_OVER[str(user.state)]}"
        for user in users
    )
    pids = " ".join(str(user.pid) for user in users)
    finding = gpu_finding(
        machine,
        gpu,
        "gpu.processes",
        "warn",
        "resource.gpu_memory",
        fact=listed(facts),
        why="The next job has that much less memory.",
        remedy=f"If `ps -fp {pids.replace(' ', ',')}` shows nothing that you need, run `kill -9 {pids}`. "
        "If the memory stays taken, `sudo fuser -v /dev/nvidia*` lists the children that hold it.",
    )
    finding.details["all_dead"] = all(user.state in ("zombie", "gone") for user in users)
    return finding


_CHECKS = (
    _Check(
        "gpu.memory",
        _memory,
        "ecc_uncorrected",
        "memory error counts",
        "No memory error is outstanding.",
        "That takes ECC, which most GeForce cards lack. `stallwart stress --only gpu-memory` tests them.",
    ),
    _Check(
        "gpu.throttling",
        _throttling,
        "clock_event_reasons",
        "reasons for low clocks",
        "Neither heat nor power slows the clocks now.",
        "Watch `nvidia-smi dmon` under load.",
    ),
    _Check(
        "gpu.clock_offsets",
        _offsets,
        "core_offset_mhz",
        "clock offsets",
        "No overclock is set by an offset.",
        "Look in the tool that would set them, such as nvidia-settings or Afterburner.",
    ),
    _Check(
        "gpu.processes",
        _leftovers,
        "users",
        "processes",
        "No leftover process is seen to hold GPU memory.",
        "Under WSL, look in the Task Manager of Windows.",
    ),
)
