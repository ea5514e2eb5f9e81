"""Makes the report that a file's name asks for."""

from collections.abc import Callable
from typing import NamedTuple

from stallwart.diagnose.engine import diagnose
from stallwart.errors import UserError
from stallwart.evidence.bundle import Evidence
from stallwart.report import archive
from stallwart.report.conceal import conceal
from stallwart.report.dossier import Dossier
from stallwart.report.gather import gather
from stallwart.report.markdown import render_markdown
from stallwart.report.page import render_page


class _Format(NamedTuple):
    endings: tuple[str, ...]
    render: Callable[[Dossier], bytes]
    is_archive: bool = False


_FORMATS = (
    _Format((".md", ".markdown"), lambda dossier: render_markdown(dossier).encode()),
    _Format((".html", ".htm"), lambda dossier: render_page(dossier).encode()),
    _Format((".tar.gz", ".tgz"), archive.as_tar, is_archive=True),
    _Format((".zip",), archive.as_zip, is_archive=True),
)


def make_report(run: str | None, file_name: str, *, keep_names: bool) -> tuple[bytes, list[str]]:
    """Return the report, and what the user should know of it."""
    chosen = next((each for each in _FORMATS if file_name.lower().endswith(each.endings)), None)
    if chosen is None:
        raise UserError(f"the name {file_name} shows no format; end it with .md, .html, .tar.gz or .zip")
    real = gather(run, in_depth=archive.MOST_INCIDENTS if chosen.is_archive else 1)
    shared = conceal(real, keep_names=keep_names)
    warnings = list(real.gaps)
    if chosen.is_archive and _verdict(real.evidence) != _verdict(shared.evidence):
        advice = "" if keep_names else "; --keep-names may help"
        warnings.append(f"without its names and secrets, the evidence leads to another diagnosis{advice}")
    hosts = [each.main.incident.culprit.host for each in (shared, real) if each.main and each.main.incident.culprit]
    if len(set(hosts)) > 1 and len(real.ranks_by_host) > 1:
        warnings.append(f"in the report, {hosts[0]} stands for {hosts[1]}")
    return chosen.render(shared), warnings


def _verdict(evidence: Evidence) -> object:
    diagnosis = diagnose(evidence)
    return diagnosis.symptom, [cause.id for cause in diagnosis.causes], diagnosis.culprit and diagnosis.culprit.rank
