"""Gets the state out of an object and back in, and names its parts."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

Path = tuple[str | int, ...]
_PLAIN = (int, float, str, bool, bytes, type(None))


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Flatten a state as `torch.distributed.checkpoint` does, so that its readers find the names that they expect."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            if isinstance(inner, torch.Tensor):
                yield (*path, str(key)), inner
            else:
                yield from leaves(inner, (*path, str(key)))
    elif isinstance(value, list | tuple) and _is_branch(value):
        for index, inner in enumerate(value):
            yield from leaves(inner, (*path, index))
    else:
        yield path, value


def _is_branch(values: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, values)).difference(_PLAIN)
    branching = (torch.Tensor, Mapping) if isinstance(values, list) else torch.Tensor
    if any(issubclass(kind, branching) for kind in kinds):
        return True
    return bool(kinds) and any(isinstance(each, list | tuple) and _is_branch(each) for each in values)


class Holder:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, subject: Any) -> None:
        self.subject = subject

    def state(self) -> Any:
        return self.subject.state_dict()

    def load(self, state: Any) -> None:
        self.subject.load_state_dict(state)
        if isinstance(self.subject, torch.utils.data.DataLoader):
            self.state()  # it draws a seed as it makes its iterator, which has to be before the generators are set

    def is_trained(self, path: Path) -> bool:
        """Say whether this is a weight or an optimizer's state: always finite, and often the same on all ranks."""
        return False

    def buffers(self) -> set[int]:
        """Return the addresses of the trained tensors that ranks do not keep alike."""
        return set()

    def live_tensors(self) -> dict[Path, Any]:
        """Return the tensors that a checkpoint is read straight into."""
        return {}

    def template(self, path: Path) -> Any:
        """Return a tensor whose device and sharding suit a value that does not exist yet."""
        return None

    def differences(self, state: Any) -> list[str]:
        """Say why this saved state does not fit."""
        return []
