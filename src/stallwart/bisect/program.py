"""`stallwart bisect` from the plan to the report."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import msgspec

from stallwart.bisect.conclusion import conclude
from stallwart.bisect.display import SearchDisplay, show_plan, show_report
from stallwart.bisect.journal import SearchJournal, identify
from stallwart.bisect.plan import Plan
from stallwart.bisect.records import BisectReport
from stallwart.bisect.search import BisectSettings
from stallwart.bisect.session import BisectSession
from stallwart.diagnose.knowledge import Knowledge
from stallwart.errors import UserError
from stallwart.machine.nccl_files import steering_variables
from stallwart.supervisor.attempts import OWN_ERROR
from stallwart.supervisor.signals import CANCELLING
from stallwart.terminal.console import make_console, to_json
from stallwart.util.files import write_whole

UNFINISHED = 3


def bisect(
    settings: BisectSettings, plan: Plan, knowledge: Knowledge, *, report_file: Path | None, fresh: bool, ask: bool
) -> int:
    """Return the exit status."""
    console = make_console(sys.stderr)
    show_plan(console, settings, plan.arrange([]))
    if ask and not _is_agreed():
        return UNFINISHED
    try:
        journal = SearchJournal(identify(settings, plan, steering_variables(os.environ)), settings.command, fresh=fresh)
        session = BisectSession(settings, plan, journal)
        _stop_on_signals(session)
        progress = SearchDisplay(console, session)
        ending = session.run(progress.before_trial, progress.after_trial)
    except OSError as error:
        raise UserError(f"the trials cannot be run or stored: {error}. STALLWART_HOME moves them", OWN_ERROR) from None
    progress.clear()
    report = conclude(session, ending, knowledge)
    show_report(make_console(), report)
    if journal.contents.finished:
        _remember(settings.command, journal.contents.began_at, report)
    with contextlib.suppress(OSError):
        write_whole(journal.folder / "report.json", to_json(report))
    if report_file:
        try:
            write_whole(report_file, to_json(report))
        except OSError as error:
            raise UserError(f"the report could not be written to {report_file}: {error.strerror}", OWN_ERROR) from None
    if journal.contents.finished:
        return 0
    return 128 + session.interrupted_by if session.interrupted_by else UNFINISHED


def _is_agreed() -> bool:
    """Nobody is asked where nobody may be: without a terminal, or in its background."""
    try:
        if not (os.isatty(2) and os.tcgetpgrp(0) == os.getpgrp()):
            return True
    except OSError:
        return True
    print("Start? [Y/n] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().lower().rstrip(" ") in ("\n", "y\n", "yes\n")


def _stop_on_signals(session: BisectSession) -> None:
    def stop(number: int, _frame: object) -> None:
        session.interrupted_by = number

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, exit statuses are lost
    for number in CANCELLING:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means what it says
            signal.signal(number, stop)


def _remember(command: list[str], began_at: float, report: BisectReport) -> None:
    with contextlib.suppress(Exception):  # the history is a convenience, and its faults must not cost the report
        from stallwart.history.store import record_bisection

        record_bisection(command, began_at, report.summary, msgspec.to_builtins(report))
