"""Notes `torch.save` and `torch.load`, which show whether a restarted job builds on the attempt before."""

from __future__ import annotations

import time

from .hooks import Spy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from .session import Session


class Saves:
    """Reports saves, with the number of loads."""

    def __init__(self, session: Session, serialization: ModuleType) -> None:
        self._session = session
        self._loads = 0
        self._saved_at_step = 0
        # The public functions stay PyTorch's own.
        Spy(serialization, "_save", self._on_save)
        Spy(serialization, "_load", self._on_load)

    def _on_load(self, *_: object) -> None:
        self._loads += 1

    def _on_save(self, *_: object) -> None:
        steps = self._session.pytorch.steps
        if steps > self._saved_at_step:  # a sharded checkpoint saves each tensor apart
            self._saved_at_step = steps
            self._session.send("saved", time=time.time(), loads=self._loads)
