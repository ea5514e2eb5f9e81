"""Saves and restores the layout of DDP's gradient buckets.

DDP lays them out anew after its first step, in the order in which the gradients came. From three ranks on, the layout
decides the order of the additions, so the first step after a restart would round differently.
"""

import gc
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from stallwart.checkpoint.holders import Holder
from stallwart.checkpoint.ranks import RankGroup

_UNSUPPORTED_OPTIONS = (
    "find_unused_parameters", "static_graph", "mixed_precision", "_comm_hooks", "_delay_all_reduce_params",
    "_use_python_reducer",
)  # fmt: skip


class DdpBuckets(Holder):
    """Holds the gradient order of each DDP wrapper. The subject is the wrappers, by the name of a parameter."""

    def __init__(self, holders: Mapping[str, Holder], group: RankGroup) -> None:
        super().__init__(_wrappers(holders) if group.size > 2 else {})
        self._group = group
        self._orders: dict[str, list[int]] = {}

    def state(self) -> dict[str, list[int]]:
        times = {name: wrapper.reducer.get_backward_stats() for name, wrapper in self.subject.items()}
        return {name: sorted(range(len(ready)), key=ready.__getitem__) for name, ready in times.items() if any(ready)}

    def load(self, state: dict[str, list[int]]) -> None:
        self._orders = state

    def replay(self) -> None:
        """Rebuild the buckets in the saved order. It runs collectives, so call it when every rank has loaded."""
        names = sorted(name for name, order in self._orders.items() if _can_replay(self.subject.get(name), order))
        if self._group.all_equal([zlib.crc32(repr(names).encode())])[0]:
            for name in names:
                _replay_order(self.subject[name], self._orders[name])


def _wrappers(holders: Mapping[str, Holder]) -> dict[str, Any]:
    """Find the DDP wrappers through the garbage collector, since a job may pass the bare module."""
    names = {
        id(parameter): f"{name}.{key}"
        for name, holder in holders.items()
        if isinstance(holder.subject, torch.nn.Module)
        for key, parameter in holder.subject.named_parameters()
    }
    found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    named = ((names.get(id(next(each.parameters(), None))), each) for each in found if _has_known_internals(each))
    return {name: wrapper for name, wrapper in named if name}


def _has_known_internals(wrapper: Any) -> bool:
    """These attributes are private to PyTorch. Without them the job still resumes, but may round differently."""
    own, of_reducer = ("_build_params_for_reducer", "_has_rebuilt_buckets"), ("_autograd_hook", "get_backward_stats")
    reducer = getattr(wrapper, "reducer", None)
    return all(hasattr(wrapper, name) for name in own) and all(hasattr(reducer, name) for name in of_reducer)


def _can_replay(wrapper: Any, order: list[int]) -> bool:
    if (
        wrapper is None
        or wrapper._has_rebuilt_buckets
        or any(getattr(wrapper, option, None) for option in _UNSUPPORTED_OPTIONS)
    ):
        return False
    parameters, sparse = wrapper._build_params_for_reducer()
    return len(parameters) == len(order) and not any(sparse) and not any(wrapper.reducer.get_backward_stats())


def _replay_order(wrapper: Any, order: list[int]) -> None:
    """Mark each gradient as ready, in order. DDP needs a backward pass for that; the job's hooks do not run."""
    parameters, reducer = wrapper._build_params_for_reducer()[0], wrapper.reducer

    def announce(_: Any) -> None:
        for index in order:
            reducer._autograd_hook(index)

    gradients = [parameter.grad for parameter in parameters]
    with torch.enable_grad():
        reducer.prepare_for_forward()
        reducer.prepare_for_backward([])
        trigger = torch.zeros((), device=parameters[0].device, requires_grad=True)
        trigger.register_hook(announce)
        trigger.backward()
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
