"""Phrases that the page and the Markdown share."""

import time

from stallwart.diagnosis import Citation
from stallwart.terminal.naming import source_of
from stallwart.terminal.text import duration, shorten


def quote(citation: Citation) -> str:
    return f"{source_of(citation)}: {shorten(citation.text.strip(), 400)}"


def moment(unix_seconds: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(unix_seconds))


def span(seconds: float) -> str:
    return duration(seconds) if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"
