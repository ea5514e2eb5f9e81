"""Builds a partial snapshot from the output of other tools, recognised by content wherever it was pasted."""

from collections.abc import Iterable

import msgspec

from stallwart.errors import UserError
from stallwart.evidence.machine import KIND, SCHEMA, Machine, blank_machine, fill_in
from stallwart.machine.reports import nvidia_smi, system
from stallwart.machine.reports.text import PastedText, gpu_at

_READERS = (*nvidia_smi.READERS, *system.READERS)


def read_reports(texts: Iterable[tuple[str, str]]) -> Machine | None:
    """Merge what these named texts say of a machine. A saved snapshot counts most, and then the earlier text."""
    saved, pasted = [], []
    for name, text in texts:
        if snapshot := read_saved(name, text):
            saved.append(snapshot)
            continue
        report = PastedText(name, text)
        for reader in _READERS:
            reader(report)
        if report.machine != blank_machine("reports"):
            pasted.append(report.machine)
    machines = saved + pasted
    for other in machines[1:]:
        _merge(machines[0], other)
    return machines[0] if machines else None


def read_saved(name: str, text: str) -> Machine | None:
    """Return the snapshot that `doctor --save` wrote, or None when this is something else."""
    if not text.lstrip().startswith("{") or f'"{KIND}"' not in text:
        return None
    try:
        document = msgspec.json.decode(text)
        if document.get("kind") != KIND:
            return None
        if document.get("schema") != SCHEMA:
            raise UserError(f"{name} is a snapshot of format {document.get('schema')}; this version reads {SCHEMA}")
        return msgspec.convert(document, Machine)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UserError(f"{name} is a damaged snapshot: {error}") from None


def _merge(machine: Machine, other: Machine) -> None:
    if machine.driver and other.driver and machine.driver != other.driver:
        return  # a second machine, shown for comparison
    for gpu in other.gpus if machine.gpus else []:
        fill_in(gpu_at(machine, gpu.index), gpu)
    paths = {file.path for file in machine.nccl_files or []}
    if machine.nccl_files and other.nccl_files:
        machine.nccl_files += [file for file in other.nccl_files if file.path not in paths]
    fill_in(machine, other)
