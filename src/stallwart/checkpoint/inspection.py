"""Looks at tensors where they are, which on a GPU takes a fiftieth of the time to copy them out."""

import math
from collections.abc import Callable
from typing import Any

import torch

_CHECKED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def non_finite(tensors: list[Any]) -> dict[int, str]:
    """Return the positions of those that hold "NaN" or else "infinity"."""
    checked = [(at, tensor) for at, tensor in enumerate(tensors) if tensor.dtype in _CHECKED and tensor.numel()]
    real = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for _, t in checked]
    found = {}
    for (at, _), tensor, total in zip(checked, real, _reduced(real, _totals), strict=True):
        if not math.isfinite(total):  # or the sum has only overflowed
            extremes = [float(extreme) for extreme in torch.aminmax(tensor)]
            if not all(map(math.isfinite, extremes)):
                found[at] = "NaN" if any(map(math.isnan, extremes)) else "infinity"
    return found


def _totals(tensors: list[Any]) -> list[Any]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, math.inf))
    return [tensor.sum() for tensor in tensors]


def fingerprints(tensors: list[Any]) -> list[int]:
    """Return the sum of each one's bits, which any difference between two ranks' weights is all but sure to change."""
    return _reduced(tensors, lambda group: [_words(tensor).sum(dtype=torch.int64) for tensor in group])


def _words(tensor: Any) -> Any:
    flat = tensor.resolve_conj().contiguous().view(-1)
    if not flat.numel():
        return flat.new_zeros(1, dtype=torch.int64)
    offset = flat.storage_offset() * flat.element_size()
    return flat.view(next(word for word in _WORDS if not (flat.nbytes % word.itemsize or offset % word.itemsize)))


def _reduced(tensors: list[Any], reduce: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """Return a number for each tensor, with one wait for each device and type."""
    groups: dict[tuple[Any, Any], list[int]] = {}
    for at, tensor in enumerate(tensors):
        groups.setdefault((tensor.device, tensor.dtype), []).append(at)
    numbers: list[Any] = [None] * len(tensors)
    for positions in groups.values():
        for at, number in zip(positions, torch.stack(reduce([tensors[at] for at in positions])).tolist(), strict=True):
            numbers[at] = number
    return numbers
