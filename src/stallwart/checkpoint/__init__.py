"""Checkpoints that outlive a crash. See docs/checkpoints.md.

The names are imported on first use, since the supervisor and the writer use `store/` and must not load PyTorch.
"""

from typing import TYPE_CHECKING

from stallwart.checkpoint.errors import CheckpointError

if TYPE_CHECKING:
    from stallwart.checkpoint.checkpointer import Checkpointer

__all__ = ["CheckpointError", "Checkpointer"]


def __getattr__(name: str) -> object:
    if name != "Checkpointer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from stallwart.checkpoint.checkpointer import Checkpointer
    except ModuleNotFoundError as error:
        if error.name == "torch":
            raise ModuleNotFoundError("stallwart.checkpoint needs PyTorch: pip install torch", name="torch") from None
        raise
    return Checkpointer
