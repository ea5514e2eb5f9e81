"""Runs one trial as a `stallwart run` of its own, and reads what came of it."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from stallwart.bisect.callback import PARENT_VARIABLE
from stallwart.bisect.progress import TrialProgress
from stallwart.bisect.records import Reach, TrialFailure
from stallwart.bisect.search import BisectSettings
from stallwart.bisect.switches import Switch
from stallwart.collect.tree import ProcessTree
from stallwart.diagnosis import RunReport
from stallwart.errors import UserError
from stallwart.privacy import gate
from stallwart.probe import switches as probe
from stallwart.settings import DEFAULT_HANG_TIMEOUT
from stallwart.supervisor import launch
from stallwart.supervisor.attempts import OWN_ERROR
from stallwart.supervisor.relay import KEPT_HEAD, KEPT_TAIL
from stallwart.supervisor.teardown import KILL_SECONDS, LONGEST_GRACE_SECONDS, end_processes
from stallwart.util.files import write_whole
from stallwart.util.process import start_helper
from stallwart.util.text import shorten

OUTPUT_FILE, _REPORT_FILE = "output.log", "report.json"
_POLL_SECONDS = 0.1
_LONGEST_CUT_LINE = 8192

Cut = Literal["outlasted", "too_slow", "abandoned"]


@dataclass(kw_only=True)
class TrialResult:
    """What was observed of one trial, before it is judged."""

    began_at: float
    seconds: float = 0.0
    cut: Cut | None = None
    exit_status: int | None = None
    failure: TrialFailure | None = None
    reach: Reach = field(default_factory=Reach)
    step_seconds: float | None = None
    first_printed: list[int] = field(default_factory=list)
    probe_notes: list[str] = field(default_factory=list)
    survivors: list[int] = field(default_factory=list)


def run_trial(
    settings: BisectSettings, switch: Switch | None, folder: Path, should_cut: Callable[[Reach, float], Cut | None]
) -> TrialResult:
    """Run the command once. `should_cut` is polled with how far the job is and the seconds that it has run."""
    shutil.rmtree(folder, ignore_errors=True)  # of a trial that was interrupted
    folder.mkdir(mode=0o700)
    output = folder / OUTPUT_FILE
    gate.learn_job(settings.command, {})
    result = TrialResult(began_at=time.time())
    call, environment = _call(settings, switch, folder), _environment(switch, folder)
    with started(call, environment, output, result.survivors) as supervisor, output.open("rb") as reader:
        progress = TrialProgress(folder, reader)
        while not has_ended(supervisor, _POLL_SECONDS):
            progress.read()
            if cut := should_cut(progress.reach, progress.elapsed):
                result.cut = cut
                supervisor.terminate()
                has_ended(supervisor, LONGEST_GRACE_SECONDS + KILL_SECONDS)
                break
        progress.read_rest()
    result.seconds, result.reach, result.step_seconds = progress.elapsed, progress.reach, progress.step_seconds
    result.first_printed = progress.printed.first_position
    with contextlib.suppress(FileNotFoundError):
        result.probe_notes = sorted(set((folder / probe.NOTES_FILE).read_text(errors="replace").split()))
    if result.cut != "abandoned":
        _read_outcome(result, folder, supervisor.returncode)
    if result.failure:  # ignore the lines that came during the hang or with the crash
        result.reach.repeated_lines = progress.repeated_lines_at(result.reach.seconds)
    return result


def reset(command: str, output: Path, should_stop: Callable[[], object]) -> None:
    """Run the user's command that puts the job back to its start."""
    output.unlink(missing_ok=True)
    with started(["/bin/sh", "-c", command], launch.inherited_environment(), output, []) as shell:
        while not has_ended(shell, _POLL_SECONDS) and not should_stop():
            pass
    if shell.returncode and not should_stop():
        raise UserError(f"--reset ended with status {shell.returncode}: {_last_line(output) or 'it printed nothing'}")


def _call(settings: BisectSettings, switch: Switch | None, directory: Path) -> list[str]:
    # Without -P, a file of the user's such as random.py would shadow a module that the supervisor needs.
    python = [sys.executable, "-P"] if sys.version_info >= (3, 11) else [sys.executable]
    options = ["--max-restarts", "0", "--job-dir", str(directory), "--report", str(directory / _REPORT_FILE)]
    hang_timeout = settings.hang_timeout or DEFAULT_HANG_TIMEOUT  # a trial that was left to wait would count as cured
    for option, seconds in (("--hang-timeout", hang_timeout), ("--hard-timeout", settings.hard_timeout)):
        options += [option, str(seconds).removesuffix(".0")] if seconds else []
    return [*python, "-m", "stallwart", "run", *options, "--", *settings.command, *(switch.arguments if switch else ())]


def _environment(switch: Switch | None, directory: Path) -> dict[str, str]:
    variables = switch.variables if switch else {}
    expected = (name if value is None else f"{name}={value}" for name, value in variables.items())
    environment = {
        "PYTHONUNBUFFERED": "1",  # or a stopped job loses the steps in its buffer
        **launch.inherited_environment(),
        **variables,
        "STALLWART_CONFIG": "",
        PARENT_VARIABLE: str(os.getpid()),
        probe.FOLDER_VARIABLE: str(directory),
        probe.SWITCH_VARIABLE: switch.name if switch and switch.in_pytorch else "",
        probe.EXPECTED_VARIABLE: probe.SEPARATOR.join(expected),
    }
    return {name: value for name, value in environment.items() if value is not None}


def _read_outcome(result: TrialResult, directory: Path, status: int | None) -> None:
    try:
        report = msgspec.json.decode((directory / _REPORT_FILE).read_bytes(), type=RunReport)
    except (OSError, msgspec.DecodeError):
        if status is not None and status >= 0 and not result.cut:
            raise UserError(f"the trial could not be run: {_last_line(directory / OUTPUT_FILE)}", OWN_ERROR) from None
        # A signal has ended the supervisor too.
        report = RunReport(exit_status=128 - (status or 0), cancelled_by="SIGTERM" if result.cut else None)
    if report.attempts == 0:
        raise UserError(_last_line(directory / OUTPUT_FILE).removeprefix("stallwart: "), report.exit_status)
    result.cut = result.cut if report.cancelled_by else None  # it may have ended by itself at that moment
    result.exit_status = None if result.cut else report.exit_status
    result.failure = _failure(report) if result.exit_status or report.incidents else None
    if result.failure and result.failure.symptom != "hang":
        detected_at = report.incidents[0].detected_at if report.incidents else time.time()
        result.reach.seconds = round(min(result.seconds, max(0.0, detected_at - result.began_at)), 3)


def _failure(report: RunReport) -> TrialFailure:
    incident = next((each for each in report.incidents if each.causes or each.culprit), None)
    if incident is None:
        return TrialFailure(headline=f"Exit status {report.exit_status}")
    location = incident.culprit.location if incident.culprit else None
    return TrialFailure(
        symptom=incident.symptom,
        headline=shorten(gate.clean_text(incident.headline), 300),
        location=location and gate.clean_text(location),
        causes={cause.id: cause.confidence for cause in incident.causes},
    )


def _last_line(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - 1000))
        return file.read().decode(errors="replace").strip().rpartition("\n")[2]


def _clean(output: Path) -> None:
    """Remove the secrets, and the middle of a file that is too long."""
    with contextlib.suppress(FileNotFoundError), output.open("rb") as file:
        if (left_out := output.stat().st_size - KEPT_HEAD - KEPT_TAIL) > 0:
            head = file.read(KEPT_HEAD)
            file.seek(-KEPT_TAIL, os.SEEK_END)
            tail = file.read()
            # The rest of the line that was cut goes too, since it may be a secret without its label.
            cut = tail.find(b"\n", 0, _LONGEST_CUT_LINE) + 1
            gap = f"\n[{left_out + cut} bytes not kept]\n".encode()
            write_whole(output, gate.clean_output(head + gap + tail[cut:]))
        elif (cleaned := gate.clean_output(whole := file.read())) != whole:
            write_whole(output, cleaned)


@contextlib.contextmanager
def started(
    call: list[str], environment: dict[str, str], output: Path, survivors: list[int]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process that Ctrl-C does not reach. On exit, end it and all its descendants, and clean its output."""
    launch.adopt_orphans()
    earlier = {member.pid for member in _descendants().alive()}
    with open(output, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        process = start_helper(call, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        try:
            tree = _descendants(but=earlier)
            survivors += [member.pid for member in end_processes(tree, tree.alive)]
            process.poll()
            for pid in tree.dead_children():
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        finally:
            _clean(output)


def _descendants(but: set[int] | None = None) -> ProcessTree:
    tree = ProcessTree(0, adopts=lambda pid: pid not in (but or ()))
    tree.refresh()
    return tree


def has_ended(process: "subprocess.Popen[bytes]", timeout: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(timeout)
    return process.returncode is not None


def end_leftovers(search_directory: Path) -> list[int]:
    """End what still runs of a trial whose supervisor was killed too. Return the pids of those that will not die."""
    survivors = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            trial = Path(process.environ().get(probe.FOLDER_VARIABLE, ""))
            if trial.parent == search_directory and process.pid != os.getpid():
                tree = ProcessTree(process.pid)
                tree.refresh()
                survivors += [member.pid for member in end_processes(tree, tree.alive)]
    return sorted(set(survivors))
