"""The progress bar with live temperature and power or, without a terminal, a line now and then."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from stallwart.stress.plan import CORES
from stallwart.stress.session import Session
from stallwart.terminal.text import count, duration

REDRAW_INTERVAL = 0.25
LEAST_LINE_INTERVAL = 10.0
_TITLES = {CORES: "host-memory, each core in turn", "together": "all together"}


@contextlib.contextmanager
def progress_display(console: Console) -> Iterator[Callable[[Session], None]]:
    """Yield the function that a session calls as it goes."""
    is_live = console.is_terminal and not console.is_dumb_terminal
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    shown_title, shown_at = None, 0.0

    def update(session: Session) -> None:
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


def _title(session: Session) -> str:
    if session.evidence.stopped:
        return "stopping"
    return _TITLES.get(session.phase.name, session.phase.name) if session.phase else "looking for GPUs"


def _share_done(session: Session) -> str:
    return f"{min(1.0, session.seconds_done / session.settings.seconds):4.0%}"


def _panel(session: Session) -> RenderableType:
    total, done = session.settings.seconds, session.seconds_done
    bar = Table.grid(padding=(0, 2))
    left = f"{duration(max(0, round(total - done)))} left"
    bar.add_row(ProgressBar(total, done, width=24), _share_done(session), left, Text(_title(session), style="bold"))
    rows = Table.grid(padding=(0, 2))
    for *cells, errors in _readings(session):
        rows.add_row(*cells, Text(errors, style="bold red"))
    return Group(bar, rows)


def _readings(session: Session) -> Iterator[tuple[str, ...]]:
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


def _step(session: Session, gpu: int | None) -> str:
    child = next((child for child in session.children if child.gpu == gpu and not child.ending), None)
    if child is None or not child.report.tests:
        return ""
    steps = (tally.step for tally in child.report.tests.values() if tally.step)
    return ", ".join(steps) if child.report.state == "running" else "starting"


def _errors(session: Session, gpu: int | None) -> str:
    runs = [run for run in (*session.evidence.runs, *(child.result() for child in session.children)) if run.gpu == gpu]
    wrong = sum(tally.wrong_words for run in runs for tally in run.tests.values())
    endings = sorted({run.ending for run in runs if run.ending in ("crashed", "hung")})
    return ", ".join([count(wrong, "wrong word")] * bool(wrong) + list(endings))
