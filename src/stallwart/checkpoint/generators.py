"""The holders of random generators."""

import contextlib
import random
import sys
from typing import Any

import torch

from stallwart.checkpoint.holder import Holder


class Generator(Holder):
    """Of PyTorch, Python or NumPy."""

    def state(self) -> Any:
        if hasattr(self.subject, "bit_generator"):
            return self.subject.bit_generator.state
        return (getattr(self.subject, "get_state", None) or self.subject.getstate)()

    def load(self, state: Any) -> None:
        if hasattr(self.subject, "bit_generator"):
            self.subject.bit_generator.state = state
        else:
            (getattr(self.subject, "set_state", None) or self.subject.setstate)(state)


class GlobalGenerators(Holder):
    """The subject is this rank's GPU, which need not have the same index after a restart."""

    def state(self) -> Any:
        state = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy := sys.modules.get("numpy.random"):
            # As plain numbers, which `torch.load` accepts without `weights_only=False`.
            state["numpy"] = _without_arrays(numpy.get_state(legacy=False))
        if torch.cuda.is_initialized():
            state["cuda"], state["own_gpu"] = torch.cuda.get_rng_state_all(), self._own_gpu()
        return state

    def _own_gpu(self) -> int:
        return int(torch.cuda.current_device() if self.subject is None else self.subject.index)

    def load(self, state: Any) -> None:
        random.setstate(state["python"])
        torch.set_rng_state(state["torch"])
        if "numpy" in state:
            with contextlib.suppress(ImportError):
                import numpy

                numpy.random.set_state(state["numpy"])
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.init()  # or a `manual_seed` that is still queued would come after this
            torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
            torch.cuda.set_rng_state(state["cuda"][state["own_gpu"]], self._own_gpu())


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(inner) for key, inner in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
