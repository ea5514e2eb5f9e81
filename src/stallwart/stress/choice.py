"""Decides which GPUs may be tested, and says of the others why not."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from stallwart.diagnose.machine import busy_reason
from stallwart.errors import UserError
from stallwart.evidence.gpu import GpuIdentity
from stallwart.evidence.machine import Gpu
from stallwart.evidence.stress import GpuRecord, Skipped
from stallwart.stress.settings import StressSettings

G = TypeVar("G", bound=GpuIdentity)
WAIT_OR_FORCE = "Wait until it is free, or pass --force, which takes nearly all of its free memory."


@dataclass
class Choice:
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
            for card in wanted(self.settings.gpus, cards):
                self._admit(card, card.index, "possibly in use: NVML does not answer")
            return
        ordinals = {card.uuid: card.index for card in reversed(cards)}
        hidden_on_purpose = "CUDA_VISIBLE_DEVICES" in os.environ
        for gpu in wanted(self.settings.gpus, gpus):
            if gpu.uuid in ordinals:
                self._admit(gpu, ordinals[gpu.uuid], busy_reason(gpu))
            elif self.settings.gpus or not hidden_on_purpose:
                self.skip(
                    gpu.index, "CUDA does not see it", "Unset CUDA_VISIBLE_DEVICES." if hidden_on_purpose else None
                )
        if not self.ordinals and not self.skipped:
            self.skip(None, "CUDA sees none of the GPUs that NVML shows", "Check CUDA_VISIBLE_DEVICES.")

    def add_faulty(self, gpus: list[Gpu]) -> None:
        """A GPU that is lost already cannot be tested, and is a failure all the same."""
        for gpu in wanted(self.settings.gpus, gpus) if gpus else []:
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


def wanted(names: Iterable[str], gpus: Sequence[G]) -> list[G]:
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
