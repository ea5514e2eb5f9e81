"""Notices that a step has begun, so that a `break` in the middle of one saves no half of it."""

from collections.abc import Mapping

import torch

from stallwart.checkpoint.holder import Holder

_WATCHED = 4


class Updates:
    """It runs at every step, so it looks at only a few tensors of each module."""

    def __init__(self, holders: Mapping[str, Holder]) -> None:
        subjects = [holder.subject for holder in holders.values()]
        self._tensors = []
        for module in (subject for subject in subjects if isinstance(subject, torch.nn.Module)):
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            counters = [buffer for name, buffer in module.named_buffers() if name.endswith("num_batches_tracked")]
            self._tensors += [*trained[:: len(trained) // _WATCHED + 1], *counters[:1]]
        self._tensors = [t for t in self._tensors if not torch.nn.parameter.is_lazy(t) and not t.is_inference()]
        # Fused optimizers leave the version counters alone.
        optimizers = (subject for subject in subjects if isinstance(subject, torch.optim.Optimizer))
        self._hooks = [
            optimizer.register_step_pre_hook(self._on_step)
            for optimizer in optimizers
            if hasattr(optimizer, "_optimizer_step_pre_hooks")  # a wrapper may lack them
        ]
        self.note_boundary()

    def _on_step(self, *_: object) -> None:
        self._stepped = True

    def note_boundary(self) -> None:
        self._stepped = False
        self._versions = [tensor._version for tensor in self._tensors]

    def since_boundary(self) -> bool:
        return self._stepped or self._versions != [tensor._version for tensor in self._tensors]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
