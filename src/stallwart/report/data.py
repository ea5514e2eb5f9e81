"""Everything that a report is made from."""

from msgspec import Struct

from stallwart.diagnosis import Incident
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.machine import Machine
from stallwart.history.records import RunRecord
from stallwart.report.timeline import Timeline


class IncidentEntry(Struct, kw_only=True):
    number: int
    """From 1, in the order of time."""
    incident: Incident
    evidence: Evidence | None = None
    output: str = ""


class ReportData(Struct, kw_only=True):
    run: RunRecord | None = None
    entries: list[IncidentEntry] = []
    """The oldest first. The report is about the last."""
    timelines: list[Timeline] = []
    """One for each supervisor."""
    remedies: list[RunRecord] = []
    """The bisections, stress tests and notes that bear on the run."""
    gaps: list[str] = []
    """What could not be read."""
    names_kept: bool = True

    @property
    def main(self) -> IncidentEntry | None:
        return self.entries[-1] if self.entries else None

    @property
    def evidence(self) -> Evidence:
        return (self.main and self.main.evidence) or Evidence()

    @property
    def ranks_by_host(self) -> dict[str, set[int]]:
        job = self.evidence.job
        parts = [(each.host, each.ranks) for each in self.timelines]
        parts += [(each.host, each.ranks) for each in job.nodes.members] if job and job.nodes else []
        host = job.host if job else self.run.host if self.run else None
        found: dict[str, set[int]] = {host: set()} if host and not parts else {}
        for host, ranks in parts:
            found.setdefault(host, set()).update(ranks)
        return found

    @property
    def machine(self) -> Machine | None:
        return self.evidence.machine or (self.run.machine if self.run else None)
