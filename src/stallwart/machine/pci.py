"""Collects NVIDIA's PCI devices and the bridges above them, and whether NVSwitches have their fabric manager."""

import re
from typing import Literal

from stallwart.evidence.machine import PCI_DEVICES, Machine, PciDevice
from stallwart.machine.files import Files

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NVIDIA = 0x10DE
_DISPLAY_CLASS, _OTHER_BRIDGE_CLASS = 0x03, 0x0680
_EXTENDED_START, _CONFIG_SIZE = 0x100, 0x1000
_ACS_CAPABILITY, _EXPRESS_CAPABILITY, _ROOT_PORT = 0x000D, 0x10, 4
_NO_WIDTH = (0, 63, 255)  # what a sleeping or emulated device reports


def read_pci(files: Files, machine: Machine) -> None:
    found: dict[str, PciDevice] = {}
    for address in files.names(PCI_DEVICES):
        directory = f"{PCI_DEVICES}/{address}"
        if files.number(f"{directory}/vendor") != _NVIDIA:
            continue
        kind = (files.number(f"{directory}/class") or 0) >> 8
        if kind == _OTHER_BRIDGE_CLASS:
            found[address] = PciDevice(address=address, role="nvswitch")
        elif kind >> 8 == _DISPLAY_CLASS:
            found[address] = gpu = _device(files, address, "gpu", directory)
            gpu.iommu_type = gpu.iommu_type or _group_type(files, address)
            above = ""
            for name in (files.resolve(directory) or "").split("/")[1:-1]:
                above += f"/{name}"
                if _ADDRESS.fullmatch(name):
                    gpu.bridges.append(name)
                    found[name] = found.get(name) or _device(files, name, "bridge", above)
    machine.pci = list(found.values())
    if files.exists(PCI_DEVICES):
        machine.iommu_active = bool(files.names("/sys/kernel/iommu_groups") or files.names("/sys/class/iommu"))
    switches = files.names("/proc/driver/nvidia-nvswitch/devices")
    machine.nvswitch = bool(switches) or any(device.role == "nvswitch" for device in machine.pci)
    if machine.nvswitch and files.shows_every_process():
        names = (files.line(f"/proc/{pid}/comm") or "" for pid in files.names("/proc") if pid.isdigit())
        machine.fabric_manager_running = any(name.startswith("nv-fabricmanag") for name in names)


def _device(files: Files, address: str, role: Literal["gpu", "bridge"], directory: str) -> PciDevice:
    def attribute(name: str) -> str:
        """An archive that kept no links has a device's files under either of its two paths."""
        return f"{directory}/{name}" if files.exists(f"{directory}/{name}") else f"{PCI_DEVICES}/{address}/{name}"

    def width(name: str) -> int | None:
        lanes = files.number(attribute(name))
        return None if lanes in _NO_WIDTH else lanes

    config = files.data(attribute("config"), _CONFIG_SIZE if role == "bridge" else 4) or b""
    device = PciDevice(
        address=address,
        role=role,
        driver=files.link_name(f"{directory}/driver"),
        iommu_type=files.line(attribute("iommu_group/type")),
        link_width=width("current_link_width"),
        max_link_width=width("max_link_width"),
        unreachable=config.startswith(b"\xff" * 4),
    )
    for severity in ("correctable", "nonfatal", "fatal"):
        if (total := aer_total(files.text(attribute(f"aer_dev_{severity}")) or "")) is not None:
            device.errors[severity] = total
    if role == "bridge" and not device.unreachable:
        device.acs_control, device.root_port = acs_control(config), is_root_port(config)
    return device


def _group_type(files: Files, address: str) -> str | None:
    """Find a card's group from the other end, for an archive that lost the card's link to it."""
    members = files.glob(f"/sys/kernel/iommu_groups/*/devices/*{address}")
    return files.line(f"{members[0].rpartition('/devices/')[0]}/type") if members else None


def aer_total(text: str) -> int | None:
    counts = {name: int(count) for name, count in re.findall(r"^(\S.*) (\d{1,15})$", text, re.MULTILINE)}
    totals = [count for name, count in counts.items() if name.startswith("TOTAL_ERR")]
    # Software that probes the bus causes these two, also on a healthy link.
    harmless = counts.get("UnsupReq", 0) + counts.get("NonFatalErr", 0)
    return max(0, sum(totals or counts.values()) - harmless) if counts else None


def _word(config: bytes, offset: int, size: int) -> int:
    return int.from_bytes(config[offset : offset + size], "little")


def acs_control(config: bytes) -> int | None:
    """Return the ACS control word, 0 without the capability, or None when the kernel withheld that part."""
    offset, seen = _EXTENDED_START, set()
    while offset >= _EXTENDED_START and offset not in seen:
        if offset + 8 > len(config):
            return None
        seen.add(offset)
        header = _word(config, offset, 4)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return _word(config, offset + 6, 2)
        offset = header >> 20 & 0xFFC
    return 0


def is_root_port(config: bytes) -> bool | None:
    offset, seen = _word(config, 0x34, 1) & 0xFC, set()
    while offset >= 0x40 and offset not in seen and offset + 4 <= len(config):
        seen.add(offset)
        if config[offset] == _EXPRESS_CAPABILITY:
            return config[offset + 2] >> 4 == _ROOT_PORT
        offset = config[offset + 1] & 0xFC
    return None
