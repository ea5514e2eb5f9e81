"""What a report says, and in which order."""

import shlex
from collections.abc import Iterator

from stallwart.diagnosis import Workaround
from stallwart.history.records import RunRecord
from stallwart.report import sections as failure
from stallwart.report import sections as surroundings
from stallwart.report.blocks import Block, Code, Section, Table, moment, span
from stallwart.report.data import ReportData
from stallwart.terminal.naming import describe_culprit
from stallwart.util.text import count, shorten

_OUTCOMES = {
    "worked": "finished",
    "failed": "failed",
    "cancelled": "was cancelled",
    "running": "is still running",
    "lost": "lost its supervisor, which was killed or whose machine went down",
    "unknown": "ended in an unknown way",
}
_HELPED = {True: "helped", False: "did not help", None: "not shown to help or not"}
_MOST_LISTED = 50


def headline(dossier: ReportData) -> str:
    if dossier.main:
        return dossier.main.incident.headline
    if dossier.run is None:
        return "No incident was saved"
    if dossier.run.kind not in ("run", "trial") and dossier.run.summary:
        return dossier.run.summary
    calm = ", with no incident" if dossier.run.outcome in ("worked", "running", "cancelled") else ""
    return f"The job {_OUTCOMES[dossier.run.outcome]}{calm}"


def mood(dossier: ReportData) -> str:
    """Return `good`, `mixed` or `bad`."""
    outcome = dossier.run.outcome if dossier.run else "unknown"
    if dossier.main and dossier.main.incident.symptom != "none":
        return "mixed" if outcome in ("worked", "running") else "bad"
    return {"worked": "good", "running": "good", "failed": "bad"}.get(outcome, "mixed")


def overview(dossier: ReportData) -> Table:
    return Table((), list(_overview(dossier)))


def _overview(dossier: ReportData) -> Iterator[tuple[str, str]]:
    if run := dossier.run:
        if run.command:
            yield "Command", Code(shorten(shlex.join(run.command), 2000))
        status = "" if run.exit_status is None else f", with status {run.exit_status}"
        attempts = f", after {run.attempts} attempts" if run.attempts > 1 else ""
        yield "Outcome", f"Run {run.name} {_OUTCOMES[run.outcome]}{status}{attempts}"
        if run.report and run.report.stopped_by:
            yield "Ended by Slurm", run.report.stopped_by.replace("_", " ")
        if run.report and run.report.gave_up:
            yield "Not restarted", run.report.gave_up
        seconds = (run.ended_at or run.written_at) - run.began_at
        yield "Began", moment(run.began_at) + (f"; ran for {span(seconds)}" if seconds > 0 else "")
    if dossier.main:
        which = f"; the last of {len(dossier.entries)}" if len(dossier.entries) > 1 else ""
        yield "Incident", moment(dossier.main.incident.detected_at) + which
    hosts = dossier.ranks_by_host
    ranks = set().union(*hosts.values())
    ranks.update(rank for party in (dossier.main.incident.parties if dossier.main else []) for rank in party.ranks)
    if hosts:
        where = count(len(hosts), "host") if len(hosts) > 1 else next(iter(hosts))
        yield "Ran on", where + (f", with {count(len(ranks), 'rank')}" if len(ranks) > 1 else "")


def sections(dossier: ReportData) -> list[Section]:
    """Return all that follows the diagnosis."""
    main = dossier.main
    found = [
        failure.first_error(main) if main else None,
        failure.stacks(main) if main else None,
        _findings(dossier),
        _incidents(dossier),
        _tried(dossier) if mood(dossier) != "good" else None,
        _changes(dossier),
        surroundings.versions(dossier),
        surroundings.nccl_settings(dossier),
        surroundings.topology(dossier),
        failure.kernel_lines(dossier),
        surroundings.traps(dossier),
        failure.output(main) if main else None,
        Section("Missing from this report", [f"{gap[0].upper()}{gap[1:]}." for gap in dossier.gaps[:20]]),
    ]
    return [section for section in found if section and section.blocks]


def footnote(dossier: ReportData) -> str:
    names = "Names and addresses are real." if dossier.names_kept else "Users, hosts and addresses are aliases."
    return f"Made by Stallwart. Tokens and passwords that it recognised are shown as `***`. {names}"


def _findings(dossier: ReportData) -> Section | None:
    rows = [(each.check, each.status, each.summary) for each in (dossier.run.findings if dossier.run else [])]
    return Section("Tests", [Table(("Test", "Status", "Result"), rows)]) if rows else None


def _incidents(dossier: ReportData) -> Section | None:
    if len(dossier.entries) < 2:
        return None
    rows = []
    for entry in reversed(dossier.entries[-_MOST_LISTED:]):
        incident = entry.incident
        cause = "".join(f"{each.confidence}: {each.id}" for each in incident.causes[:1])
        culprit = describe_culprit(incident.culprit) if incident.culprit else ""
        rows.append((str(entry.number), moment(incident.detected_at), shorten(incident.headline, 160), cause, culprit))
    title = "All incidents" if len(rows) == len(dossier.entries) else f"The last {len(rows)} incidents"
    return Section(title, [Table(("No.", "When", "What", "Cause", "Who"), rows)])


def _tried(dossier: ReportData) -> Section:
    run, job = dossier.run, dossier.evidence.job
    workarounds = (run and run.report and run.report.workarounds) or (job and job.workarounds) or []
    rows = [("In this run", *_workaround(each)) for each in workarounds]
    if run and run.attempts > 1:
        rows.insert(0, ("In this run", count(run.attempts - 1, "restart"), f"The job {_OUTCOMES[run.outcome]}"))
    rows += [(moment(each.began_at, "%Y-%m-%d %H:%M"), *row) for each in dossier.remedies for row in _remedy(each)]
    nothing = "Nothing is on record: no workaround, `stallwart bisect` or `stallwart stress`."
    return Section("Already tried", [Table(("When", "What", "Result"), rows) if rows else nothing])


def _workaround(workaround: Workaround) -> tuple[str, str]:
    return Code(workaround.text), f"{_HELPED[workaround.helped].capitalize()}. Its cost: {workaround.cost}"


def _remedy(record: RunRecord) -> Iterator[tuple[str, str]]:
    if record.kind == "note":
        yield "A change by the user", record.summary or ""
    elif record.kind == "stress":
        results = ", ".join(f"{each.check} {each.status}" for each in record.findings if each.status != "info")
        yield f"`stallwart stress` for {span(record.seconds)}", f"{record.summary}{f' ({results})' if results else ''}"
    else:
        yield "`stallwart bisect`", record.summary or ""
        for switch in (record.bisection or {}).get("switches", []):
            if switch.get("trials"):
                yield Code(switch["change"]), "{passed} of {trials} trials passed: {reason}".format_map(switch)


def _changes(dossier: ReportData) -> Section | None:
    history = dossier.evidence.history
    if history is None or history.last_worked is None:
        return None
    run, differences = history.last_worked.run, history.last_worked.differences
    rows = [(surroundings.label_of(each.name), each.before or "absent", each.after or "absent") for each in differences]
    blocks: list[Block] = [
        f"Run {run.name} worked, on {moment(run.began_at)}.",
        Table(("What", "Then", "Now"), rows) if rows else "Nothing that is recorded has changed.",
    ]
    return Section("Changes since it last worked", blocks)
