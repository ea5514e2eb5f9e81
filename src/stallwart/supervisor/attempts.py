"""`stallwart run`: starts the command, has it watched, and returns its status whatever becomes of the watching."""

import functools
import importlib
import operator
import os
import signal
import threading
import time
import traceback
from typing import TYPE_CHECKING

from stallwart.callbacks import CallbackList, Run
from stallwart.errors import UserError
from stallwart.policy.settings import RunSettings
from stallwart.supervisor import signals
from stallwart.supervisor.launch import InheritedState, inherited_environment
from stallwart.supervisor.process import ATTEMPT_VARIABLE, JobProcess
from stallwart.terminal.stderr import say

if TYPE_CHECKING:
    from stallwart.diagnosis import RunReport
    from stallwart.supervisor.incidents import RunState
    from stallwart.supervisor.job import Job
    from stallwart.supervisor.monitor import JobMonitor
    from stallwart.supervisor.restart import Restarter

STOPPED_A_HANG = 124
OWN_ERROR = 125
_LAST_WORDS_SECONDS = 8.0
_SIGNS_OF_A_CLUSTER = ("SLURM_JOB_ID", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def supervise(command: list[str], settings: RunSettings) -> int:
    """Run the command and return the exit status. It takes over this process's signals and orphans for good."""
    run = _Run(command, settings)
    try:
        status, raw_status = run.attempt_until_done()
    except UserError as error:
        run.conclude(error.exit_status)
        raise
    run.conclude(status)
    if raw_status:
        signals.die_like_the_job(-raw_status)
    return status


class _Run:
    """Nothing that can wait is imported before the first attempt is on its way."""

    def __init__(self, command: list[str], settings: RunSettings) -> None:
        self._command, self._settings = command, settings
        self._callbacks = CallbackList(
            Run(command=command, settings=settings, environment=inherited_environment()),
            lambda name, error: say(f"{_internal_error(error)} in {name}; the job is not affected"),
        )
        self._attempts = 0
        self._recovery: Restarter | None = None
        self._monitor: JobMonitor | None = None

    @functools.cached_property
    def _report(self) -> "RunReport":
        from stallwart.diagnosis import RunReport

        return RunReport(exit_status=0)

    def attempt_until_done(self) -> tuple[int, int | None]:
        """Return our exit status and, if it is the job's own, that as `wait` gave it."""
        inherited = InheritedState()
        while True:
            child = self._start(inherited)
            watching = _Watching(child, self._callbacks, self._monitor)
            child.wait(watching.given_up)
            watching.finish()
            monitor = self._monitor = watching.monitor
            stopped = monitor is not None and monitor.stopped_the_job
            status = STOPPED_A_HANG if stopped or child.status is None else child.status
            if monitor:
                self._report.incidents += monitor.reporter.incidents
                self._report.cancelled_by = monitor.cancelled_by.name if monitor.cancelled_by else None
                self._callbacks.tell(operator.methodcaller("attempt_ended", monitor, status))
            again = bool(self._settings.max_restarts) and self._try_again(watching, status)
            if monitor:
                monitor.job.close()
            if not again:
                child.relay.hand_over()
                return status, None if stopped else child.raw_status
            child.relay.close()

    def _start(self, inherited: InheritedState) -> JobProcess:
        changes = self._recovery.trials.changes if self._recovery else {}
        changes |= {ATTEMPT_VARIABLE: str(self._attempts + 1)} if self._settings.max_restarts else {}
        try:
            child = JobProcess(self._command, inherited, changes, probe=not self._settings.no_probe)
        except OSError as error:
            raise UserError(f"the job could not be started: {error}", OWN_ERROR) from None
        self._attempts += 1
        return child

    def _try_again(self, watching: "_Watching", status: int) -> bool:
        monitor = watching.monitor
        if status == 0 and self._recovery is None and not (monitor and monitor.job_failed):
            return False
        if monitor is None or not watching.saw_the_end:
            if status:
                say("not restarting: the end of this attempt was not watched")
            return False
        try:
            self._recovery = self._recovery or _make_recovery(monitor, self._report)
            monitor.memory.workarounds = self._report.workarounds
            return self._recovery.try_again(monitor, status)
        except Exception as error:  # noqa: BLE001 - the job's status and the report must still get out
            say(f"{_internal_error(error)}; not restarting")
            return False

    def conclude(self, status: int) -> None:
        self._report.exit_status, self._report.attempts = status, self._attempts
        self._leave_the_cluster()
        self._write_report()
        self._callbacks.tell(lambda callback: callback.run_ended(self._report))

    def _leave_the_cluster(self) -> None:
        if (monitor := self._monitor) and (session := monitor.memory.session):
            try:
                session.close(self._report, say, warned=monitor.warned_by is not None)
            except Exception as error:  # noqa: BLE001 - the job's status and the report must still get out
                say(_internal_error(error))

    def _write_report(self) -> None:
        path = self._settings.report
        if path is None:
            return
        from stallwart.terminal.console import to_json
        from stallwart.util.files import write_whole

        try:
            write_whole(path, to_json(self._report))
        except OSError as error:
            say(f"the report could not be written to {path}: {error.strerror}")


class _Watching:
    """Everything that is not needed to start the job happens in this thread, once the job is on its way."""

    def __init__(self, child: JobProcess, callbacks: CallbackList, earlier: "JobMonitor | None") -> None:
        self.monitor: JobMonitor | None = None
        self.saw_the_end = False
        self._memory = earlier.memory if earlier else None
        self._longest_pause = earlier.job.progress.longest_pause if earlier else 0.0
        self.given_up = threading.Event()
        self._child = child
        self._callbacks, self._settings = callbacks, callbacks.run.settings
        self._complained = False
        threading.excepthook = lambda details: self._on_error(details.exc_value)
        self._thread = threading.Thread(target=self._watch, name="watcher", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        may_be_needed = self._memory or _is_in_a_cluster(self._callbacks.run)
        if not may_be_needed and self._child.ended.wait(0.05) and self._child.status == 0:
            return
        from stallwart.supervisor.job import Job

        job = Job(self._child, self._settings, self.given_up)
        job.progress.longest_pause = self._longest_pause
        job.start_listening()
        self.monitor = _make_monitor(job, self._memory or _make_memory(self._callbacks))
        if self._settings.max_restarts:
            _prepare_for_a_restart()
        self.monitor.watch()
        self.saw_the_end = not self.monitor.blinded.is_set()

    def _on_error(self, error: BaseException | None) -> None:
        """With part of our senses gone, a healthy job could look hung: from here on nothing is stopped."""
        if self.monitor:
            self.monitor.blinded.set()
            self.monitor.job.close()
        elif self._child.server:
            self._child.server.close()
        if error and not self._complained:
            self._complained = True
            say(f"{_internal_error(error)}; the job is no longer watched")

    def finish(self) -> None:
        """Wait for the last words, unless the user will not. A scheduler repeats its SIGTERM without meaning haste."""
        end = float("inf")
        while self._thread.is_alive() and time.monotonic() < end:
            self._thread.join(0.1)
            if self._child.note_pending_signals() and (cancellation := self._child.cancellation):
                end = min(end, time.monotonic() + _LAST_WORDS_SECONDS * (cancellation[0] == signal.SIGTERM))


def _is_in_a_cluster(run: Run) -> bool:
    is_scheduled = not run.environment.keys().isdisjoint(_SIGNS_OF_A_CLUSTER)
    return bool(run.settings.job_dir or run.settings.exclude_file or run.settings.requeue or is_scheduled)


def _make_memory(callbacks: CallbackList) -> "RunState":
    from stallwart.supervisor.incidents import RunState

    if not _is_in_a_cluster(callbacks.run):
        return RunState(callbacks=callbacks)
    from stallwart.cluster.session import ClusterSession

    return RunState(callbacks=callbacks, session=ClusterSession(callbacks.run))


def _make_monitor(job: "Job", memory: "RunState") -> "JobMonitor":
    from stallwart.supervisor.monitor import JobMonitor

    if not (memory.session and memory.session.client):
        return JobMonitor(job, memory)
    from stallwart.supervisor.node_monitor import NodeMonitor

    return NodeMonitor(job, memory, memory.session, memory.session.client)


def _make_recovery(monitor: "JobMonitor", report: "RunReport") -> "Restarter":
    from stallwart.supervisor.restart import Restarter

    if monitor.memory.session is None:
        return Restarter(monitor.job.settings, report)
    from stallwart.supervisor.node_restart import ClusterRestarter

    return ClusterRestarter(monitor.job.settings, report)


def _prepare_for_a_restart() -> None:
    """Load now what a failure needs, at the price of some memory, so that the GPUs will not wait for it."""
    from stallwart.collect.evidence import knowledge_for_a_job

    for module in ("supervisor.restart", "diagnose.live.assess", "terminal.diagnosis", "supervisor.archive"):
        importlib.import_module(f"stallwart.{module}")
    knowledge_for_a_job()


def _internal_error(error: BaseException) -> str:
    import logging

    logging.getLogger(__name__).debug("internal error", exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error ({type(error).__name__}: {error}, at {os.path.basename(frame.filename)}:{frame.lineno})"
