"""The loop that watches a running job, and decides when it has failed, when it hangs and when to end it."""

import logging
import signal
import threading
import time

from stallwart.diagnose.job.failures import Failure, may_be_tolerated, principal_failures
from stallwart.diagnose.job.frames import location
from stallwart.diagnose.job.parties import who
from stallwart.evidence.job import Look, Process
from stallwart.recover.teardown import GRACE_SECONDS, end_processes, wait_while_saving
from stallwart.watch.aftermath import VERDICT_SECONDS, Aftermath, is_worth_telling, needs_no_diagnosis
from stallwart.watch.job import Job
from stallwart.watch.scribe import Memory, Scribe
from stallwart.watch.stall import Habits, Stall, Verdict

_TICK_SECONDS = 0.25
_SCAN_SECONDS = 1.0
_SUSPENDED_SECONDS = 10.0
_CANCEL_SECONDS = 120.0
_log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, job: Job, memory: Memory) -> None:
        self.job = job
        self.memory = memory
        self.scribe = Scribe(job, memory, self)
        self.blinded = threading.Event()
        """Something that feeds the watcher has failed."""
        self._habits = Habits()
        self._stall: Stall | None = None
        self._aftermath: Aftermath | None = None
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
                or self.job.child.continued_at > self.job.pace.last_progress
            ):
                self.job.pace.forgive_pause()
            self._tick()
        if not self.job.given_up.is_set():
            self._conclude()
        self.scribe.say_who_survived()

    @property
    def stopped_the_job(self) -> bool:
        """A script that goes on to other work after we ended its ranks keeps its own exit status."""
        moment = self._ended_by_us_at
        if moment is None or self.job.given_up.is_set():
            return moment is not None
        return self.job.pace.last_progress < moment + 3 and not (self._ended_a_trial and self.job.child.status == 0)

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
        return number if self.job.pace.last_progress < moment + _CANCEL_SECONDS else None

    def _tick(self) -> None:
        job = self.job
        job.pace.note_output(job.child.relay.capture.last_written_at)
        if time.monotonic() - self._scanned_at >= _SCAN_SECONDS:
            self._scanned_at = time.monotonic()
            job.tree.refresh()
            job.collect_orphans()
            self.scribe.keep_up()
        self._follow_failures()
        stall = self._current_stall()
        if stall and stall.advance(urgent=self._aftermath is not None):
            self._act_on(stall)

    def _current_stall(self) -> Stall | None:
        job = self.job
        if self._stall and self._stall.began != job.pace.last_progress:
            self._stall.end()
            self._stall = None
        stalled_for = time.monotonic() - job.pace.last_progress
        job.telemetry.note_pace(stalled_for)
        if self._stall is None and stalled_for > min(3.0, max(1.1, 2 * (job.pace.step_seconds or 0))):
            self._stall = Stall(job, self._habits)
        return self._stall

    def _follow_failures(self) -> None:
        news = self.job.tree.news
        if news == self._news and self._aftermath is None:
            return
        self._news = news
        look = self.job.observer.glance()
        failures = principal_failures(look)
        if self._aftermath and self._aftermath.is_over(look, self.job.pace.last_progress, failures):
            self._leave_behind(self._aftermath, look)
            self._news = -1
        elif failures:
            self._open(failures[0])

    def _open(self, failure: Failure) -> None:
        if self._aftermath is None:
            _log.debug("%s has failed: %s", who(failure.process), failure.text)
            stall = self._stall
            earlier = self._habits.before_time_out() or (stall.earlier_than(failure.time) if stall else None)
            self._aftermath = Aftermath(failure, earlier, stall.length if stall else 0.0)

    def _leave_behind(self, aftermath: Aftermath, look: Look) -> None:
        look.processes = [process for process in look.processes if process.started_at < aftermath.failure.time]
        self._tell_of_survived_failure(aftermath, look, "the job went on")
        self.job.observer.settle(aftermath.failure.time)
        self._aftermath = None

    def _tell_of_survived_failure(self, aftermath: Aftermath, look: Look, sequel: str) -> None:
        """A shell goes on whether or not it has noticed, so there the failure gets one line."""
        failure = aftermath.failure
        _log.debug("%s failed, but %s; incident: %s", who(failure.process), sequel, aftermath.is_incident)
        if aftermath.is_incident:
            self.scribe.tell(self.scribe.failure(aftermath, look), again=False)
        elif is_worth_telling(failure) and not may_be_tolerated(failure, look):
            place = f" at {found}" if (found := location(failure.stack)) else ""
            self.job.voice.say(f"rank {failure.process.rank} failed{place}, but {sequel}")

    def _act_on(self, stall: Stall) -> None:
        assert stall.standstill
        if failures := principal_failures(stall.standstill.look):  # a look can show that a clean-up is a failure's
            self._open(failures[0])
        if self._settled_stall == stall.began:
            return
        if self._aftermath and not self.cancelled_by and self._handle_aftermath(self._aftermath, stall):
            return
        if (verdict := stall.verdict()) and self._still_holds(stall, verdict):
            self._stop_hang(stall, verdict)
            return
        if stall.notice_due():
            if not stall.standstill.working or not stall.standstill.subjects[0].main.stack:
                stall.look(closely=True)
            if stall.notice_due() and self.job.pace.last_progress == stall.began:
                stall.give_notice()
        stall.warn_if_group_times_out()

    def _still_holds(self, stall: Stall, verdict: Verdict) -> bool:
        """Read every rank, closely, before any is killed."""
        stall.look(closely=True)
        if stall.verdict() != verdict or self.job.pace.last_progress != stall.began or self.job.child.ended.is_set():
            return False
        if not self.job.settings.warn_only:
            stall.take_last_look(keep_idle=verdict == "stall")
        return True

    def _stop_hang(self, stall: Stall, verdict: Verdict) -> None:
        assert stall.standstill
        look, aftermath = stall.standstill.look, self._aftermath
        case = self.scribe.failure(aftermath, look) if aftermath else self.scribe.hang(look, verdict, stall)
        if self.job.settings.warn_only:
            self._settled_stall = stall.began
            self.scribe.tell(case)
            self.job.voice.say("the job is left running (--warn-only)")
        else:
            self.job.voice.say(f"{case.incident.headline}. Stopping the job.")
            self._end_everything()
            self.scribe.tell(case)

    def _handle_aftermath(self, aftermath: Aftermath, stall: Stall) -> bool:
        """Say whether anything was done about the failure."""
        standstill = stall.standstill
        assert standstill
        warn_only = self.job.settings.warn_only
        if not warn_only and aftermath.launcher_is_stuck(standstill, stall.idle_for):
            self._end_everything()
            self.scribe.tell(self.scribe.failure(aftermath, standstill.look))
            return True
        stop = aftermath.may_stop(standstill, stall.idle_for, stall.hang_timeout)
        _log.debug(
            "%.1f s after the failure, idle for %.1f s, cannot finish: pids %s, may end by itself: %s; stop: %s",
            aftermath.age, stall.idle_for, [each.pid for each in aftermath.doomed(standstill)],
            aftermath.may_end_by_itself(standstill), stop,
        )  # fmt: skip
        if stop and not warn_only:
            case = self.scribe.failure(aftermath, standstill.look)
            self.job.voice.say(f"{case.incident.headline}. The job cannot go on; stopping it.")
            self._ended_a_trial = may_be_tolerated(aftermath.failure, standstill.look)
            self._end_ranks(aftermath, aftermath.doomed(standstill))
            if self.job.given_up.is_set():
                self.scribe.tell(case)
            return True
        is_due = stop or (aftermath.age > VERDICT_SECONDS and not aftermath.may_end_by_itself(standstill))
        if is_due and not aftermath.shown and aftermath.doomed(standstill):
            aftermath.shown = True
            self.scribe.tell(self.scribe.failure(aftermath, standstill.look))
            reason = "--warn-only" if warn_only else standstill.excuse or "part of it is still at work"
            self.job.voice.say(f"the job is left running for now ({reason})")
        return False

    def _end_ranks(self, aftermath: Aftermath | None, doomed: list[Process]) -> None:
        """End only the attempt: a launcher or a script above it may want to start another."""
        pids = {process.pid for process in doomed}
        if self.job.tree.root in pids:
            self._end_everything()
            return
        self._ended_by_us_at = time.monotonic()
        self.scribe.name_survivors(end_processes(self.job.tree, lambda: self.job.tree.alive_under(pids)))
        self._ended_by_us_at = time.monotonic()
        if aftermath:
            aftermath.ranks_ended_at = self._ended_by_us_at
        self.job.pace.forgive_pause()

    def _end_everything(self) -> None:
        self._ended_by_us_at = time.monotonic()
        self.scribe.name_survivors(end_processes(self.job.tree, self.job.tree.alive))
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
            look = job.observer.look() if self._aftermath and job.tree.alive() else job.observer.glance()
            is_plain = not self.stopped_the_job and needs_no_diagnosis(look, reader_gone=job.child.relay.reader_gone)
            case = None if is_plain else self.scribe.failure(self._aftermath, look)
            self._end_leftovers(grace=0.3)
            if case:
                self.scribe.tell(case)
        elif self._aftermath:
            self._tell_of_survived_failure(self._aftermath, job.observer.glance(), "the command exited with status 0")

    def _conclude_cancelled(self) -> None:
        """Whoever interrupts a job that stands still wants to know where it stood."""
        job, stall, aftermath = self.job, self._stall, self._aftermath
        assert job.child.cancellation
        cancelled_at = time.time() - (time.monotonic() - job.child.cancellation[1])
        case = None
        if aftermath and aftermath.failure.time < cancelled_at - 0.5 and is_worth_telling(aftermath.failure):
            case = self.scribe.failure(aftermath, job.observer.glance())
        elif stall and (stood := stall.stuck_before(cancelled_at)) and self._settled_stall != stall.began:
            case = self.scribe.hang(stood, "stall", stall)
        self._end_leftovers(grace=GRACE_SECONDS)
        if case:
            self.scribe.tell(case)

    def _end_leftovers(self, grace: float) -> None:
        tree = self.job.tree
        if tree.alive() and not self.job.settings.warn_only:
            wait_while_saving(tree, tree.alive, grace)
            self.scribe.name_survivors(end_processes(tree, tree.alive))
