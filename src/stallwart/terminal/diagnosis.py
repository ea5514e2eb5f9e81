"""Shows a diagnosis in this order: what happened, who, why, what to do."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from stallwart.diagnosis import Cause, Citation, Diagnosis, Party
from stallwart.privacy import gate
from stallwart.terminal.console import aligned, labelled, show
from stallwart.terminal.naming import describe_culprit, name_party, source_of
from stallwart.util.text import printable, shorten

MOST_CAUSES = 3
MOST_CITATIONS = 4
MOST_PARTIES = 12
MOST_FRAMES = 8
_CONFIDENCE_STYLES = {"confirmed": "bold red", "likely": "bold yellow", "possible": "bold"}


def show_diagnosis(console: Console, diagnosis: Diagnosis) -> None:
    show(console, *_parts(gate.clean(diagnosis)))


def _parts(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    yield Text(printable(diagnosis.headline), style="bold")
    if diagnosis.parties:
        yield from ("", party_table(diagnosis.parties))
    elif diagnosis.culprit:
        yield from ("", labelled("", printable(describe_culprit(diagnosis.culprit, "   ")), indent=1))
    yield from _culprit_stack(diagnosis.parties)
    cited: set[Citation] = set()
    for position, cause in enumerate(diagnosis.causes[:MOST_CAUSES]):
        yield ""
        yield from _cause(cause, [each for each in cause.evidence if each not in cited], in_full=position == 0)
        cited.update(cause.evidence)
    if diagnosis.notes:
        yield ""
    for note in diagnosis.notes:
        yield labelled(Text("Note:", style="dim"), printable(note))


def party_table(parties: list[Party]) -> RenderableType:
    rows = [
        [name_party(party), party.place or "", shorten(party.state, 200), party.location or ""]
        for party in parties[:MOST_PARTIES]
    ]
    if len(parties) > MOST_PARTIES:
        rows.append([f"and {len(parties) - MOST_PARTIES} more", "", "", ""])
    return aligned(rows, bold={at for at, party in enumerate(parties[:MOST_PARTIES]) if party.role == "culprit"})


def _culprit_stack(parties: list[Party]) -> Iterator[RenderableType]:
    culprit = next((party for party in parties if party.role == "culprit" and len(party.stack) > 1), None)
    if culprit:
        yield from ("", Text(f"  Stack of {printable(name_party(culprit))}, innermost first:", style="dim"))
        for frame in culprit.stack[:MOST_FRAMES]:
            yield labelled("", printable(shorten(frame, 200)), indent=3)
        if len(culprit.stack) > MOST_FRAMES:
            yield Text(f"    and {len(culprit.stack) - MOST_FRAMES} more", style="dim")


def _cause(cause: Cause, evidence: list[Citation], *, in_full: bool) -> Iterator[RenderableType]:
    confidence = Text(f"{cause.confidence.capitalize()}:", style=_CONFIDENCE_STYLES[cause.confidence])
    yield labelled(confidence, Text.assemble(printable(cause.summary), (f" [{printable(cause.id)}]", "dim")))
    for citation in evidence[: MOST_CITATIONS if in_full else 1]:
        yield cite(citation, indent=2)
    workaround = cause.workaround if in_full else None
    for label, advice in (("Fix:", cause.remedy), ("Workaround:", workaround), ("Next test:", cause.next_test)):
        if advice:
            yield labelled(Text(label, style="bold"), printable(advice, keep_lines=True))


def cite(citation: Citation, indent: int) -> RenderableType:
    text = Text(printable(f"{source_of(citation)}: {shorten(citation.text.strip(), 300)}"), style="dim")
    return labelled(Text("|", style="dim"), text, indent)
