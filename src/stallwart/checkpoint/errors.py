"""What the user is told."""

from stallwart.terminal.stderr import say


class CheckpointError(RuntimeError):
    """The job cannot resume or be saved as asked. The checkpoints on disk are intact."""


class Warnings:
    """Says each kind of thing once, until it has been put right."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def give(self, kind: str, text: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            say(f"warning: {text}")

    def withdraw(self, kind: str, text: str) -> None:
        if kind in self._said:
            self._said.remove(kind)
            say(text)


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
