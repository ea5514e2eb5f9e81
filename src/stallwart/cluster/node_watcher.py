"""Watches one node of a job. While the nodes are in touch, it judges nothing by itself, and follows the leader."""

import time

from msgspec import structs

from stallwart.cluster import speaking
from stallwart.cluster.contact import MEETING_SECONDS, Contact
from stallwart.cluster.link import Delivery, Link
from stallwart.cluster.membership import Membership
from stallwart.cluster.messages import Cancelled, Ended, Judge
from stallwart.cluster.node_status import NodeStatus
from stallwart.diagnose.job.failures import failure_of, principal_failures
from stallwart.diagnose.job.standstill import Standstill, analyse
from stallwart.evidence.job import Look
from stallwart.recover.teardown import GRACE_SECONDS
from stallwart.watch.aftermath import RECOVERED_SECONDS, Aftermath
from stallwart.watch.job import Job
from stallwart.watch.scribe import Memory
from stallwart.watch.stall import Stall
from stallwart.watch.watcher import Watcher

_POLL_SECONDS = 0.05
_LINGER_SECONDS = 10.0
"""Long enough to learn that the others stand still, perhaps because this node has finished."""
_VERDICT_SECONDS = 90.0


class NodeWatcher(Watcher):
    def __init__(self, job: Job, memory: Memory, membership: Membership, link: Link) -> None:
        super().__init__(job, memory)
        self.membership, self.link = membership, link
        job.voice.machine = membership.placement.host if membership.placement.first_on_host else None
        self.ending: Ended | None = None
        self.ended_in_company = False
        self._status = NodeStatus(job, membership, link)
        self._awaited: set[int] = set()
        """The verdicts that another node is to give."""
        self._verdict: tuple[int, float] = 0, 0.0
        """The latest, and when it was asked for."""
        self._all_cancelled = False
        self._contact = Contact(link, membership.ties, job.voice.say)

    @property
    def _is_apart(self) -> bool:
        kind = self.membership.ties.kind
        return kind == "independent" or (kind == "unknown" and self.link.bulletin.complete)

    @property
    def in_company(self) -> bool:
        bulletin, ties = self.link.bulletin, self.membership.ties
        has_peers = bulletin.members > 1 or ((self.membership.placement.tasks or 0) > 1 and not ties.has_group)
        has_orders = bool(self.link.inbox or self._awaited)  # one that was frozen may find everyone gone
        return (has_orders or (bulletin.coupled and has_peers)) and not self._is_apart and self.link.problem is None

    @property
    def is_cut_off(self) -> bool:
        return self.link.bulletin.members > 1 and self.membership.ties.kind == "coupled" and bool(self.link.problem)

    @property
    def job_failed(self) -> bool:
        return self.ending is not None and self.ending.failed

    def watch(self) -> None:
        try:
            super().watch()
            if self.job.given_up.is_set() and self.in_company:
                self._status.show_glance()
                self._see_it_through(self.job.child.status or 1)
        finally:
            if self._status.exit_status is None:
                self._end_alone()

    def _end_alone(self) -> None:
        child, incidents = self.job.child, self.scribe.incidents
        status = 1 if self.stopped_the_job else child.status
        incident = speaking.abridged(incidents[-1]) if incidents and status else None
        self.link.update(lambda old: structs.replace(old, exit_status=status, incident=incident, aloof=True))

    def _tick(self) -> None:
        super()._tick()
        self._exchange()

    def _exchange(self) -> None:
        link, status = self.link, self._status
        if link.bulletin.ask > status.answered and self.in_company:
            status.answered = link.bulletin.ask
            self._look_closely()
        while link.inbox and not self.ending:
            self._obey(delivery := link.inbox.popleft())
            self.membership.obeyed = delivery.number
        for number in sorted(self._awaited & link.verdicts.keys()):
            self._adopt(number)
        while link.notices:
            self.job.voice.say(link.notices.popleft())
        self._contact.say_what_has_changed()
        if not self._is_apart:
            status.note_failure(self._aftermath, self._covering_verdict())
        status.publish(self._stall.standstill if self._stall else None, self.cancelled_by)

    def _covering_verdict(self) -> int:
        number, asked_at = self._verdict
        failure = self._aftermath.failure if self._aftermath else None
        has_recovered = self.job.pace.last_progress > asked_at + RECOVERED_SECONDS
        is_new = failure and failure.process.started_at > time.time() - (time.monotonic() - asked_at)
        if failure is None or (self._status.trouble and self._status.trouble.verdict == number):
            return number
        return 0 if has_recovered or (is_new and failure.process.restartable) else number

    def _act_on(self, stall: Stall) -> None:
        standstill = stall.standstill
        assert standstill
        if not self.in_company:
            super()._act_on(stall)
        elif failures := principal_failures(standstill.look):
            self._open(failures[0])
        if not self._is_apart and self.link.bulletin.coupled:
            self._show(stall, standstill)

    def _show(self, stall: Stall, standstill: Standstill) -> None:
        aftermath = self._aftermath
        if aftermath and standstill.working and aftermath.may_stop(standstill, 0, stall.hang_timeout):
            standstill = analyse(standstill.look)  # only the failed rank is busy, and it has had its time
            for worker, _ in standstill.workers:
                worker.work = worker.light_work = worker.side_work = None
            standstill.workers = []
        self._status.show(standstill, is_pause=True)

    def _look_closely(self) -> None:
        if self._status.exit_status is not None:
            return
        if (stall := self._stall) and stall.standstill:
            stall.look(closely=True)
            self._show(stall, stall.standstill)
        else:
            self._status.show_glance()
        self._follow_failures()

    def _leave_behind(self, aftermath: Aftermath, look: Look) -> None:
        trouble = self._status.trouble
        if not self.in_company and not (trouble and trouble.verdict):
            super()._leave_behind(aftermath, look)
        elif (trouble and (trouble.verdict or trouble.minor)) or aftermath.age > _VERDICT_SECONDS:
            self.job.observer.settle(aftermath.failure.time)
            self._aftermath = self._status.trouble = None

    def _obey(self, delivery: Delivery) -> None:
        order, membership = delivery.order, self.membership
        if self._is_apart:
            return
        if isinstance(order, Judge):
            self._obey_judge(order, delivery)
        elif isinstance(order, Cancelled):
            self._all_cancelled = membership.asked_slurm = True
            membership.stopped_by, membership.has_last_word = order.reason, order.speaker == self.link.name
        elif isinstance(order, Ended):
            self.ending = order
            membership.has_last_word = (
                membership.has_last_word if self._all_cancelled else order.speaker == self.link.name
            )

    def _obey_judge(self, order: Judge, delivery: Delivery) -> None:
        if order.verdict != self._verdict[0]:
            self._verdict = order.verdict, time.monotonic()
            self._awaited.add(order.verdict)
            self.membership.has_last_word = False
        case, host = None, self.membership.placement.host
        if (dossier := delivery.dossier) and order.verdict in self._awaited:
            look = self._failure_look() if order.occasion == "failure" else self._status.look_from(dossier.looked)
            is_to_be_stopped = (
                order.stop == "everything" and order.occasion != "failure" and not dossier.nodes.timed_out
            )
            if is_to_be_stopped and not self.job.settings.warn_only and (stall := self._stall) and stall.standstill:
                stall.take_last_look(keep_idle=order.occasion == "stall")
                look = stall.standstill.look
            detected_at = self._aftermath.detected_at if self._aftermath and order.occasion == "failure" else None
            case = speaking.diagnose_job(self.scribe, order, look, dossier.nodes, host, detected_at)
        if order.stop != "nothing" and not self.job.settings.warn_only:
            if order.stop != "failed_ranks" and (case or (order.speaker is None and self.link.leads)):
                headline = f"{case.incident.headline}. Stopping" if case else "The job cannot go on; stopping"
                self.job.voice.say(f"{headline} it on every node.")
            self._stop(order)
        if case:
            self.scribe.tell(case)
            verdict = speaking.verdict_of(case, host)
            self.link.pronounce(order.verdict, verdict)
            self._awaited.discard(order.verdict)
            self.membership.hosts_at_fault += verdict.hosts_at_fault
            self.membership.has_last_word = True
            if self.job.settings.warn_only and self._status.exit_status is None:
                self.job.voice.say("the job is left running (--warn-only)")

    def _failure_look(self) -> Look:
        if self._status.exit_status is not None and self._status.look:
            return self._status.look
        stood = self._stall.standstill if self._stall else None
        return stood.look if stood and principal_failures(stood.look) else self.job.observer.look()

    def _stop(self, order: Judge) -> None:
        if self._status.exit_status is not None:
            if self._status.exit_status and order.occasion != "failure":
                self._ended_by_us_at = time.monotonic()  # its ranks were quicker to follow those of another node
        elif order.stop == "everything":
            self._end_everything()
        else:
            born_before = time.time() - order.older_than
            ranks = [each for each in self.job.observer.glance().processes if each.rank is not None and not each.ending]
            old = [each for each in ranks if each.started_at < born_before]
            if doomed := [each for each in old if order.stop == "ranks" or failure_of(each)]:
                self._end_ranks(self._aftermath, doomed)

    def _adopt(self, number: int) -> None:
        self._awaited.discard(number)
        verdict = self.link.verdicts[number]
        self.membership.hosts_at_fault += verdict.hosts_at_fault
        self.scribe.adopt(speaking.case_of(verdict))
        if not self.membership.placement.merged_output:
            where = f", and saved in {verdict.folder}" if verdict.folder else ""
            self.job.voice.say(f"the job's diagnosis is printed on {verdict.host}{where}")

    def _conclude(self) -> None:
        self._take_last_news()
        job, status = self.job, self.job.child.status
        assert status is not None
        failed = status != 0 or self.stopped_the_job
        look = job.observer.look() if self._aftermath and job.tree.alive() else job.observer.glance()
        self._wait_to_meet()
        if self.link.bulletin.coupled and not self._is_apart:
            self._status.show(analyse(look), is_pause=False)
        if self.in_company:
            if failed or self.cancelled_by:
                self._end_leftovers(grace=GRACE_SECONDS if self.cancelled_by else 0.3)
            if self._see_it_through(status or int(failed)):
                return
        else:
            self._status.publish(None, self.cancelled_by)  # others may come to count this node after it has gone
        if not (self._verdict[0] and self.scribe.incidents):
            self._contact.say_what_has_changed()
            self._say_last_words()

    def _wait_to_meet(self) -> None:
        """A job may end at once, before its supervisors have found each other."""
        link, expects_peers = self.link, self.membership.placement.distributed
        while expects_peers and link.age < MEETING_SECONDS and not (self.cancelled_by or link.problem):
            self._status.publish(None, None)
            if self.in_company or self._is_apart or (link.bulletin.coupled and self.membership.ties.has_group):
                return
            time.sleep(_POLL_SECONDS)

    def _see_it_through(self, status: int) -> bool:
        """Stay for the verdict, and for the others to end. Say whether all that concerns this node has been said."""
        self._status.exit_status, self.ended_in_company, began = status, True, time.monotonic()
        while not (self.ending and not self._awaited) and self.in_company and not self.blinded.is_set():
            self._exchange()
            trouble = self._status.trouble
            is_open = self._awaited or (trouble and not (trouble.verdict or trouble.minor or self._all_cancelled))
            began = time.monotonic() if self.link.bulletin.idle and not self.cancelled_by else began
            waited = time.monotonic() - max(began, self._verdict[1])
            may_restart = self.job.settings.max_restarts and not self.cancelled_by
            if waited > (_VERDICT_SECONDS if is_open else _LINGER_SECONDS) and not may_restart:
                break
            time.sleep(_POLL_SECONDS)
        return bool(self._all_cancelled or self.scribe.incidents or not status)
