"""What the leading supervisor decides for the whole job: when it has failed or hangs, who says so, and what stops."""

import time
from collections.abc import Callable
from typing import get_args

from stallwart.cluster.commission import Stood, commission, commission_earlier, holder
from stallwart.cluster.job_pause import JobPause, is_anyone_missing, nodes_of
from stallwart.cluster.messages import OWN, Cancelled, Ended, Judge, Scope, Trouble
from stallwart.cluster.office import Office
from stallwart.cluster.roll import Member
from stallwart.cluster.votes import count_votes
from stallwart.diagnose.job.remote import RemoteProcess
from stallwart.evidence.job import Occasion
from stallwart.scheduler.placement import Placement
from stallwart.terminal.hosts import brief_hosts
from stallwart.watch import notices
from stallwart.watch.aftermath import STUCK_SECONDS
from stallwart.watch.followers import Run
from stallwart.watch.pause import TIME_OUT_TO_FAILURE_SECONDS, Habits

_OWN_FAILURE_PATIENCE = 4.0
_ANSWER_PATIENCE = 30.0
_SIGNAL_SPREAD_SECONDS = 5.0
_LATECOMER_SECONDS = 10.0
_SCOPES = get_args(Scope)


class Chair:
    def __init__(self, office: Office, run: Run, placement: Placement, say: Callable[[str], None]) -> None:
        self._office, self._settings, self._placement, self._say = office, run.settings, placement, say
        self._habits = Habits()
        self._members: list[Member] = []
        self._pause: JobPause | None = None
        self._stood: Stood | None = None
        self._said: set[str] = set()
        self._addressed: set[str] = set()
        """Who was there for our last order. Those who come later do not get it."""
        self._began = time.monotonic()
        self._run_began = self._began - max(0, time.time() - run.began_at)

    def preside(self, members: list[Member]) -> bool:
        """Take one turn, and say whether the next should come soon."""
        office, self._members = self._office, members
        job, orders = office.bulletin.job, office.bulletin.orders
        if any(each.present and (each.summary.job != job or each.status.obeyed < orders) for each in members):
            return True
        if office.last(Ended):
            if decision := count_votes(members):
                office.order(decision)
            return True
        self._follow_pause()
        office.bulletin.idle = self._pause is not None and self._pause.is_idle and not office.last(Judge)
        self._replace_silent_speaker()
        troubled = [member for member in members if member.status.trouble]
        if not office.last(Cancelled):
            self._consider(troubled)
        if not any(member.running for member in members):
            self._conclude(troubled)
        if office.bulletin.orders > orders:
            self._addressed = {member.name for member in members}
        is_nearly_due = office.bulletin.idle and self._pause is not None and self._pause.is_nearly_due
        is_judging = is_nearly_due or office.is_asking or bool(office.awaits_verdict)
        return is_judging or not any(member.running for member in members)

    def _consider(self, troubled: list[Member]) -> None:
        if all(member.status.cancelled_by for member in self._members if member.present):
            self._on_cancellation(troubled)
        elif troubled:
            self._on_failure(troubled)
        else:
            self._on_pause()

    def _follow_pause(self) -> None:
        running = [member for member in self._members if member.running]
        length = min((member.age_of(member.status.progress_at) for member in running), default=0)
        is_paused = bool(running) and all(member.status.paused and member.sight for member in running)
        if self._pause and (not running or length < self._pause.length - 1):
            if running:
                self._pause.end()
            self._pause = None
        if is_paused:
            pause = self._pause = self._pause or JobPause(self._settings, self._habits, self._say, self._placement)
            pause.follow(self._members, awaits_looks=self._office.awaits_answers(self._members, _ANSWER_PATIENCE))
            self._remember(pause)
        elif self._pause:
            self._pause.standstill = None
        if hosts := [m.summary.host for m in self._members if m.silent and m.unwatched and m.name not in self._said]:
            self._said.update(member.name for member in self._members if member.silent)
            self._say(f"nothing is heard from {brief_hosts(hosts)}, but the job goes on; ranks there are not watched")

    def _remember(self, pause: JobPause) -> None:
        """NCCL aborts the operation first, so the job may move a little before it fails of a time-out."""
        old, now = self._stood, time.monotonic()
        is_disturbed = any(member.status.trouble or member.status.cancelled_by for member in self._members)
        keeps = old and old.near_time_out and old.length > pause.length and now - old.at < TIME_OUT_TO_FAILURE_SECONDS
        if pause.standstill and not (is_disturbed or keeps or (old and old.standstill is pause.standstill)):
            left = notices.time_left_in_group(pause.standstill, pause.length)
            names, near = [member.name for member in self._members], left is not None and left[0] < 15
            self._stood = Stood(pause.standstill, names, pause.looks, pause.length, pause.deserved_a_notice, near, now)

    def _on_pause(self) -> None:
        pause, last = self._pause, self._office.last(Judge)
        if pause is None or pause.standstill is None:
            self._office.drop_question()
            return
        if last and self._office.age_of(last) < pause.length:
            return  # it has its verdict
        if verdict := pause.verdict():
            if self._office.has_answers(self._members, _ANSWER_PATIENCE):
                self._judge(verdict, holder(pause.standstill, self._members), self._allowed("everything"))
            return
        self._office.drop_question()
        if pause.notice_due():
            pause.give_notice()
        pause.warn_if_group_times_out()

    def _on_failure(self, troubled: list[Member]) -> None:
        first = min(troubled, key=lambda member: (_trouble(member).grade, _time(member)))
        older_than, scope = self._what_to_stop(min(map(_time, troubled)))
        if verdict := max(_trouble(member).verdict for member in troubled):
            last = self._office.last(Judge)
            has_newcomer = self._addressed and any(m.present and m.name not in self._addressed for m in self._members)
            if has_newcomer or _SCOPES.index(scope) > _SCOPES.index(last.stop if last else "nothing"):
                self._office.order(Judge(verdict=verdict, stop=scope, older_than=older_than))
            return
        if scope == "nothing" and all(_trouble(member).minor for member in troubled):
            self._on_pause()
            return
        cancelled = [time.time() - m.status.cancelled + m.clock_ahead for m in self._members if m.status.cancelled_by]
        patience = _OWN_FAILURE_PATIENCE if _trouble(first).grade == OWN else _ANSWER_PATIENCE
        if self._office.has_answers(self._members, patience) and min(cancelled, default=99) > _SIGNAL_SPREAD_SECONDS:
            self._judge_failure(first, scope, older_than)

    def _judge_failure(self, first: Member, scope: Scope, older_than: float) -> None:
        if (timed_out := self._time_out_of(first)) and self._stood:
            commission_earlier(self._office, self._members, self._stood, timed_out, scope, older_than)
        elif first.status.incident:
            self._office.adopt(first.summary.host, first.status.incident, scope)
        else:
            signals = [m.status.cancelled - m.clock_ahead for m in self._members if m.status.cancelled_by]
            came_first = all(_time(first) < moment - 0.5 for moment in signals)
            self._judge("failure", first, scope, older_than, despite_signals=came_first)

    def _time_out_of(self, first: Member) -> str | None:
        """The rank that gives up first is one that waited. Who it waited for is known from before it did."""
        stood, trouble = self._stood, _trouble(first)
        if stood is None or trouble.grade == OWN or any(member.lost for member in self._members):
            return None
        is_recent = time.monotonic() - stood.at < TIME_OUT_TO_FAILURE_SECONDS
        calls = (own[0] for own in stood.standstill.calls.values() if own[0].process.rank == trouble.rank)
        if is_recent and (trouble.timed_out or stood.near_time_out) and (call := next(calls, None)):
            return f"{'the launcher' if trouble.rank is None else f'rank {trouble.rank}'} gave up waiting in {call}"
        return None

    def _what_to_stop(self, failed_at: float) -> tuple[float, Scope]:
        """After a failure, nothing is stopped while anyone works or a launcher could start anew."""
        pause, members = self._pause, self._members
        standstill = pause.standstill if pause else None
        if pause is None or standstill is None or standstill.working or standstill.excuse:
            return 0, "nothing"
        if pause.idle_for < STUCK_SECONDS or pause.unwatched:
            return 0, "nothing"
        may_form_anew = any(member.summary.elastic for member in members) or any(
            process.restartable for process in standstill.look.processes
        )
        is_final = not may_form_anew and any(member.lost or member.status.exit_status for member in members)
        waiting = [own[0].process for own in standstill.calls.values()]
        if any(process.rank is not None and (is_final or process.started_at < failed_at) for process in waiting):
            return 0 if is_final else time.time() - failed_at, self._allowed("ranks")
        last = self._office.last(Judge)
        is_left_over = is_final and (bool(waiting) or (last is not None and last.stop == "ranks"))
        if is_left_over or pause.verdict():
            return 0, self._allowed("everything")
        lingers = any(
            isinstance(each := s.process, RemoteProcess) and each.subject.failure for s in standstill.subjects
        )
        return 0, self._allowed("failed_ranks" if lingers else "nothing")

    def _allowed(self, scope: Scope) -> Scope:
        return "nothing" if any(member.status.warn_only for member in self._members) else scope

    def _on_cancellation(self, troubled: list[Member]) -> None:
        """Whoever ends a job that has failed or stands still wants to know why it did."""
        present = [member for member in self._members if member.present]
        moment = min(member.status.cancelled - member.clock_ahead for member in present)
        earlier = [m for m in troubled if not (_trouble(m).verdict or _trouble(m).minor) and _time(m) < moment - 0.5]
        last, stood = self._office.last(Judge), self._stood
        is_untold = not (last and stood and self._office.age_of(last) < stood.length)
        if earlier:
            first = min(earlier, key=lambda member: (_trouble(member).grade, _time(member)))
            self._judge("failure", first, "nothing", despite_signals=True)
        elif stood and stood.was_stuck and is_untold and time.monotonic() - stood.at < _ANSWER_PATIENCE:
            commission_earlier(self._office, self._members, stood, None, "nothing", 0)
        reason = self._office.why_ending(warned=present[0].status.cancelled_by != "SIGTERM")
        self._office.order(Cancelled(speaker=present[0].name, reason=reason))

    def _conclude(self, troubled: list[Member]) -> None:
        members, office = self._members, self._office
        untold = troubled and not any(_trouble(member).verdict for member in troubled) and not office.last(Cancelled)
        failed = any(member.status.exit_status or member.lost for member in members)
        restarts = all(member.status.restarts for member in members if member.present)
        # A quick task must not close the job before a slow one has joined. Only a short job ever waits for that.
        waiting_since = self._began if failed or restarts else self._run_began
        is_early = is_anyone_missing(members) and time.monotonic() - waiting_since < _LATECOMER_SECONDS
        is_settled = not ((failed and untold) or is_early or office.awaits_verdict)
        if is_settled and (speaker := next((member for member in members if member.present), None)):
            office.order(Ended(speaker=speaker.name, failed=failed, may_restart=failed and restarts))
            self._stood = None

    def _judge(
        self,
        occasion: Occasion,
        wanted: Member | None,
        stop: Scope,
        older_than: float = 0,
        *,
        despite_signals: bool = False,
    ) -> None:
        nodes, order = (
            nodes_of(self._members, self._placement),
            Judge(occasion=occasion, stop=stop, older_than=older_than),
        )
        for node in nodes.members if despite_signals else ():
            node.cancelled_by = None
        if pause := self._pause:
            order.stalled_for, order.idle_for, order.last_work = pause.length, pause.idle_for, pause.last_work
        commission(self._office, self._members, wanted, nodes, order)

    def _replace_silent_speaker(self) -> None:
        order = self._office.awaits_verdict
        present = {member.name: member for member in self._members if member.present}
        if order and present and order.speaker not in present:
            self._judge(order.occasion, None, order.stop, order.older_than)


def _trouble(member: Member) -> Trouble:
    assert member.status.trouble
    return member.status.trouble


def _time(member: Member) -> float:
    return _trouble(member).time - member.clock_ahead
