"""Shows the findings of `doctor` and `stress`."""

from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.text import Text

from stallwart.findings import Finding
from stallwart.privacy import gate
from stallwart.terminal.console import labelled, show
from stallwart.terminal.diagnosis import MOST_CITATIONS, cite
from stallwart.util.text import printable

_STYLES = {"ok": "green", "info": "cyan", "warn": "bold yellow", "fail": "bold red", "unknown": "dim"}
_INDENT = 8


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    show(console, *(part for finding in gate.clean(list(findings)) for part in _parts(finding)))


def _parts(finding: Finding) -> Iterator[RenderableType]:
    status = Text(finding.status.ljust(_INDENT - 1), style=_STYLES[finding.status])
    yield labelled(status, Text.assemble((f"{printable(finding.check)}: ", "bold"), printable(finding.summary)))
    if finding.status != "ok":
        for citation in finding.evidence[:MOST_CITATIONS]:
            yield cite(citation, _INDENT)
    if finding.why:
        yield labelled("", printable(finding.why), _INDENT - 1)
    if finding.remedy:
        label = "To allow it:" if finding.status == "unknown" else "Fix:"
        yield labelled(Text(label, style="bold"), printable(finding.remedy, keep_lines=True), _INDENT)
