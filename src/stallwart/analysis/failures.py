"""Says which processes have failed, and how."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from stallwart.analysis.frames import frames_in_message
from stallwart.assessment import ErrorReading
from stallwart.evidence.job import Error, Frame, JobSnapshot, Process, Raised


class Signal(IntEnum):
    """Linux's signal numbers. The `signal` module has those of the system that reads the evidence."""

    SIGHUP = 1
    SIGINT = 2
    SIGQUIT = 3
    SIGILL = 4
    SIGTRAP = 5
    SIGABRT = 6
    SIGBUS = 7
    SIGFPE = 8
    SIGKILL = 9
    SIGUSR1 = 10
    SIGSEGV = 11
    SIGUSR2 = 12
    SIGPIPE = 13
    SIGALRM = 14
    SIGTERM = 15
    SIGSTKFLT = 16
    SIGCHLD = 17
    SIGCONT = 18
    SIGSTOP = 19
    SIGTSTP = 20
    SIGTTIN = 21
    SIGTTOU = 22
    SIGURG = 23
    SIGXCPU = 24
    SIGXFSZ = 25
    SIGVTALRM = 26
    SIGPROF = 27
    SIGWINCH = 28
    SIGIO = 29
    SIGPWR = 30
    SIGSYS = 31


_CRASH_SIGNALS = {Signal.SIGSEGV, Signal.SIGABRT, Signal.SIGBUS, Signal.SIGFPE, Signal.SIGILL}


@dataclass
class ProcessFailure:
    """How and when one process has failed."""

    process: Process
    time: float
    kind: Literal["error", "crash", "killed", "exit"]
    error: Error | None = None
    raised: Raised | None = None
    reading: ErrorReading | None = None

    @property
    def status(self) -> int | None:
        if self.kind == "exit" and self.raised:
            return int(self.raised.message)
        return self.process.ending.status if self.process.ending else None

    @property
    def stack(self) -> list[Frame]:
        if self.raised:
            inner = frames_in_message(self.raised.message) if "Original Traceback" in self.raised.message else []
            return inner + self.raised.stack
        return self.process.ending.stack if self.process.ending else []

    @property
    def secondary(self) -> bool:
        """Whether it looks like the result of something else."""
        return self.reading.secondary if self.reading else self.status in (-Signal.SIGTERM, -Signal.SIGINT)

    @property
    def text(self) -> str:
        if self.raised and self.kind == "error":
            return f"{self.raised.type}: {self.raised.message}".removesuffix(": ")
        if self.status is None:
            return "ended without a word"
        if self.status >= 0:
            return f"exited with status {self.status}"
        name = next((each.name for each in Signal if each == -self.status), f"signal {-self.status}")
        return f"{'crashed with' if self.kind == 'crash' else 'killed by'} {name}"


def failure_of(process: Process) -> ProcessFailure | None:
    error = next((error for error in process.errors if error.fate in ("fatal", "unwinding")), None)
    if error:
        raised = error.chain[0]
        is_bare_exit = raised.type == "SystemExit" and raised.message.isdigit()
        failure = ProcessFailure(process, error.time, "exit" if is_bare_exit else "error", error, raised)
        return None if raised.type == "KeyboardInterrupt" else failure
    ending = process.ending
    if ending is None or ending.by_us or ending.status == 0:
        return None
    if ending.status is None:  # only a probe's silence shows that such an end was not an orderly one
        return ProcessFailure(process, ending.time, "killed") if process.probed and not ending.orderly else None
    if ending.status > 0 or ending.status == -Signal.SIGPIPE:  # its reader has had enough
        return ProcessFailure(process, ending.time, "exit")
    return ProcessFailure(process, ending.time, "crash" if -ending.status in _CRASH_SIGNALS else "killed")


def ancestors(process: Process, snapshot: JobSnapshot) -> list[Process]:
    by_pid = {each.pid: each for each in snapshot.processes}
    found: list[Process] = []
    while (parent := by_pid.pop(process.parent, None)) is not None:
        found.append(process := parent)
    return found


def may_be_tolerated(failure: ProcessFailure, snapshot: JobSnapshot) -> bool:
    """Say whether a program of the user's has started the process, as a sweep does, and could go on without it."""
    above = ancestors(failure.process, snapshot)
    return any(each.python and each.rank is None and not (each.launcher or each.passes_errors_on) for each in above)


def principal_failures(snapshot: JobSnapshot) -> list[ProcessFailure]:
    """Return, oldest first, the failures that are the job's own. A helper's is for its parent to judge."""
    failures = [failure for process in snapshot.processes if (failure := failure_of(process))]
    return sorted((failure for failure in failures if _is_principal(failure.process, snapshot)), key=lambda f: f.time)


def _is_principal(process: Process, snapshot: JobSnapshot) -> bool:
    if process.rank is not None or process.steps or process.pid == snapshot.root:
        return True
    return process.python and not any(ancestor.python for ancestor in ancestors(process, snapshot))


def latest_episode(snapshot: JobSnapshot) -> list[ProcessFailure]:
    """Return the failures of the last attempt: a program that was started after a failure begins a new one."""
    episode: list[ProcessFailure] = []
    for failure in principal_failures(snapshot):
        episode = [] if episode and failure.process.started_at > episode[0].time else episode
        episode.append(failure)
    return episode


def peers_of(process: Process, snapshot: JobSnapshot) -> list[Process]:
    """Return the other ranks of its job and its attempt, alive or not."""
    end = process.ending.time if process.ending else snapshot.time
    return [
        other
        for other in snapshot.processes
        if other is not process
        and None not in (process.rank, other.rank)
        and (other.world == process.world or "" in (other.world, process.world))
        and other.rank != process.rank
        and other.started_at < end
        and (other.ending is None or other.ending.time > process.started_at)
    ]
