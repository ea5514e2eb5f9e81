"""For callers with a scrubber of their own. Stallwart itself uses `privacy.gate`."""

from typing import TypeVar

from stallwart.privacy.secrets import Scrubber
from stallwart.privacy.structures import map_text

Stored = TypeVar("Stored")


def scrubbed(value: Stored, scrubber: Scrubber) -> Stored:
    """Return a copy. This also replaces the bytes of paths and arguments that are not UTF-8, which JSON cannot hold."""
    return map_text(value, lambda text: scrubber.text(text.encode(errors="replace").decode()))


def scrubbed_output(output: bytes, scrubber: Scrubber) -> bytes:
    return scrubber.lines(output.decode(errors="surrogateescape")).encode(errors="surrogateescape")
