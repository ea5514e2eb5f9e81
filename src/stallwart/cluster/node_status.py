"""Keeps what this node tells the others up to date."""

import collections
import signal
import time

from msgspec import structs

from stallwart.cluster.link import Link
from stallwart.cluster.membership import Membership
from stallwart.cluster.messages import ABORTED, CONSEQUENCE, OWN, Status, Trouble, encode
from stallwart.cluster.pulse import Tempo
from stallwart.cluster.sight import sight_of
from stallwart.diagnose.job.failures import may_be_tolerated
from stallwart.diagnose.job.standstill import Standstill, analyse
from stallwart.evidence.job import Look
from stallwart.watch.aftermath import Aftermath, is_worth_telling
from stallwart.watch.job import Job

_URGENT_SECONDS = 12.0
_TIES_SECONDS = 1.0
_KILLED_BY_WARNING_SECONDS = 3.0


class NodeStatus:
    def __init__(self, job: Job, membership: Membership, link: Link) -> None:
        self._job, self._membership, self._link = job, membership, link
        self.answered = 0
        self.exit_status: int | None = None
        self.trouble: Trouble | None = None
        self.look: Look | None = None
        self.undisturbed: collections.deque[Look] = collections.deque(maxlen=4)
        """The last looks from before any failure or signal."""
        self._sight: bytes | None = None
        self._paused_since: float | None = None
        self._worked_at = self._ties_checked_at = 0.0
        self._steps = 0
        self._judged: tuple[Aftermath | None, int] = None, -1

    def show(self, standstill: Standstill, *, is_pause: bool) -> None:
        job, look = self._job, standstill.look
        wiring = self._membership.wires.read(each.process.pid for each in standstill.subjects)
        self.look, self._sight = look, encode(sight_of(standstill, job.telemetry.gpus, wiring))
        self._paused_since = job.pace.last_progress if is_pause else None
        # Work beside a rank that is in a collective counts only if no rank elsewhere is late, which the leader knows.
        if standstill.excuse or any(each.process.pid not in standstill.calls for each, _ in standstill.workers):
            self._worked_at = time.monotonic()
        if is_pause and not (self.trouble or job.child.cancellation):
            self.undisturbed.append(look)

    def show_glance(self) -> None:
        self.show(analyse(self._job.observer.glance()), is_pause=False)

    def look_from(self, moment: float | None) -> Look:
        """Return the look that the leader went by or, if that is gone, the nearest."""
        looks = [*self.undisturbed, self.look or self._job.observer.glance()]
        return min(looks, key=lambda look: abs(look.time - (moment or time.time())))

    def note_failure(self, aftermath: Aftermath | None, verdict: int) -> None:
        if aftermath is None:
            self.trouble = None
        elif self.trouble is None or self._judged != (aftermath, self._job.tree.news):
            self._judged = aftermath, self._job.tree.news
            self.trouble = self._judge(aftermath)
        if self.trouble:
            minor = self.trouble.minor and not self.exit_status
            self.trouble = structs.replace(self.trouble, verdict=verdict, minor=minor)

    def _judge(self, aftermath: Aftermath) -> Trouble:
        from stallwart.diagnose.job.order import first_failure
        from stallwart.watch.incidents import knowledge_for_a_job

        look = self._job.observer.glance()
        failure = first_failure(look, knowledge_for_a_job()[0]) or aftermath.failure
        is_vague = failure.kind != "error" and failure.status in (-signal.SIGABRT, -signal.SIGTERM, -signal.SIGINT)
        return Trouble(
            time=failure.time,
            grade=ABORTED if is_vague else CONSEQUENCE if failure.secondary else OWN,
            rank=failure.process.rank,
            timed_out=failure.reading is not None and failure.reading.symptom == "comm_timeout",
            minor=not is_worth_telling(failure) or may_be_tolerated(failure, look),
        )

    def publish(self, standstill: Standstill | None, cancelled_by: signal.Signals | None) -> None:
        job, ties, now = self._job, self._membership.ties, time.monotonic()
        if now - self._ties_checked_at >= _TIES_SECONDS or not (ties.ranks or self.trouble is None):
            self._check_ties(standstill)
        progress_at = job.pace.last_progress  # another thread moves it
        is_paused = self._paused_since == progress_at
        if self._paused_since is not None and not is_paused and self.exit_status is None:
            self.look = self._sight = self._paused_since = None
        cancellation = job.child.cancellation if cancelled_by else self._fatal_warning()
        status = Status(
            ties=ties.kind,
            ranks=ties.ranks,
            world_size=ties.world_size,
            steps=self._steps,
            progress_at=progress_at,
            worked_at=max(self._worked_at, progress_at) if is_paused else progress_at,
            hang_timeout=job.hang_timeout,
            step_seconds=job.pace.step_seconds,
            warn_only=job.settings.warn_only,
            restarts=bool(job.settings.max_restarts),
            paused=is_paused,
            looked=self.look.time if self.look else None,
            answered=self.answered,
            obeyed=self._membership.obeyed,
            trouble=self.trouble,
            cancelled_by=cancellation[0].name if cancellation else None,
            cancelled=round(time.time() - now + cancellation[1], 1) if cancellation else 0,
            exit_status=self.exit_status,
        )
        self._link.publish(status, self._sight, self._tempo(status, now - progress_at))

    def _check_ties(self, standstill: Standstill | None) -> None:
        self._ties_checked_at = time.monotonic()
        look, members = self._job.observer.glance(), self._job.tree.everyone()
        has_group = any(each.report and each.report.identity.rank is not None for each in members if not each.settled)
        self._membership.ties.update(look, standstill, has_group=has_group)
        self._steps = max((process.steps for process in look.processes), default=0)

    def _fatal_warning(self) -> tuple[signal.Signals, float] | None:
        """A scheduler's warning ends a job that has no handler for it."""
        warning, trouble = self._job.child.warning, self.trouble
        if warning is None or trouble is None:
            return None
        after = (time.monotonic() - warning[1]) - (time.time() - trouble.time)
        return warning if abs(after) < _KILLED_BY_WARNING_SECONDS else None

    def _tempo(self, status: Status, paused_for: float) -> Tempo:
        if status.ties == "independent" and self._link.bulletin.job:
            return "healthy"
        has_halted = status.paused or status.exit_status is not None
        is_new = self._link.bulletin.job is None or (has_halted and paused_for < _URGENT_SECONDS)
        if is_new or status.cancelled_by or (status.trouble and not status.trouble.verdict):
            return "urgent"
        return "paused" if has_halted or status.trouble else "healthy"
