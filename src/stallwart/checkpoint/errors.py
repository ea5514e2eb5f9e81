"""The checkpointer's exception and warnings."""

from stallwart.terminal.stderr import say


class CheckpointError(RuntimeError):
    """Raised when the job cannot resume or be saved as asked. The checkpoints on disk are intact."""


class Warnings:
    """Prints each kind of warning once, and again only after it has been cleared."""

    def __init__(self) -> None:
        self._active: set[str] = set()

    def warn(self, kind: str, text: str) -> None:
        if kind not in self._active:
            self._active.add(kind)
            say(f"warning: {text}")

    def clear(self, kind: str, text: str) -> None:
        if kind in self._active:
            self._active.remove(kind)
            say(text)


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
