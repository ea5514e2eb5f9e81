"""Borrows `faulthandler` for the stack of a native crash, while the job finds it as unused as it would alone."""

from __future__ import annotations

import faulthandler

from .hooks import Spy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

STACK_SIGNAL = 16
"""SIGSTKFLT, which nothing on Linux sends. It asks for the stacks of a process that is about to be stopped."""


class FaultHandler:
    """Points `faulthandler` at our socket until the job wants it."""

    def __init__(self) -> None:
        self.is_ours = not faulthandler.is_enabled()
        self._enable = faulthandler.enable

    def write_to(self, descriptor: int) -> None:
        """A second call, as after a fork, changes only the descriptor and leaves the job's signal handlers alone."""
        if self.is_ours:
            self._enable(descriptor, all_threads=True)
        faulthandler.register(STACK_SIGNAL, descriptor, all_threads=True)

    def hide(self) -> None:
        for name in ("is_enabled", "disable"):
            spy = Spy(faulthandler, name, lambda: None)
            spy.__wrapped__ = self._unless_ours(spy.__wrapped__)

    def _unless_ours(self, function: Callable[[], bool]) -> Callable[[], bool]:
        return lambda: not self.is_ours and function()
