"""The progress bar of a stress run, and its outcome: diagnosed, recorded and shown."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.stress.results import CHECKS, stress_findings
from stallwart.diagnosis import Diagnosis
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.stress import StressEvidence
from stallwart.findings import Finding, exit_status
from stallwart.history.stress import StressEntry
from stallwart.machine.snapshot import take_snapshot
from stallwart.stress.session import StressSession
from stallwart.stress.settings import CORES
from stallwart.terminal.console import show, to_json
from stallwart.terminal.diagnosis import show_diagnosis
from stallwart.terminal.findings import show_findings
from stallwart.util.files import state_home, write_whole
from stallwart.util.text import count, duration, printable

REDRAW_INTERVAL = 0.25
LEAST_LINE_INTERVAL = 10.0
_TITLES = {CORES: "host-memory, each core in turn", "together": "all together"}


@contextlib.contextmanager
def progress_display(console: Console) -> Iterator[Callable[[StressSession], None]]:
    """Yield the function that a session calls as it goes."""
    is_live = console.is_terminal and not console.is_dumb_terminal
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    shown_title, shown_at = None, 0.0

    def update(session: StressSession) -> None:
        nonlocal shown_title, shown_at
        title, age = _title(session), time.monotonic() - shown_at
        if not is_live and all(child.ending or child.report.state != "running" for child in session.children):
            return
        interval = REDRAW_INTERVAL if is_live else max(LEAST_LINE_INTERVAL, session.settings.seconds / 100)
        if title == shown_title and age < interval:
            return
        shown_title, shown_at = title, time.monotonic()
        with contextlib.suppress(OSError):  # a closed terminal must not cost the results
            if is_live:
                live.update(_panel(session), refresh=True)
            else:
                readings = (", ".join(filter(None, row)) for row in _readings(session))
                print(_share_done(session), " | ".join([title, *readings]), file=console.file, flush=True)

    if is_live:
        live.start()
    try:
        yield update
    finally:
        with contextlib.suppress(OSError):
            live.stop()


def _title(session: StressSession) -> str:
    if session.evidence.stopped:
        return "stopping"
    return _TITLES.get(session.phase.name, session.phase.name) if session.phase else "looking for GPUs"


def _share_done(session: StressSession) -> str:
    return f"{min(1.0, session.seconds_done / session.settings.seconds):4.0%}"


def _panel(session: StressSession) -> RenderableType:
    total, done = session.settings.seconds, session.seconds_done
    bar = Table.grid(padding=(0, 2))
    left = f"{duration(max(0, round(total - done)))} left"
    bar.add_row(ProgressBar(total, done, width=24), _share_done(session), left, Text(_title(session), style="bold"))
    rows = Table.grid(padding=(0, 2))
    for *cells, errors in _readings(session):
        rows.add_row(*cells, Text(errors, style="bold red"))
    return Group(bar, rows)


def _readings(session: StressSession) -> Iterator[tuple[str, ...]]:
    """Yield name, temperature, power, step and errors for each GPU, and for the host."""
    monitor = session.monitor
    for gpu in monitor.gpus:
        sample = monitor.latest.get(gpu)
        temperature = f"{sample.temperature} C" if sample and sample.temperature is not None else ""
        power = f"{sample.power_watts:.0f} W" if sample and sample.power_watts is not None else ""
        yield f"GPU {gpu}", temperature, power, _step(session, gpu), _errors(session, gpu)
    temperature = "" if monitor.cpu_temperature is None else f"{monitor.cpu_temperature} C"
    if any(host := (temperature, "", _step(session, None), _errors(session, None))):
        yield "host", *host


def _step(session: StressSession, gpu: int | None) -> str:
    child = next((child for child in session.children if child.gpu == gpu and not child.ending), None)
    if child is None or not child.report.tests:
        return ""
    steps = (result.step for result in child.report.tests.values() if result.step)
    return ", ".join(steps) if child.report.state == "running" else "starting"


def _errors(session: StressSession, gpu: int | None) -> str:
    runs = [run for run in (*session.evidence.runs, *(child.result() for child in session.children)) if run.gpu == gpu]
    wrong = sum(result.wrong_words for run in runs for result in run.tests.values())
    endings = sorted({run.ending for run in runs if run.ending in ("crashed", "hung")})
    return ", ".join([count(wrong, "wrong word")] * bool(wrong) + list(endings))


class StressOutcome(Struct, kw_only=True):
    """The findings and the diagnosis of a stress run, as `--json` prints them."""

    schema: int = 1
    findings: list[Finding]
    diagnosis: Diagnosis
    evidence_file: str | None = None

    @property
    def exit_status(self) -> int:
        return _exit_status(self.findings)


def _exit_status(findings: list[Finding]) -> int:
    """Sensor readings can fail a run, but only a test can pass it."""
    return exit_status(f for f in findings if f.check in CHECKS or f.status == "fail")


def conclude(stress: StressEvidence, python: str, knowledge: Knowledge) -> StressOutcome:
    findings = stress_findings(stress, knowledge)
    failed = any(finding.status == "fail" for finding in findings)
    # An old BIOS or a clock offset may explain the failure.
    evidence = Evidence(stress=stress, machine=take_snapshot(python=python, knowledge=knowledge) if failed else None)
    entry = StressEntry(stress, evidence.machine, python, _exit_status(findings))
    evidence.history = entry.recall()
    outcome = StressOutcome(findings=findings, diagnosis=diagnose(evidence, knowledge))
    if failed:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(stress.started_at))
        path = state_home() / "stress" / f"{stamp}-{stress.host.name if stress.host else 'host'}.json"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_whole(path, to_json(evidence))
            outcome.evidence_file = str(path)
        except OSError as error:
            outcome.diagnosis.notes.append(f"The evidence could not be saved in {path.parent}: {error.strerror}.")
    entry.record(outcome.diagnosis, findings, outcome.evidence_file)
    return outcome


def show_outcome(console: Console, outcome: StressOutcome) -> None:
    show_findings(console, _without_repeats(outcome.findings))
    show(console, "")
    show_diagnosis(console, outcome.diagnosis)
    if outcome.evidence_file:
        show(console, "", printable(f"Evidence, for `stallwart explain`: {outcome.evidence_file}"))


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    """Say once, after the last of them, what neighbouring findings have in common."""
    shown = list(findings)
    for position, (finding, following) in enumerate(itertools.pairwise(findings)):
        if (finding.why, finding.remedy) == (following.why, following.remedy):
            shown[position] = replace(finding, why=None, remedy=None)
    return shown
