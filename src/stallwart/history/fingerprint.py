"""Reduces a machine to a flat table of versions and settings, and finds when and how that changed."""

import collections
import re

from stallwart.diagnose.history.aspects import NOTABLE, aspect_of, importance
from stallwart.evidence.history import Difference, Fingerprint, HostChange
from stallwart.evidence.machine import Bios, Cpu, Machine, PythonInstall
from stallwart.history.records import RunRecord

SEEN = "seen"
"""Lists the groups that were read, such as `package`: in those, a name that is missing is known to be absent."""
_SET_BY_TOOLS = re.compile(r"TORCH_NCCL_(?:TRACE_\w+|ASYNC_ERROR_HANDLING)|NCCL_ASYNC_ERROR_HANDLING|NCCL_COMM_ID")
"""Launchers and the probe set these."""
_ACS_REDIRECTS = 0x04 | 0x08
_WHEELS = {"nccl": "nvidia-nccl", "cudnn": "nvidia-cudnn", "cublas": "nvidia-cublas"}
_PACKAGES = ("torch", "cuda")
"""Not NCCL or cuDNN: some builds of PyTorch hold them in place of a wheel."""
_SIZES = ("memory", "shared_memory")
_SIZE_TOLERANCE = 0.03
"""A new kernel reserves a little more or less memory."""


def fingerprint_of(machine: Machine) -> Fingerprint:
    python = next((each for each in machine.pythons if each.torch), next(iter(machine.pythons), None))
    has_settings = machine.nccl_files is not None or bool(machine.environment)
    groups = {
        "package": python.others if python else None,
        "setting": _settings(machine) if has_settings else None,
    }
    found = _host(machine) | _gpus(machine) | _software(machine, python)
    for group, values in groups.items():
        found |= {f"{group}.{name}": value for name, value in (values or {}).items()}
    found[SEEN] = " ".join(group for group, values in groups.items() if values is not None) or None
    return {name: value for name, value in found.items() if value is not None}


def _host(machine: Machine) -> dict[str, str | None]:
    bios, cpu = machine.bios or Bios(), machine.cpu or Cpu()
    return {
        "kernel": machine.kernel,
        "boot_options": None if machine.boot_options is None else " ".join(sorted(machine.boot_options)) or "none",
        "iommu": _either(machine.iommu_active, "on", "off"),
        "bios": bios.version and f"{bios.version}{f' ({bios.date})' if bios.date else ''}",
        "board": bios.board,
        "cpu": cpu.name,
        "microcode": f"{cpu.microcode:#x}" if cpu.microcode else None,
        "memory": _gibibytes(machine.memory_total),
        "virtual": _either(machine.virtual, "yes", "no"),
        "container": _either(machine.container, "yes", "no"),
        "shared_memory": _gibibytes(machine.shared_memory.total if machine.shared_memory else None),
        "rdma": None if machine.rdma_devices is None else " ".join(machine.rdma_devices) or "none",
    }


def _gpus(machine: Machine) -> dict[str, str | None]:
    models = collections.Counter(gpu.name for gpu in machine.gpus if gpu.name)
    claims = {pair.claims_p2p for pair in machine.pairs} - {None}
    links = {pair.nvlink for pair in machine.pairs} - {None}
    redirects = [device.acs_control for device in machine.pci if device.acs_control is not None]
    found = {
        "driver": machine.driver,
        "gpus": ", ".join(f"{count} x {name}" for name, count in sorted(models.items())) or None,
        "p2p": "some pairs" if len(claims) > 1 else _either(next(iter(claims), None), "all pairs", "no pair"),
        "nvlink": _either(any(links) if links else None, "yes", "no"),
        "acs": _either(any(word & _ACS_REDIRECTS for word in redirects) if redirects else None, "on", "off"),
    }
    for gpu in machine.gpus:
        slot = gpu.pci_address or str(gpu.index)
        found[f"card.{slot}"] = gpu.uuid
        found[f"ecc.{slot}"] = _either(gpu.ecc_enabled, "on", "off")
        if gpu.core_offset_mhz is not None:
            found[f"clocks.{slot}"] = f"{gpu.core_offset_mhz:+}/{gpu.memory_offset_mhz or 0:+} MHz"
    return found


def _software(machine: Machine, python: PythonInstall | None) -> dict[str, str | None]:
    found = {"cuda_toolkit": machine.cuda_toolkit}
    if python:
        found |= {"python": python.version, "torch": python.torch, "cuda": python.cuda}
        for name, wheel in _WHEELS.items():
            versions = {v for each, v in python.packages.items() if re.fullmatch(rf"{wheel}(-cu\d+)?", each)}
            found[name] = ", ".join(sorted(versions)) or None
    for library in reversed(machine.libraries):  # the dynamic linker takes the first
        if library.name in _WHEELS:
            found[f"library.{library.name}"] = library.version
    return found


def _settings(machine: Machine) -> dict[str, str]:
    settings = dict(machine.environment)
    if any(file.lines for file in machine.nccl_files or []):
        # This loads all the rules for machines, which a supervisor can mostly do without.
        from stallwart.diagnose.machine.nccl_settings import resolve

        effective = resolve(machine)[0].effective.values()
        settings |= {each.name: f"{each.value} (in {each.origin.source})" for each in effective if each.in_file}
    return {name: value for name, value in settings.items() if not _SET_BY_TOOLS.fullmatch(name)}


def _either(value: bool | None, if_true: str, if_false: str) -> str | None:
    return None if value is None else if_true if value else if_false


def _gibibytes(byte_count: int | None) -> str | None:
    return f"{round(byte_count / (1 << 30), 2):g} GiB" if byte_count else None


def compare(before: RunRecord, after: RunRecord) -> list[Difference]:
    return differences(before.fingerprint, after.fingerprint, same_host=before.host == after.host)


def differences(before: Fingerprint, after: Fingerprint, *, same_host: bool) -> list[Difference]:
    """Return them, the most important first. Skip what only one side has seen, and the GPU UUIDs of two hosts."""
    found = [
        Difference(name=name, before=before.get(name), after=after.get(name))
        for name in sorted((before.keys() | after.keys()) - {SEEN})
        if is_known(name, before) and is_known(name, after) and (same_host or not name.startswith("card."))
    ]
    return sorted(filter(_differs, found), key=lambda difference: -importance(difference))


def is_known(name: str, fingerprint: Fingerprint) -> bool:
    group = "package" if name in _PACKAGES else name.partition(".")[0]
    return name in fingerprint or group in fingerprint.get(SEEN, "").split()


def _differs(difference: Difference) -> bool:
    if difference.name in _SIZES:
        try:
            before, after = (float((side or "").split()[0]) for side in (difference.before, difference.after))
            return abs(before - after) > _SIZE_TOLERANCE * max(before, after)
        except (ValueError, IndexError):
            pass
    return difference.before != difference.after


def changes_on(host: str | None, records: list[RunRecord]) -> list[HostChange]:
    """Return a host's changes. Packages and settings are compared per program, so switching projects is none."""
    changes = []
    latest: dict[str | None, Fingerprint] = {}
    for record in sorted((each for each in records if each.host == host), key=lambda each: each.began_at):
        if record.kind == "note":
            changes.append(HostChange(time=record.began_at, note=record.summary))
        if record.kind not in ("run", "attach", "stress"):
            continue
        scopes = {None: "machine", record.program: "program"} if record.program else {None: "machine"}
        for program, scope in scopes.items():
            part = {name: value for name, value in record.fingerprint.items() if aspect_of(name).scope == scope}
            known = latest.get(program, {})
            if part == known:
                continue
            found = [each for each in differences(known, part, same_host=True) if importance(each) >= NOTABLE]
            changes += [HostChange(time=record.began_at, differences=found, program=program)] if found else []
            latest[program] = {name: value for name, value in known.items() if not is_known(name, part)} | part
    return changes
