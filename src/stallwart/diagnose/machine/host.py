"""Rules for the host: CPU microcode, memory error counters, the BIOS and WSL."""

import re
from collections.abc import Iterator
from datetime import datetime, timezone

from stallwart.diagnose.machine.facts import cite, how_to_include, is_guest, version
from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Cpu, Machine, is_wsl
from stallwart.findings import Check, Finding
from stallwart.util.text import size

VOLTAGE_FIXED = 0x12B
NEWEST_FIX = 0x12F
OLD_BIOS_YEARS = 2
MANY_CORRECTED = 24
UPDATE_BIOS = "Install the newest BIOS from the maker of the board, and load its default settings."
_YEAR = 365.25 * 86400
FREEZE_FIXED = (5, 10, 60, 1)
KILL_FIXED = (5, 10, 102, 1)
LITTLE_MEMORY = 4 << 30
_UPDATE_WSL = "In Windows, run `wsl --update` and then `wsl --shutdown`. `uname -r` must then show 5.10.102.1 or later."
_DRIVER_PACKAGES = ("nvidia-driver-", "libnvidia-compute-", "nvidia-dkms-", "nvidia-utils-", "cuda-drivers")


def check_host(machine: Machine) -> Iterator[Finding]:
    yield from (_microcode(machine), _memory_errors(machine), _bios(machine))


def suspect_the_bios(findings: list[Finding]) -> None:
    """An old BIOS is worth a warning only once the kernel has logged crashes that point to the host."""
    if any(finding.check == "kernel_log.host" for finding in findings):
        for finding in findings:
            if finding.check == "host.bios" and finding.cause:
                finding.status, finding.remedy = "warn", UPDATE_BIOS


def _ages_by_voltage(cpu: Cpu) -> bool:
    """Intel's notice is about the desktop parts of one model and stepping. Others number their microcode apart."""
    name = cpu.name or ""
    if re.search(r"Xeon|\d(?:HX|H|HK|U|P)\b", name) or cpu.vendor not in (None, "GenuineIntel"):
        return False
    if cpu.model is None:  # a pasted report may give only the name
        return bool(re.search(r"i[79]-1[34]\d00|i5-1[34]600K", name))
    return cpu.family in (None, 6) and cpu.model == 0xB7 and cpu.stepping in (None, 1)


def _microcode(machine: Machine) -> Finding:
    check = Check("host.microcode", "hardware.host")
    cpu = machine.cpu
    if cpu is None:
        return check.unknown("The CPU is not known.", how_to_include(machine, "/proc/cpuinfo"))
    if not _ages_by_voltage(cpu):
        return check.ok(f"No microcode fault that breaks GPU jobs is known for {cpu.name or 'this CPU'}.")
    revision = None if is_guest(machine) or not cpu.microcode or cpu.microcode > 0xFFF else cpu.microcode
    finding = check.warn(
        f"{cpu.name} runs microcode {revision or 0:#x}, from before Intel's voltage fix in 0x12b.",
        why="High voltage ages these CPUs until they compute wrongly: CUDA errors at random, and segfaults in any "
        "program. The fix stops the ageing but repairs nothing.",
        evidence=[cite(machine, "cpu", "/proc/cpuinfo", f"{cpu.name}, microcode {cpu.microcode or 0:#x}")],
        remedy="Install a BIOS with microcode 0x12f or later, and choose Intel's default power settings in it. If "
        "crashes go on, have the CPU replaced under warranty.",
    )
    if revision is None:
        finding.status, finding.why = "unknown", None
        finding.summary = f"{cpu.name} needs microcode 0x12b or later, and its true revision cannot be seen from here."
        finding.remedy = "Look it up in the BIOS set-up, or in the release notes of the installed BIOS."
    elif revision >= VOLTAGE_FIXED:
        finding.status = "ok" if revision >= NEWEST_FIX else "info"
        finding.summary = f"{cpu.name} runs microcode {revision:#x}, which has Intel's voltage fix."
        finding.why = "Linux can load newer microcode than the BIOS holds, and a CPU that has aged already stays so."
        finding.remedy = None if revision >= NEWEST_FIX else "A BIOS with 0x12f covers further cases."
    return finding


def _memory_errors(machine: Machine) -> Finding:
    check = Check("host.memory", "hardware.host")
    if not machine.memory_controllers:
        return check.unknown(
            "The host reports no memory error counts (EDAC), as is usual without ECC memory. `stallwart stress "
            "--only host-memory` tests the memory instead.",
        )
    faulty = [each for each in machine.memory_controllers if each.corrected or each.uncorrected]
    corrected, uncorrected = sum(each.corrected for each in faulty), sum(each.uncorrected for each in faulty)
    if not faulty:
        return check.ok("Host memory has had no ECC errors since boot.")
    return check.finding(
        "fail" if uncorrected else "warn" if corrected >= MANY_CORRECTED else "info",
        f"Host memory has had {corrected} corrected and {uncorrected} uncorrected errors since boot.",
        why="A few corrected errors are normal. Many point to a failing module, and an uncorrected one corrupts data.",
        evidence=[
            Citation(
                source=f"/sys/devices/system/edac/mc/{each.name}",
                text=f"ce_count {each.corrected}, ue_count {each.uncorrected}",
            )
            for each in faulty
        ],
        remedy="Find the module with `grep . /sys/devices/system/edac/mc/mc*/*/dimm_*count`, and reseat or replace it.",
    )


def _bios(machine: Machine) -> Finding:
    check = Check("host.bios")
    if is_guest(machine):
        return check.unknown("A virtual machine cannot see the host's BIOS.", "Run `stallwart doctor` on the host.")
    bios = machine.bios
    if bios is None:
        return check.unknown("The BIOS version is not known.", how_to_include(machine, "/sys/class/dmi/id"))
    try:
        released = datetime.strptime(bios.date or "", "%m/%d/%Y").replace(tzinfo=timezone.utc).timestamp()
        years = (machine.taken_at - released) / _YEAR if machine.taken_at else None
    except ValueError:
        years = None
    name = " ".join(filter(None, (bios.vendor, bios.version, bios.date and f"of {bios.date}")))
    old = years is not None and years >= OLD_BIOS_YEARS
    return check.info(
        f"BIOS {name}{f' on {bios.board}' if bios.board else ''}{f', {years:.1f} years old' if years else ''}.",
        cause="hardware.host" if old else None,
        why="Age is no fault, but a BIOS update has often ended crashes that come at random." if old else None,
        evidence=[Citation(source="/sys/class/dmi/id", text=f"BIOS {name}")] if old else [],
    )


def check_wsl(machine: Machine) -> Iterator[Finding]:
    if is_wsl(machine):
        yield _wsl_kernel(machine)
        if machine.origin != "reports":
            yield from (_wsl_driver(machine), _wsl_memory(machine))


def _wsl_kernel(machine: Machine) -> Finding:
    check = Check("wsl.kernel", "platform.wsl")
    release = version(machine.kernel)
    finding = check.warn(
        f"WSL kernel {machine.kernel} is older than 5.10.60.1, and GPU jobs freeze on it at random.",
        why="The job stops without an error while the GPU idles with its memory held. Kernel 5.10.60.1 renewed the "
        "GPU driver of WSL, and users found the freeze gone.",
        evidence=[cite(machine, "kernel", "/proc/sys/kernel/osrelease", str(machine.kernel))],
        remedy=_UPDATE_WSL,
    )
    if not release:
        return check.unknown(f"The WSL kernel's name, {machine.kernel}, holds no version.")
    if release < (4, 19):
        finding.summary, finding.why = "This is WSL 1, which has no GPU access.", None
        finding.remedy = "In Windows, run `wsl --update` and `wsl --set-version DISTRIBUTION 2`."
    elif release[:3] >= KILL_FIXED[:3]:
        finding.status, finding.remedy = "ok", None
        finding.summary = f"WSL kernel {machine.kernel} has the known GPU fixes."
        finding.why = "Hangs are still reported on new kernels, so this does not clear WSL."
    elif release[:3] >= FREEZE_FIXED[:3]:
        finding.status = "info"
        finding.summary = f"WSL kernel {machine.kernel} is past the known freeze, but older than 5.10.102.1."
        finding.why = "Before 5.10.102.1, killing a GPU process can deadlock."
    return finding


def _wsl_driver(machine: Machine) -> Finding:
    check = Check("wsl.driver", "platform.wsl")
    evidence = [
        Citation(source=library.path, text=f"version {library.version}")
        for library in machine.libraries
        if library.name in ("cuda", "nvidia-ml") and library.place == "system" and "/wsl/" not in library.path
    ]
    evidence += [Citation(source=path, text=f"kernel module {text}") for path, text in machine.module_versions.items()]
    evidence += [
        Citation(source="/var/lib/dpkg/status", text=f"{name} {release}")
        for name, release in (machine.system_packages or {}).items()
        if name.startswith(_DRIVER_PACKAGES)
    ]
    if not evidence:
        return check.ok("No Linux NVIDIA driver is installed beside the Windows one.")
    return check.warn(
        "A Linux NVIDIA driver is installed inside WSL.",
        why="Only the Windows driver works here. The Linux one's libcuda.so can hide that in /usr/lib/wsl/lib.",
        evidence=evidence,
        remedy="Run `sudo apt purge 'nvidia-driver-*' 'libnvidia-compute-*' 'cuda-drivers*'` (or `sudo "
        "nvidia-uninstall` after a .run installer), then `wsl --shutdown` in Windows. For the CUDA toolkit install "
        "`cuda-toolkit`, never `cuda`, which brings the driver back.",
    )


def _wsl_memory(machine: Machine) -> Finding:
    check = Check("wsl.memory", "resource.host_memory")
    if machine.memory_total is None:
        return check.unknown("The memory that WSL may use is not known: /proc/meminfo could not be read.")
    little = machine.memory_total < LITTLE_MEMORY
    setting = machine.wsl_memory_setting or "by default, a share of what Windows has"
    return check.finding(
        "warn" if little else "info",
        f"WSL may use {size(machine.memory_total)} of memory ({setting}).",
        why="A job that needs more is killed, however much Windows has free.",
        evidence=[Citation(source="/proc/meminfo", text=f"MemTotal {size(machine.memory_total)}")],
        remedy="To raise it, set `memory=` (such as `memory=24GB`) under `[wsl2]` in %UserProfile%\\.wslconfig, and "
        "run `wsl --shutdown`.",
    )
