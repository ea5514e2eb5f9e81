"""Helpers that several rules share: versions, GPUs, and citations of where a fact came from."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from stallwart.diagnosis import Citation
from stallwart.evidence.machine import Gpu, Machine, PciDevice, is_wsl

Item = TypeVar("Item")
Key = TypeVar("Key")
Version = tuple[int, ...]
ON_THE_MACHINE = "Run `stallwart doctor` on the machine itself."

_CAPABILITY_BY_NAME = (
    (r"RTX 50[5-9]0|Blackwell", (12, 0)),
    (r"\bG?B[123]00\b", (10, 0)),
    (r"\bG?H[128]00\b|\bH20\b", (9, 0)),
    (r"GeForce RTX 40[5-9]0|\bAda\b|\bL(?:4|20|40S?)\b", (8, 9)),
    (r"\bA(?:100|800|30)\b", (8, 0)),
    (r"GeForce RTX 30[5-9]0|RTX A\d{4}|\bA(?:10G?|16|40)\b", (8, 6)),
    (r"RTX 20[678]0|GTX 16[356]0|TITAN RTX|Quadro RTX|\bT4\b", (7, 5)),
    (r"V100|TITAN V\b", (7, 0)),
    (r"GTX 10[5-8]0|TITAN Xp|\bP(?:100|40?)\b|Quadro P\d{4}", (6, 0)),
    (r"GTX 9[5-8]0|GTX TITAN X|Tesla M\d", (5, 2)),
    (r"Tesla K\d|GTX 7[678]0", (3, 5)),
)


def version(text: str | None) -> Version:
    """Return the leading dotted numbers, or nothing."""
    match = re.match(r"\d{1,9}(?:\.\d{1,9})*", text or "", re.ASCII)
    return tuple(map(int, match[0].split("."))) if match else ()


def dotted(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def is_guest(machine: Machine) -> bool:
    return bool(machine.virtual) or is_wsl(machine)


def pci_gpus(machine: Machine) -> list[PciDevice]:
    """Return the cards that are this machine's to use: a container sees the host's others on the bus too."""
    cards = [device for device in machine.pci if device.role == "gpu" and device.driver in (None, "nvidia")]
    addresses = {gpu.pci_address for gpu in machine.gpus}
    return [card for card in cards if card.address in addresses] if addresses - {None} else cards


def gpu_count(machine: Machine) -> int:
    return len(machine.gpus) or len(pci_gpus(machine))


def has_one_gpu(machine: Machine) -> bool:
    """Pasted text may have been cut, so it never shows that there is no second GPU."""
    return machine.origin != "reports" and gpu_count(machine) == 1


def capability(gpu: Gpu) -> Version:
    by_name = (known for pattern, known in _CAPABILITY_BY_NAME if re.search(pattern, gpu.name or "", re.IGNORECASE))
    return gpu.capability or next(by_name, ())


def nccl_version(machine: Machine) -> Version:
    """Return the version that a job would load, when there is just one candidate."""
    wheels = {
        version(release)[:3]
        for python in machine.pythons
        for name, release in python.packages.items()
        if name.startswith("nvidia-nccl")
    }
    found = wheels or {version(library.version) for library in machine.libraries if library.name == "nccl"}
    return found.pop() if len(found) == 1 else ()


def label(gpu: Gpu) -> str:
    return f"GPU {gpu.index}" + (f" ({gpu.name})" if gpu.name else "")


def listed(items: Iterable[object], most: int = 8) -> str:
    names = list(dict.fromkeys(map(str, items)))
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def cite(machine: Machine, field: str, source: str, text: str) -> Citation:
    """Cite the pasted line that gave a field or else the file that it is read from."""
    return machine.sources.get(field) or Citation(source=source, text=text)


def cite_driver(machine: Machine) -> Citation:
    return cite(machine, "driver", next(iter(machine.module_versions), "NVML"), f"driver {machine.driver}")


def cite_gpu(machine: Machine, gpu: Gpu, text: str) -> Citation:
    pasted = machine.sources.get(f"gpu{gpu.index}")
    source = pasted.source if pasted else "NVML" if machine.origin == "live" else "/proc/driver/nvidia/gpus"
    return Citation(source=source, line=pasted.line if pasted else None, text=f"{label(gpu)}: {text}")


def how_to_include(machine: Machine, path: str) -> str:
    if machine.origin == "live":
        return f"Run `stallwart doctor` where {path} can be read: on the host, if this is a container."
    return f"Add {path} to the directory, or run `stallwart doctor` on the machine itself."
