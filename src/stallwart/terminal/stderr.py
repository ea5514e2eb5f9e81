"""Stallwart's own lines on standard error."""

import contextlib
import sys

from stallwart.privacy import gate
from stallwart.util.text import printable


def say(text: str, *, keep_lines: bool = False) -> None:
    """Print a line. A stream that is closed, full or missing is no error."""
    with contextlib.suppress(OSError, ValueError):
        if sys.stderr is not None:
            sys.stderr.write(f"stallwart: {printable(gate.clean_text(text), keep_lines=keep_lines)}\n")
            sys.stderr.flush()
