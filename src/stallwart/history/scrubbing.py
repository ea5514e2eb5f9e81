"""Removes secrets from all the texts of something that is about to be stored."""

import functools
from typing import TypeVar

from stallwart.privacy.secrets import REMOVED, Scrubber
from stallwart.privacy.structures import map_text

Stored = TypeVar("Stored")
_ALL_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"000000000")


def scrubbed(value: Stored, scrubber: Scrubber) -> Stored:
    """Return a copy. This also replaces the bytes of paths and arguments that are not UTF-8, which JSON cannot hold."""
    return map_text(value, functools.cache(lambda text: scrubber.text(text.encode(errors="replace").decode())))


def scrubbed_output(output: bytes, scrubber: Scrubber) -> bytes:
    """A restart waits for this, so of the many lines that differ only in their digits, one is searched for all."""

    def clean(data: bytes) -> bytes:
        cleaned = scrubber.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        return cleaned if cleaned.count(REMOVED.encode()) > data.count(REMOVED.encode()) else data

    if b"PRIVATE KEY" in output:  # which spans lines
        return clean(output)
    lines = output.splitlines(keepends=True)
    harmless: set[bytes] = set()
    for number, line in enumerate(lines):
        if (shape := line.translate(_ALL_DIGITS_ALIKE)) not in harmless:
            lines[number] = clean(line)
            harmless.update([shape] if lines[number] is line else [])
    return b"".join(lines)
