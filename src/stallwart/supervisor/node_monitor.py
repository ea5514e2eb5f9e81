"""Watches one node of a job. While the nodes are in touch, it judges nothing by itself, and follows the leader."""

import time
from pathlib import Path

from msgspec import structs

from stallwart.analysis.failures import failure_of, principal_failures
from stallwart.analysis.wait_graph import WaitGraph, analyse
from stallwart.cluster.client import ClusterClient, Delivery
from stallwart.cluster.exclusion import hosts_at_fault
from stallwart.cluster.messages import DiagnoseCommand, JobCancelled, JobEnded, SharedDiagnosis
from stallwart.cluster.session import ClusterSession
from stallwart.diagnosis import Incident, Party
from stallwart.evidence.job import JobSnapshot
from stallwart.evidence.nodes import JobNodes
from stallwart.policy.failure import RECOVERED_SECONDS, PendingFailure
from stallwart.supervisor.incidents import IncidentRecord, IncidentReporter, RunState
from stallwart.supervisor.job import Job
from stallwart.supervisor.monitor import JobMonitor
from stallwart.supervisor.node_status import RENDEZVOUS_SECONDS, ConnectionNotices, StatusPublisher
from stallwart.supervisor.sampler import PauseSampler
from stallwart.supervisor.teardown import GRACE_SECONDS
from stallwart.util.text import name_ranks, shorten

_POLL_SECONDS = 0.05
_LINGER_SECONDS = 10.0
"""Long enough to learn that the others stand still, perhaps because this node has finished."""
_VERDICT_SECONDS = 90.0
_MOST_RANKS = 64
_MOST_PARTIES = 16


class NodeMonitor(JobMonitor):
    def __init__(self, job: Job, memory: RunState, session: ClusterSession, client: ClusterClient) -> None:
        super().__init__(job, memory)
        self.session, self.client = session, client
        job.console.machine = session.placement.host if session.placement.first_on_host else None
        self.ending: JobEnded | None = None
        self.ended_in_company = False
        self._status = StatusPublisher(job, session, client)
        self._awaited: set[int] = set()
        """The verdicts that another node is to give."""
        self._verdict: tuple[int, float] = 0, 0.0
        """The latest, and when it was asked for."""
        self._all_cancelled = False
        self._contact = ConnectionNotices(client, session.ties, job.console.say)

    @property
    def _is_apart(self) -> bool:
        kind = self.session.ties.kind
        return kind == "independent" or (kind == "unknown" and self.client.state.complete)

    @property
    def in_company(self) -> bool:
        state, ties = self.client.state, self.session.ties
        has_peers = state.members > 1 or ((self.session.placement.tasks or 0) > 1 and not ties.has_group)
        has_orders = bool(self.client.inbox or self._awaited)  # one that was frozen may find everyone gone
        return (has_orders or (state.coupled and has_peers)) and not self._is_apart and self.client.problem is None

    @property
    def is_cut_off(self) -> bool:
        return self.client.state.members > 1 and self.session.ties.kind == "coupled" and bool(self.client.problem)

    @property
    def job_failed(self) -> bool:
        return self.ending is not None and self.ending.failed

    def watch(self) -> None:
        try:
            super().watch()
            if self.job.given_up.is_set() and self.in_company:
                self._status.show_quick_snapshot()
                self._see_it_through(self.job.child.status or 1)
        finally:
            if self._status.exit_status is None:
                self._end_alone()

    def _end_alone(self) -> None:
        child, incidents = self.job.child, self.reporter.incidents
        status = 1 if self.stopped_the_job else child.status
        incident = abridged(incidents[-1]) if incidents and status else None
        self.client.update(lambda old: structs.replace(old, exit_status=status, incident=incident, aloof=True))

    def _tick(self) -> None:
        super()._tick()
        self._exchange()

    def _exchange(self) -> None:
        client, status = self.client, self._status
        if client.state.ask > status.answered and self.in_company:
            status.answered = client.state.ask
            self._snapshot_closely()
        while client.inbox and not self.ending:
            self._obey(delivery := client.inbox.popleft())
            self.session.obeyed = delivery.number
        for number in sorted(self._awaited & client.verdicts.keys()):
            self._adopt(number)
        while client.notices:
            self.job.console.say(client.notices.popleft())
        self._contact.say_what_has_changed()
        if not self._is_apart:
            status.note_failure(self._pending, self._covering_verdict())
        status.publish(self._stall.graph if self._stall else None, self.cancelled_by)

    def _covering_verdict(self) -> int:
        number, asked_at = self._verdict
        failure = self._pending.failure if self._pending else None
        has_recovered = self.job.progress.last_progress > asked_at + RECOVERED_SECONDS
        is_new = failure and failure.process.started_at > time.time() - (time.monotonic() - asked_at)
        if failure is None or (self._status.trouble and self._status.trouble.verdict == number):
            return number
        return 0 if has_recovered or (is_new and failure.process.restartable) else number

    def _act_on(self, stall: PauseSampler) -> None:
        graph = stall.graph
        assert graph
        if not self.in_company:
            super()._act_on(stall)
        elif failures := principal_failures(graph.snapshot):
            self._open(failures[0])
        if not self._is_apart and self.client.state.coupled:
            self._show(stall, graph)

    def _show(self, stall: PauseSampler, graph: WaitGraph) -> None:
        pending = self._pending
        if pending and graph.working and pending.may_stop(graph, 0, stall.hang_timeout):
            graph = analyse(graph.snapshot)  # only the failed rank is busy, and it has had its time
            for worker, _ in graph.workers:
                worker.work = worker.light_work = worker.side_work = None
            graph.workers = []
        self._status.show(graph, is_pause=True)

    def _snapshot_closely(self) -> None:
        if self._status.exit_status is not None:
            return
        if (stall := self._stall) and stall.graph:
            stall.snapshot(closely=True)
            self._show(stall, stall.graph)
        else:
            self._status.show_quick_snapshot()
        self._follow_failures()

    def _leave_behind(self, pending: PendingFailure, snapshot: JobSnapshot) -> None:
        trouble = self._status.trouble
        if not self.in_company and not (trouble and trouble.verdict):
            super()._leave_behind(pending, snapshot)
        elif (trouble and (trouble.verdict or trouble.minor)) or pending.age > _VERDICT_SECONDS:
            self.job.observer.settle(pending.failure.time)
            self._pending = self._status.trouble = None

    def _obey(self, delivery: Delivery) -> None:
        command, session = delivery.command, self.session
        if self._is_apart:
            return
        if isinstance(command, DiagnoseCommand):
            self._obey_judge(command, delivery)
        elif isinstance(command, JobCancelled):
            self._all_cancelled = session.asked_slurm = True
            session.stopped_by, session.has_last_word = command.reason, command.speaker == self.client.name
        elif isinstance(command, JobEnded):
            self.ending = command
            session.has_last_word = (
                session.has_last_word if self._all_cancelled else command.speaker == self.client.name
            )

    def _obey_judge(self, command: DiagnoseCommand, delivery: Delivery) -> None:
        if command.verdict != self._verdict[0]:
            self._verdict = command.verdict, time.monotonic()
            self._awaited.add(command.verdict)
            self.session.has_last_word = False
        case, host = None, self.session.placement.host
        if (evidence := delivery.evidence) and command.verdict in self._awaited:
            snapshot = (
                self._failure_snapshot()
                if command.occasion == "failure"
                else self._status.snapshot_from(evidence.looked)
            )
            is_to_be_stopped = (
                command.stop == "everything" and command.occasion != "failure" and not evidence.nodes.timed_out
            )
            if is_to_be_stopped and not self.job.settings.warn_only and (stall := self._stall) and stall.graph:
                stall.take_last_snapshot(keep_idle=command.occasion == "stall")
                snapshot = stall.graph.snapshot
            detected_at = self._pending.detected_at if self._pending and command.occasion == "failure" else None
            case = diagnose_job(self.reporter, command, snapshot, evidence.nodes, host, detected_at)
        if command.stop != "nothing" and not self.job.settings.warn_only:
            if command.stop != "failed_ranks" and (case or (command.speaker is None and self.client.leads)):
                headline = f"{case.incident.headline}. Stopping" if case else "The job cannot go on; stopping"
                self.job.console.say(f"{headline} it on every node.")
            self._stop(command)
        if case:
            self.reporter.tell(case)
            verdict = shared_diagnosis(case, host)
            self.client.share_diagnosis(command.verdict, verdict)
            self._awaited.discard(command.verdict)
            self.session.hosts_at_fault += verdict.hosts_at_fault
            self.session.has_last_word = True
            if self.job.settings.warn_only and self._status.exit_status is None:
                self.job.console.say("the job is left running (--warn-only)")

    def _failure_snapshot(self) -> JobSnapshot:
        if self._status.exit_status is not None and self._status.snapshot:
            return self._status.snapshot
        earlier = self._stall.graph if self._stall else None
        return earlier.snapshot if earlier and principal_failures(earlier.snapshot) else self.job.observer.snapshot()

    def _stop(self, command: DiagnoseCommand) -> None:
        if self._status.exit_status is not None:
            if self._status.exit_status and command.occasion != "failure":
                self._ended_by_us_at = time.monotonic()  # its ranks were quicker to follow those of another node
        elif command.stop == "everything":
            self._end_everything()
        else:
            born_before = time.time() - command.older_than
            ranks = [
                each
                for each in self.job.observer.quick_snapshot().processes
                if each.rank is not None and not each.ending
            ]
            old = [each for each in ranks if each.started_at < born_before]
            if doomed := [each for each in old if command.stop == "ranks" or failure_of(each)]:
                self._end_ranks(self._pending, doomed)

    def _adopt(self, number: int) -> None:
        self._awaited.discard(number)
        verdict = self.client.verdicts[number]
        self.session.hosts_at_fault += verdict.hosts_at_fault
        self.reporter.adopt(record_of(verdict))
        if not self.session.placement.merged_output:
            where = f", and saved in {verdict.folder}" if verdict.folder else ""
            self.job.console.say(f"the job's diagnosis is printed on {verdict.host}{where}")

    def _conclude(self) -> None:
        self._take_last_news()
        job, status = self.job, self.job.child.status
        assert status is not None
        failed = status != 0 or self.stopped_the_job
        snapshot = job.observer.snapshot() if self._pending and job.tree.alive() else job.observer.quick_snapshot()
        self._wait_to_meet()
        if self.client.state.coupled and not self._is_apart:
            self._status.show(analyse(snapshot), is_pause=False)
        if self.in_company:
            if failed or self.cancelled_by:
                self._end_leftovers(grace=GRACE_SECONDS if self.cancelled_by else 0.3)
            if self._see_it_through(status or int(failed)):
                return
        else:
            self._status.publish(None, self.cancelled_by)  # others may come to count this node after it has gone
        if not (self._verdict[0] and self.reporter.incidents):
            self._contact.say_what_has_changed()
            self._say_last_words()

    def _wait_to_meet(self) -> None:
        """A job may end at once, before its supervisors have found each other."""
        client, expects_peers = self.client, self.session.placement.distributed
        while expects_peers and client.age < RENDEZVOUS_SECONDS and not (self.cancelled_by or client.problem):
            self._status.publish(None, None)
            if self.in_company or self._is_apart or (client.state.coupled and self.session.ties.has_group):
                return
            time.sleep(_POLL_SECONDS)

    def _see_it_through(self, status: int) -> bool:
        """Stay for the verdict, and for the others to end. Say whether all that concerns this node has been said."""
        self._status.exit_status, self.ended_in_company, began = status, True, time.monotonic()
        while not (self.ending and not self._awaited) and self.in_company and not self.blinded.is_set():
            self._exchange()
            trouble = self._status.trouble
            is_open = self._awaited or (trouble and not (trouble.verdict or trouble.minor or self._all_cancelled))
            began = time.monotonic() if self.client.state.idle and not self.cancelled_by else began
            waited = time.monotonic() - max(began, self._verdict[1])
            may_restart = self.job.settings.max_restarts and not self.cancelled_by
            if waited > (_VERDICT_SECONDS if is_open else _LINGER_SECONDS) and not may_restart:
                break
            time.sleep(_POLL_SECONDS)
        return bool(self._all_cancelled or self.reporter.incidents or not status)


def diagnose_job(
    reporter: IncidentReporter,
    command: DiagnoseCommand,
    snapshot: JobSnapshot,
    nodes: JobNodes,
    host: str,
    detected_at: float | None,
) -> IncidentRecord:
    evidence = reporter.evidence(snapshot, command.occasion, command.stalled_for)
    evidence.host, evidence.nodes = host, seen_from_here(nodes)
    evidence.idle_for, evidence.last_work = command.idle_for, command.last_work
    return reporter.case(evidence, detected_at or time.time())


def seen_from_here(nodes: JobNodes) -> JobNodes:
    """The times become this node's, and its own look takes the place of its sight."""
    own_lead = next((node.clock_ahead for node in nodes.members if node.here), 0)
    for node in nodes.members:
        node.clock_ahead -= own_lead
        if node.here and node.sight:
            node.sight = structs.replace(node.sight, subjects=[], stacks=[], records=[])
    return nodes


def shared_diagnosis(case: IncidentRecord, host: str) -> SharedDiagnosis:
    nodes = case.evidence.job.nodes if case.evidence.job else None
    return SharedDiagnosis(
        host=host,
        incident=abridged(case.incident),
        folder=str(case.folder.absolute()) if case.folder else None,
        hosts_at_fault=hosts_at_fault(case.incident, nodes),
    )


def abridged(incident: Incident) -> Incident:
    """Every node reads it, so it must not grow with the job. The saved incident has all."""
    return structs.replace(incident, parties=[_abridged(party) for party in incident.parties[:_MOST_PARTIES]])


def _abridged(party: Party) -> Party:
    if len(party.pids) <= _MOST_RANKS >= len(party.ranks):
        return party
    return structs.replace(party, ranks=[], pids=[], name=party.name or shorten(name_ranks(party.ranks), 200))


def record_of(verdict: SharedDiagnosis) -> IncidentRecord:
    from stallwart.evidence.bundle import Evidence

    folder = Path(verdict.folder) if verdict.folder else None
    return IncidentRecord(verdict.incident, Evidence(), b"", told=True, folder=folder, spoken_here=False)
