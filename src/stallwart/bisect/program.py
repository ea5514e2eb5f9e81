"""`stallwart bisect` as the user sees it: the plan, a line for each trial, and the report."""

import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from rich.console import Console, RenderableType
from rich.text import Text

from stallwart.bisect.conclusion import conclude, resumes, true_location
from stallwart.bisect.journal import SearchJournal, identify
from stallwart.bisect.plan import Plan
from stallwart.bisect.records import BisectReport, Outcome, SwitchResult, Trial
from stallwart.bisect.search import BisectSettings, Move
from stallwart.bisect.session import BisectSession
from stallwart.bisect.switches import Switch
from stallwart.diagnose.knowledge import Knowledge
from stallwart.errors import UserError
from stallwart.machine.nccl_files import steering_variables
from stallwart.privacy import gate
from stallwart.supervisor.attempts import OWN_ERROR
from stallwart.supervisor.signals import CANCELLING
from stallwart.terminal.console import aligned, labelled, make_console, show, to_json
from stallwart.util.files import write_whole
from stallwart.util.text import duration, printable, shorten

UNFINISHED = 3
_OUTCOMES: dict[Outcome, tuple[str, str]] = {
    "passed": ("passed", "green"),
    "failed": ("failed", "red"),
    "failed_otherwise": ("failed otherwise", "red"),
    "ended_early": ("ended early", "yellow"),
    "too_slow": ("too slow", "yellow"),
    "not_applied": ("not applied", "yellow"),
}
_LEAST_ROOM = 30
_NUMBER_WIDTH, _NAME_WIDTH = 6, 16


def bisect(
    settings: BisectSettings, plan: Plan, knowledge: Knowledge, *, report_file: Path | None, fresh: bool, ask: bool
) -> int:
    """Carry out a search and show its outcome. Return the exit status."""
    console = make_console(sys.stderr)
    show_plan(console, settings, plan.arrange([]))
    if ask and not _user_confirms():
        return UNFINISHED
    try:
        journal = SearchJournal(identify(settings, plan, steering_variables(os.environ)), settings.command, fresh=fresh)
        session = BisectSession(settings, plan, journal)
        _stop_on_signals(session)
        progress = SearchDisplay(console, session)
        ending = session.run(progress.before_trial, progress.after_trial)
    except OSError as error:
        raise UserError(f"the trials cannot be run or stored: {error}. STALLWART_HOME moves them", OWN_ERROR) from None
    progress.show_status()
    report = conclude(session, ending, knowledge)
    show_report(make_console(), report)
    if journal.contents.finished:
        with contextlib.suppress(Exception):  # an error in the history must not cost the report
            from stallwart.history.store import record_bisection

            record_bisection(settings.command, journal.contents.began_at, report.summary, msgspec.to_builtins(report))
    with contextlib.suppress(OSError):
        write_whole(journal.directory / "report.json", to_json(report))
    if report_file:
        try:
            write_whole(report_file, to_json(report))
        except OSError as error:
            raise UserError(f"the report could not be written to {report_file}: {error.strerror}", OWN_ERROR) from None
    if journal.contents.finished:
        return 0
    return 128 + session.interrupted_by if session.interrupted_by else UNFINISHED


def _user_confirms() -> bool:
    """Ask only in the foreground of a terminal; elsewhere nobody may be there to answer."""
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
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, stop)


def show_plan(console: Console, settings: BisectSettings, switches: list[Switch]) -> None:
    _show(
        console,
        Text(printable(f"Bisecting: {shlex.join(gate.clean_command(settings.command))}"), style="bold"),
        "First unchanged, to see how often it fails. Then with one of these at a time:",
        "",
        aligned([[each.name, each.change, f"skipped: {each.skipped}" if each.skipped else ""] for each in switches]),
        "",
        labelled(
            Text("Warning:", style="bold yellow"),
            f"The command will run many times, for up to {duration(settings.budget)}: about 20 if it always fails, "
            "about 100 if it fails one time in three. It will write its usual files each time. Ctrl-C stops the "
            "search, and the same command goes on with it.",
        ),
    )


class SearchDisplay:
    """Prints a line for each trial while a search runs."""

    def __init__(self, console: Console, session: BisectSession) -> None:
        self._console, self._session = console, session
        self._printed: set[str] = set()
        self._planned = [switch.name for switch in session.plan.arrange([]) if not switch.skipped]
        resumed = f"Going on after trial {len(session.trials)}. " if session.trials else ""
        _show(console, "", printable(f"{resumed}Each trial's output goes to {session.journal.directory}"), "")

    def before_trial(self, move: Move) -> None:
        if move.phase == "screen" and self._planned:
            order, planned, self._planned = self._session.search.order, self._planned, []
            if order != planned:  # the failures have changed it
                ruled_out = ", ".join(name for name in planned if name not in order)
                cannot = f" These cannot apply: {ruled_out}." if ruled_out else ""
                self._print_once(f"For this failure the order is {', '.join(order)}.{cannot}")
        if move.candidate:
            self._print_once(f"Confirming {move.candidate} on fresh trials. A coin decides whether each has it.")
        self.show_status(f"{self._label(len(self._session.trials) + 1, move.switch)} running")

    def after_trial(self, trial: Trial) -> None:
        word, style = _OUTCOMES[trial.outcome]
        line = Text.assemble(self._label(trial.number, trial.switch), " ", (word, style), " ")
        room = self._console.width - len(line)
        if room < _LEAST_ROOM:
            line.append("\n" + " " * _NUMBER_WIDTH)
            room = self._console.width - _NUMBER_WIDTH
        line.append(_details(trial, room))
        self.show_status()
        _show(self._console, line)
        if location := true_location(self._session):
            self._print_once(f"With blocking launches, the CUDA error arises at {location}.")
        if not self._session.settings.reset and resumes(self._session.trials):
            self._print_once("The job seems to resume from a checkpoint. Consider stopping, and adding --reset.")

    def show_status(self, text: str = "") -> None:
        """On a terminal, print a line that the next one overwrites. Without a text, blank it."""
        if self._console.is_terminal:
            room = self._console.width - 1
            with contextlib.suppress(OSError, UnicodeError):
                print(text[:room] or " " * room, end="\r", file=self._console.file, flush=True)

    def _label(self, number: int, switch: str | None) -> str:
        return f"{number:4}  {printable(switch or 'unchanged'):{_NAME_WIDTH}}"

    def _print_once(self, text: str) -> None:
        if text not in self._printed:
            self._printed.add(text)
            _show(self._console, Text(printable(text), style="bold"))


def _details(trial: Trial, room: int) -> str:
    steps = trial.reach.steps or trial.reach.printed_steps
    text = f"after {duration(trial.seconds)}" + (f" and {steps} steps" if steps > 1 else "")
    if trial.failure:
        text += f" at {trial.failure.location}" if trial.failure.location else ""
        text += f": {trial.failure.headline}"
    elif trial.outcome == "passed" and trial.exit_status is None:
        text += ", well beyond the failure point"
    return shorten(printable(text), max(room, 12))


def show_report(console: Console, report: BisectReport) -> None:
    report = gate.clean(report)
    parts: list[RenderableType] = ["", Text(printable(report.summary), style="bold"), ""]
    if report.ending != "not_reproduced":
        parts += [*_switch_parts(report.switches), ""]
    paragraphs = []
    if verdict := report.verdict:
        also = "; ".join(verdict.also_passed)
        paragraphs += [
            ("Evidence:", verdict.evidence),
            ("Implies:", verdict.implies + (f" [{verdict.cause}]" if verdict.cause else "")),
            ("Also passed:", also and f"{also}. The change above is the narrowest that works."),
            ("Cost:", verdict.cost),
            ("Fix:", verdict.fix),
        ]
    if report.true_location:
        paragraphs.append(("True line:", f"With blocking launches, the CUDA error arises at {report.true_location}."))
    paragraphs += [("Note:", note) for note in report.notes]
    parts += [labelled(Text(label, style="bold"), printable(text)) for label, text in paragraphs if text]
    _show(console, *parts, Text(printable(f"The trials are in {report.folder}"), style="dim"))


def _switch_parts(switches: list[SwitchResult]) -> Iterator[RenderableType]:
    if tried := [switch for switch in switches if switch.trials]:
        yield aligned([[each.change, f"{each.passed} of {each.trials} passed", each.reason] for each in tried])
    untried = [switch for switch in switches if not switch.trials]
    for reason in dict.fromkeys(switch.reason for switch in untried):
        names = ", ".join(switch.name for switch in untried if switch.reason == reason)
        yield labelled("", Text(printable(f"{names}: {reason}"), style="dim"), indent=1)


def _show(console: Console, *parts: RenderableType) -> None:
    with contextlib.suppress(OSError):  # a closed terminal or pipe must not cost the search or its report
        show(console, *parts)
