"""Decides what a stress run may use: which GPUs, which cores, and how much memory."""

import os
import resource
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import psutil

from stallwart.diagnose.machine import busy_reason
from stallwart.errors import UserError
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.machine import Gpu
from stallwart.evidence.stress import GpuRecord, Skipped
from stallwart.machine.cgroup import memory_headroom
from stallwart.machine.files import Files
from stallwart.stress.settings import StressSettings

G = TypeVar("G", bound=GpuIdentity)
MIB = 1 << 20
SHARE_OF_ROOM = 0.8
WORKER_BYTES = 32 * MIB
"""What a Python with numpy takes beside its buffer."""
SMALLEST_BUFFER = 8 * MIB
WAIT_OR_FORCE = "Wait until it is free, or pass --force, which takes nearly all of its free memory."


@dataclass
class GpuSelection:
    """The GPUs that are to be tested, and why the others are skipped."""

    settings: StressSettings
    ordinals: dict[int, int] = field(default_factory=dict)
    """CUDA's number for each GPU that is to be tested, by nvidia-smi's."""
    records: list[GpuRecord] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def skip(self, gpu: int | None, reason: str, remedy: str | None = None) -> None:
        self.skipped += [Skipped(test=test, gpu=gpu, reason=reason, remedy=remedy) for test in self.settings.gpu_tests]
        if gpu is not None:
            self.ordinals.pop(gpu, None)

    def add(self, cards: list[GpuIdentity], gpus: list[Gpu]) -> None:
        """Match the GPUs that CUDA sees with NVML's, which numbers them differently."""
        if not gpus:
            for card in named_gpus(self.settings.gpus, cards):
                self._admit(card, card.index, "possibly in use: NVML does not answer")
            return
        ordinals = {card.uuid: card.index for card in reversed(cards)}
        hidden_on_purpose = "CUDA_VISIBLE_DEVICES" in os.environ
        for gpu in named_gpus(self.settings.gpus, gpus):
            if gpu.uuid in ordinals:
                self._admit(gpu, ordinals[gpu.uuid], busy_reason(gpu))
            elif self.settings.gpus or not hidden_on_purpose:
                remedy = "Unset CUDA_VISIBLE_DEVICES." if hidden_on_purpose else None
                self.skip(gpu.index, "CUDA does not see it", remedy)
        if not self.ordinals and not self.skipped:
            self.skip(None, "CUDA sees none of the GPUs that NVML shows", "Check CUDA_VISIBLE_DEVICES.")

    def add_faulty(self, gpus: list[Gpu]) -> None:
        """A GPU that is lost already cannot be tested, and is a failure all the same."""
        for gpu in named_gpus(self.settings.gpus, gpus) if gpus else []:
            if gpu.fault and gpu.index not in self.ordinals:
                self.records.append(GpuRecord(identity=_identity(gpu), fault=gpu.fault))

    def _admit(self, gpu: GpuIdentity, ordinal: int, busy: str | None) -> None:
        if busy and not self.settings.force:
            self.skip(gpu.index, f"refused, as it is {busy}", WAIT_OR_FORCE)
        else:
            self.ordinals[gpu.index] = ordinal
            self.records.append(GpuRecord(identity=_identity(gpu), shared=bool(busy)))


def _identity(gpu: GpuIdentity) -> GpuIdentity:
    return GpuIdentity(**{name: getattr(gpu, name) for name in GpuIdentity.__struct_fields__})


def named_gpus(names: Iterable[str], gpus: Sequence[G]) -> list[G]:
    """Return the GPUs with these indices or beginnings of UUIDs; without names, all."""
    chosen = {}
    for name in names:
        matches = [
            g for g in gpus if name == str(g.index) or (name.startswith("GPU-") and (g.uuid or "").startswith(name))
        ]
        if len(matches) != 1:
            known = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus) or "none"
            raise UserError(f"--gpus: {name!r} names {'several GPUs' if matches else 'no GPU'}. There are: {known}")
        chosen[matches[0].index] = matches[0]
    return list(chosen.values()) or list(gpus)


def memory_room(root: Path = Path("/")) -> int:
    """Return the bytes that can be taken without swapping or reaching a cgroup's limit."""
    available, headroom = psutil.virtual_memory().available, memory_headroom(root)
    return available if headroom is None else min(available, headroom)


def allow_many_files() -> None:
    """Each worker takes three descriptors, and a large server has more cores than the usual limit allows for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY:
        wanted = soft + 4 * len(usable_cores())
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def share_out(room: int, cores: list[int], most: int | None) -> dict[int, int]:
    """Return the buffer size for each core that gets a worker. Where memory is tight, fewer do."""
    budget = int(room * SHARE_OF_ROOM)
    workers = min(len(cores), budget // (2 * WORKER_BYTES), (most or budget) // SMALLEST_BUFFER)
    if workers < 1:
        return {}
    each = min(budget - workers * WORKER_BYTES, most or budget) // workers
    return {cores[number * len(cores) // workers]: each for number in range(workers)}


def cache_bytes(cores: list[int], root: Path = Path("/")) -> int | None:
    """Return the size of all the last-level caches that these cores use."""
    files, caches = Files(root), {}
    for core in cores:
        for directory in files.glob(f"/sys/devices/system/cpu/cpu{core}/cache/index*")[-1:]:
            kilobytes = (files.line(f"{directory}/size") or "").removesuffix("K")
            if kilobytes.isdecimal():
                caches[files.line(f"{directory}/shared_cpu_list")] = int(kilobytes) << 10
    return sum(caches.values()) or None
