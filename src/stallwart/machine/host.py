"""Collects the kernel, the CPU, the firmware and host memory."""

import re

from stallwart.evidence.machine import Bios, Cpu, Machine, MemoryController, is_wsl
from stallwart.machine.files import Files, whole_number

_BOOT_OPTION = re.compile(r"(?<!\S)(?:(?:intel_|amd_)?iommu(?:\.\w+)?|pci|pcie_\w+)=\S+")
_CPU_FIELD = re.compile(
    r"^[ \t]{0,8}(vendor[_ ]id|cpu family|model name|model|stepping|microcode|flags|hypervisor vendor)[ \t]*:(.*)",
    re.MULTILINE | re.IGNORECASE,
)
_HYPERVISORS = re.compile(r"QEMU|KVM|VMware|VirtualBox|Xen|Virtual Machine|Google Compute Engine|OpenStack")
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/run/secrets/kubernetes.io")


def boot_options(command_line: str) -> list[str]:
    """Keep what concerns the IOMMU and PCI: the rest can hold passwords."""
    return _BOOT_OPTION.findall(command_line)


def read_system(files: Files, machine: Machine) -> None:
    banner = re.match(r"Linux version (\S+)", files.line("/proc/version") or "")
    machine.kernel = files.line("/proc/sys/kernel/osrelease") or (banner[1] if banner else None)
    machine.host = files.line("/proc/sys/kernel/hostname") or files.line("/etc/hostname")
    command_line = files.line("/proc/cmdline")
    machine.boot_options = None if command_line is None else boot_options(command_line)
    machine.uptime = whole_number((files.line("/proc/uptime") or "").partition(".")[0])
    machine.container = any(map(files.exists, _CONTAINER_MARKS))
    total = re.search(r"^MemTotal:\s+(\d{1,15}) kB", files.text("/proc/meminfo") or "", re.MULTILINE)
    machine.memory_total = int(total[1]) << 10 if total else None
    read_cpu((files.text("/proc/cpuinfo", 1 << 14) or "").strip().partition("\n\n")[0], machine)
    _read_firmware(files, machine)
    machine.memory_controllers = _memory_controllers(files) or None


def read_cpu(text: str, machine: Machine) -> None:
    """Read /proc/cpuinfo or the output of lscpu."""
    fields = {name.lower(): value.strip() for name, value in reversed(_CPU_FIELD.findall(text))}
    if "flags" in fields or "hypervisor vendor" in fields:
        machine.virtual = "hypervisor vendor" in fields or "hypervisor" in fields["flags"].split()
    if fields.keys() & {"model name", "cpu family"}:
        machine.cpu = Cpu(
            name=fields.get("model name"),
            vendor=fields.get("vendor_id") or fields.get("vendor id"),
            family=whole_number(fields.get("cpu family")),
            model=whole_number(fields.get("model")),
            stepping=whole_number(fields.get("stepping")),
            microcode=whole_number(fields.get("microcode")),
        )


def _read_firmware(files: Files, machine: Machine) -> None:
    def dmi(name: str) -> str | None:
        return files.line(f"/sys/class/dmi/id/{name}") or files.line(f"/sys/devices/virtual/dmi/id/{name}")

    bios = Bios(vendor=dmi("bios_vendor"), version=dmi("bios_version"), date=dmi("bios_date"), board=dmi("board_name"))
    machine.bios = None if bios == Bios() else bios
    # Arm has no hypervisor flag, and GPU passthrough set-ups often hide it.
    if _HYPERVISORS.search(f"{dmi('sys_vendor')} {dmi('product_name')}"):
        machine.virtual = True


def _memory_controllers(files: Files) -> list[MemoryController]:
    controllers = []
    for directory in files.glob("/sys/devices/system/edac/mc/mc*"):
        corrected, uncorrected = files.number(f"{directory}/ce_count"), files.number(f"{directory}/ue_count")
        if corrected is not None or uncorrected is not None:
            name = directory.rpartition("/")[2]
            controllers.append(MemoryController(name=name, corrected=corrected or 0, uncorrected=uncorrected or 0))
    return controllers


def read_wsl_settings(files: Files, machine: Machine) -> None:
    if not is_wsl(machine):
        return
    for path in files.glob("/mnt/c/Users/*/.wslconfig"):
        if setting := re.search(r"^[ \t]*memory[ \t]*=[ \t]*(\w+)", files.text(path) or "", re.MULTILINE | re.I):
            machine.wsl_memory_setting = f"memory={setting[1]} in {path}"
