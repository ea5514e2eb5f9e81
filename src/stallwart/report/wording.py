"""Phrases that the page, the Markdown and the alerts share."""

import time

from stallwart.diagnosis import Citation, Culprit, Party
from stallwart.terminal.text import duration, name_ranks, shorten


def describe_culprit(culprit: Culprit) -> str:
    parts = [
        None if culprit.rank is None else f"rank {culprit.rank}",
        culprit.host,
        None if culprit.pid is None else f"pid {culprit.pid}",
        culprit.gpu,
        culprit.location,
    ]
    return ", ".join(part for part in parts if part)


def name_party(party: Party) -> str:
    if party.name or not party.ranks:
        return party.name or (f"pid {party.pids[0]}" if party.pids else "the job")
    named = name_ranks(party.ranks)
    return named if len(named) <= 40 else f"{len(party.ranks):,} ranks: {named[6:36].rpartition(',')[0]},..."


def source_of(citation: Citation) -> str:
    return citation.source if citation.line is None else f"{citation.source}:{citation.line}"


def quote(citation: Citation) -> str:
    return f"{source_of(citation)}: {shorten(citation.text.strip(), 400)}"


def moment(unix_seconds: float, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return time.strftime(form, time.gmtime(unix_seconds))


def span(seconds: float) -> str:
    return duration(seconds) if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
