"""The loop that watches a running job, and decides when it has failed, when it hangs and when to end it."""

import logging
import signal
import threading
import time

from stallwart.analysis.failures import ProcessFailure, may_be_tolerated, principal_failures
from stallwart.analysis.frames import location
from stallwart.analysis.parties import who
from stallwart.evidence.job import JobSnapshot, Process
from stallwart.policy.failure import VERDICT_SECONDS, PendingFailure, is_worth_telling, needs_no_diagnosis
from stallwart.policy.hang import PauseHistory, Verdict
from stallwart.supervisor.incidents import IncidentReporter, RunState
from stallwart.supervisor.job import Job
from stallwart.supervisor.sampler import PauseSampler
from stallwart.supervisor.teardown import GRACE_SECONDS, end_processes, wait_while_saving

_TICK_SECONDS = 0.25
_SCAN_SECONDS = 1.0
_SUSPENDED_SECONDS = 10.0
_CANCEL_SECONDS = 120.0
_log = logging.getLogger(__name__)


class JobMonitor:
    def __init__(self, job: Job, memory: RunState) -> None:
        self.job = job
        self.memory = memory
        self.reporter = IncidentReporter(job, memory, self)
        self.blinded = threading.Event()
        """Something that feeds the watcher has failed."""
        self._history = PauseHistory()
        self._stall: PauseSampler | None = None
        self._pending: PendingFailure | None = None
        self._settled_stall: float | None = None
        """The beginning of a stall whose verdict has been given, under --warn-only."""
        self._ended_by_us_at: float | None = None
        self._ended_a_trial = False
        self._scanned_at = 0.0
        self._news = -1

    def watch(self) -> None:
        """Return when the command has ended and everything is said."""
        while True:
            asleep_since = time.monotonic()
            if self.job.child.ended.wait(_TICK_SECONDS) or self.job.given_up.is_set():
                break
            if self.blinded.is_set():
                return
            if (
                time.monotonic() - asleep_since > _SUSPENDED_SECONDS
                or self.job.child.continued_at > self.job.progress.last_progress
            ):
                self.job.progress.forgive_pause()
            self._tick()
        if not self.job.given_up.is_set():
            self._conclude()
        self.reporter.say_who_survived()

    @property
    def stopped_the_job(self) -> bool:
        """A script that goes on to other work after we ended its ranks keeps its own exit status."""
        moment = self._ended_by_us_at
        if moment is None or self.job.given_up.is_set():
            return moment is not None
        return self.job.progress.last_progress < moment + 3 and not (self._ended_a_trial and self.job.child.status == 0)

    @property
    def job_failed(self) -> bool:
        """On another node, whatever became of the command here."""
        return False

    @property
    def cancelled_by(self) -> signal.Signals | None:
        return self._unless_survived(self.job.child.cancellation)

    @property
    def warned_by(self) -> signal.Signals | None:
        return self._unless_survived(self.job.child.warning)

    def _unless_survived(self, received: tuple[signal.Signals, float] | None) -> signal.Signals | None:
        """A job may also answer a signal by carrying on."""
        number, moment = received or (None, 0.0)
        return number if self.job.progress.last_progress < moment + _CANCEL_SECONDS else None

    def _tick(self) -> None:
        job = self.job
        job.progress.note_output(job.child.relay.capture.last_written_at)
        if time.monotonic() - self._scanned_at >= _SCAN_SECONDS:
            self._scanned_at = time.monotonic()
            job.tree.refresh()
            job.collect_orphans()
            self.reporter.status_updated()
        self._follow_failures()
        stall = self._current_stall()
        if stall and stall.advance(urgent=self._pending is not None):
            self._act_on(stall)

    def _current_stall(self) -> PauseSampler | None:
        job = self.job
        if self._stall and self._stall.began != job.progress.last_progress:
            self._stall.end()
            self._stall = None
        stalled_for = time.monotonic() - job.progress.last_progress
        job.telemetry.note_pause(stalled_for)
        if self._stall is None and stalled_for > min(3.0, max(1.1, 2 * (job.progress.step_seconds or 0))):
            self._stall = PauseSampler(job, self._history)
        return self._stall

    def _follow_failures(self) -> None:
        news = self.job.tree.news
        if news == self._news and self._pending is None:
            return
        self._news = news
        snapshot = self.job.observer.quick_snapshot()
        failures = principal_failures(snapshot)
        if self._pending and self._pending.is_over(snapshot, self.job.progress.last_progress, failures):
            self._leave_behind(self._pending, snapshot)
            self._news = -1
        elif failures:
            self._open(failures[0])

    def _open(self, failure: ProcessFailure) -> None:
        if self._pending is None:
            _log.debug("%s has failed: %s", who(failure.process), failure.text)
            stall = self._stall
            earlier = self._history.before_time_out() or (stall.earlier_than(failure.time) if stall else None)
            self._pending = PendingFailure(failure, earlier, stall.length if stall else 0.0)

    def _leave_behind(self, pending: PendingFailure, snapshot: JobSnapshot) -> None:
        snapshot.processes = [process for process in snapshot.processes if process.started_at < pending.failure.time]
        self._tell_of_survived_failure(pending, snapshot, "the job went on")
        self.job.observer.settle(pending.failure.time)
        self._pending = None

    def _tell_of_survived_failure(self, pending: PendingFailure, snapshot: JobSnapshot, sequel: str) -> None:
        """A shell goes on whether or not it has noticed, so there the failure gets one line."""
        failure = pending.failure
        _log.debug("%s failed, but %s; incident: %s", who(failure.process), sequel, pending.is_incident)
        if pending.is_incident:
            self.reporter.tell(self.reporter.failure(pending, snapshot), again=False)
        elif is_worth_telling(failure) and not may_be_tolerated(failure, snapshot):
            place = f" at {found}" if (found := location(failure.stack)) else ""
            self.job.console.say(f"rank {failure.process.rank} failed{place}, but {sequel}")

    def _act_on(self, stall: PauseSampler) -> None:
        assert stall.graph
        if failures := principal_failures(stall.graph.snapshot):  # a look can show that a clean-up is a failure's
            self._open(failures[0])
        if self._settled_stall == stall.began:
            return
        if self._pending and not self.cancelled_by and self._handle_pending(self._pending, stall):
            return
        if (verdict := stall.verdict()) and self._still_holds(stall, verdict):
            self._stop_hang(stall, verdict)
            return
        if stall.notice_due():
            if not stall.graph.working or not stall.graph.subjects[0].main.stack:
                stall.snapshot(closely=True)
            if stall.notice_due() and self.job.progress.last_progress == stall.began:
                stall.give_notice()
        stall.warn_if_group_times_out()

    def _still_holds(self, stall: PauseSampler, verdict: Verdict) -> bool:
        """Read every rank, closely, before any is killed."""
        stall.snapshot(closely=True)
        if (
            stall.verdict() != verdict
            or self.job.progress.last_progress != stall.began
            or self.job.child.ended.is_set()
        ):
            return False
        if not self.job.settings.warn_only:
            stall.take_last_snapshot(keep_idle=verdict == "stall")
        return True

    def _stop_hang(self, stall: PauseSampler, verdict: Verdict) -> None:
        assert stall.graph
        snapshot, pending = stall.graph.snapshot, self._pending
        case = self.reporter.failure(pending, snapshot) if pending else self.reporter.hang(snapshot, verdict, stall)
        if self.job.settings.warn_only:
            self._settled_stall = stall.began
            self.reporter.tell(case)
            self.job.console.say("the job is left running (--warn-only)")
        else:
            self.job.console.say(f"{case.incident.headline}. Stopping the job.")
            self._end_everything()
            self.reporter.tell(case)

    def _handle_pending(self, pending: PendingFailure, stall: PauseSampler) -> bool:
        """Say whether anything was done about the failure."""
        graph = stall.graph
        assert graph
        warn_only = self.job.settings.warn_only
        if not warn_only and pending.launcher_is_stuck(graph, stall.idle_for):
            self._end_everything()
            self.reporter.tell(self.reporter.failure(pending, graph.snapshot))
            return True
        stop = pending.may_stop(graph, stall.idle_for, stall.hang_timeout)
        _log.debug(
            "%.1f s after the failure, idle for %.1f s, cannot finish: pids %s, may end by itself: %s; stop: %s",
            pending.age, stall.idle_for, [each.pid for each in pending.doomed(graph)],
            pending.may_end_by_itself(graph), stop,
        )  # fmt: skip
        if stop and not warn_only:
            case = self.reporter.failure(pending, graph.snapshot)
            self.job.console.say(f"{case.incident.headline}. The job cannot go on; stopping it.")
            self._ended_a_trial = may_be_tolerated(pending.failure, graph.snapshot)
            self._end_ranks(pending, pending.doomed(graph))
            if self.job.given_up.is_set():
                self.reporter.tell(case)
            return True
        is_due = stop or (pending.age > VERDICT_SECONDS and not pending.may_end_by_itself(graph))
        if is_due and not pending.shown and pending.doomed(graph):
            pending.shown = True
            self.reporter.tell(self.reporter.failure(pending, graph.snapshot))
            reason = "--warn-only" if warn_only else graph.excuse or "part of it is still at work"
            self.job.console.say(f"the job is left running for now ({reason})")
        return False

    def _end_ranks(self, pending: PendingFailure | None, doomed: list[Process]) -> None:
        """End only the attempt: a launcher or a script above it may want to start another."""
        pids = {process.pid for process in doomed}
        if self.job.tree.root in pids:
            self._end_everything()
            return
        self._ended_by_us_at = time.monotonic()
        self.reporter.name_survivors(end_processes(self.job.tree, lambda: self.job.tree.alive_under(pids)))
        self._ended_by_us_at = time.monotonic()
        if pending:
            pending.ranks_ended_at = self._ended_by_us_at
        self.job.progress.forgive_pause()

    def _end_everything(self) -> None:
        self._ended_by_us_at = time.monotonic()
        self.reporter.name_survivors(end_processes(self.job.tree, self.job.tree.alive))
        self.job.given_up.set()

    def _conclude(self) -> None:
        self._take_last_news()
        self._say_last_words()

    def _take_last_news(self) -> None:
        job = self.job
        job.listener.catch_up()
        assert job.child.raw_status is not None
        job.tree.record_status(job.child.pid, job.child.raw_status)
        job.tree.refresh()
        job.child.relay.drain()
        self._follow_failures()

    def _say_last_words(self) -> None:
        job = self.job
        if self.cancelled_by:
            self._conclude_cancelled()
        elif job.child.status != 0 or self.stopped_the_job:
            snapshot = job.observer.snapshot() if self._pending and job.tree.alive() else job.observer.quick_snapshot()
            is_plain = not self.stopped_the_job and needs_no_diagnosis(
                snapshot, reader_gone=job.child.relay.reader_gone
            )
            case = None if is_plain else self.reporter.failure(self._pending, snapshot)
            self._end_leftovers(grace=0.3)
            if case:
                self.reporter.tell(case)
        elif self._pending:
            self._tell_of_survived_failure(
                self._pending, job.observer.quick_snapshot(), "the command exited with status 0"
            )

    def _conclude_cancelled(self) -> None:
        """Whoever interrupts a job that stands still wants to know where it stood."""
        job, stall, pending = self.job, self._stall, self._pending
        assert job.child.cancellation
        cancelled_at = time.time() - (time.monotonic() - job.child.cancellation[1])
        case = None
        if pending and pending.failure.time < cancelled_at - 0.5 and is_worth_telling(pending.failure):
            case = self.reporter.failure(pending, job.observer.quick_snapshot())
        elif stall and (stood := stall.stuck_before(cancelled_at)) and self._settled_stall != stall.began:
            case = self.reporter.hang(stood, "stall", stall)
        self._end_leftovers(grace=GRACE_SECONDS)
        if case:
            self.reporter.tell(case)

    def _end_leftovers(self, grace: float) -> None:
        tree = self.job.tree
        if tree.alive() and not self.job.settings.warn_only:
            wait_while_saving(tree, tree.alive, grace)
            self.reporter.name_survivors(end_processes(tree, tree.alive))
