"""Runs the policy for the whole job, and turns its decisions into commands for the nodes."""

import time
from collections.abc import Callable
from typing import get_args

from stallwart.analysis.remote import RemoteProcess
from stallwart.analysis.wait_graph import UNSEEN_RANKS, WaitGraph, analyse
from stallwart.callbacks import Run
from stallwart.cluster.commands import CommandLog, EarlierState, commission, commission_earlier, holder
from stallwart.cluster.members import Member
from stallwart.cluster.messages import OWN, DiagnoseCommand, JobCancelled, JobEnded, NodeFailure, RestartDecision, Scope
from stallwart.diagnose.live.nodes import never_joined
from stallwart.evidence.job import JobSnapshot, Occasion
from stallwart.evidence.nodes import JobNodes
from stallwart.policy.failure import STUCK_SECONDS
from stallwart.policy.hang import TIME_OUT_TO_FAILURE_SECONDS, Pause, PauseHistory
from stallwart.policy.settings import RunSettings
from stallwart.scheduler.placement import Placement
from stallwart.supervisor import console
from stallwart.util.hostlist import brief_hosts

_MOST_ABSENT_NAMED = 64
_LAST_LOOK_SECONDS = 5.0
_RUN_UP_SECONDS = 2.5
_OWN_FAILURE_TIMEOUT = 4.0
_ANSWER_TIMEOUT = 30.0
_SIGNAL_SPREAD_SECONDS = 5.0
_LATECOMER_SECONDS = 10.0
_SCOPES = get_args(Scope)


def count_absent(members: list[Member]) -> int:
    expected = max((member.summary.tasks or 0 for member in members), default=0)
    return max(0, expected - len(members))


def is_anyone_missing(members: list[Member]) -> bool:
    """Where no launcher has said how many tasks there are, the ranks show it."""
    if any(member.summary.tasks for member in members):
        return count_absent(members) > 0
    ranks = {rank for member in members for rank in member.status.ranks}
    return len(ranks) < max((member.status.world_size or 0 for member in members), default=0)


def nodes_of(members: list[Member], placement: Placement) -> JobNodes:
    absent = count_absent(members)
    names = _absent_names(members, len(members) + absent, placement) if absent else []
    return JobNodes(members=[member.as_node() for member in members], absent=absent, absent_names=names)


def _absent_names(members: list[Member], expected: int, placement: Placement) -> list[str]:
    if placement.step_hosts:
        from stallwart.util.hostlist import expand_hosts

        heard = {member.summary.host for member in members}
        if hosts := [host for host in expand_hosts(placement.step_hosts) if host not in heard]:
            return hosts[:_MOST_ABSENT_NAMED]
    tasks = {member.summary.task for member in members}
    if None in tasks or len(tasks) < len(members):
        return []
    word = "task" if placement.merged_output else "node rank"
    return [f"{word} {task}" for task in range(expected) if task not in tasks][:_MOST_ABSENT_NAMED]


class JobPause(Pause):
    def __init__(
        self, settings: RunSettings, history: PauseHistory, say: Callable[[str], None], placement: Placement
    ) -> None:
        super().__init__(settings, history, say)
        self.members: list[Member] = []
        self.snapshots: dict[str, float | None] = {}
        """Which look of each member the standstill shows."""
        self.unwatched: list[str] = []
        self._placement = placement
        self._length = 0.0
        self._idle_since = float("-inf")
        self._seen: object = None

    @property
    def length(self) -> float:
        return self._length

    @property
    def hang_timeout(self) -> float:
        return max(member.status.hang_timeout for member in self.members)

    @property
    def step_seconds(self) -> float | None:
        return max(member.status.step_seconds or 0 for member in self.members) or None

    def follow(self, members: list[Member], *, awaits_snapshots: bool) -> None:
        """Every running member must have a sight. While new ones come in, the job is not analysed for each."""
        running = [member for member in members if member.running]
        self.members, self._length = members, min(member.age_of(member.status.progress_at) for member in running)
        idle_for = min(member.age_of(member.status.worked_at) for member in running)
        self._idle_since = max(self._idle_since, time.monotonic() - min(idle_for, self._length))
        seen = [(member.name, member.lost, member.present) for member in members]
        snapshots = {member.name: member.status.looked for member in members}
        if seen != self._seen or self.graph is None or (snapshots != self.snapshots and not awaits_snapshots):
            self._seen, self.snapshots = seen, snapshots
            nodes = nodes_of(members, self._placement)
            self.graph = analyse(JobSnapshot(time=time.time(), window=0, root=0, processes=[]), nodes)
            self._find_what_is_unseen(self.graph, nodes)
        self._weigh_snapshot()

    @property
    def is_idle(self) -> bool:
        graph = self.graph
        return graph is not None and not (graph.working or graph.excuse or graph.out_of_sight)

    @property
    def is_nearly_due(self) -> bool:
        """The nodes then beat faster, so that the last questions add little to the timeout."""
        return self.hang_timeout - self.idle_for < _RUN_UP_SECONDS

    @property
    def deserved_a_notice(self) -> bool:
        return self.is_idle and self.idle_for >= self._notice_after

    def _find_what_is_unseen(self, graph: WaitGraph, nodes: JobNodes) -> None:
        lost = [member for member in self.members if member.lost]
        worked = [member for member in lost if member.status.worked_at > member.status.progress_at]
        busy = [member.summary.host for member in worked if member.age_of(member.status.worked_at) < _LAST_LOOK_SECONDS]
        self.unwatched = [node.host for node in nodes.members if node.standing == "unwatched"]
        if self.unwatched:
            graph.out_of_sight = f"the ranks on {brief_hosts(self.unwatched)} are not being watched"
        elif busy:  # a large checkpoint can stall the very file system that carries its reports
            graph.out_of_sight = f"{brief_hosts(busy)} was at work when last heard"
        elif self._holds_two_jobs(graph):
            graph.out_of_sight = "several jobs share this job directory"
            graph.mismatch, graph.departed = None, []
        elif never_joined(graph) and not lost:
            # Unless a launcher has started all tasks at once, a node may still be queued or be fetching its image.
            is_overdue = self._placement.merged_output and len({node.host for node in nodes.members}) > 1
            patient = not (is_overdue or self._settings.hang_timeout)
            graph.out_of_sight = "a node may still be on its way" if patient else None
        elif graph.out_of_sight == UNSEEN_RANKS:
            unstarted = not nodes.absent and any(not member.status.ranks for member in self.members)
            of_lost = {rank for member in lost for rank in member.status.ranks}
            has_formed = any(process.groups for process in graph.snapshot.processes)
            if of_lost.issuperset(graph.unseen_ranks) or (unstarted and (bool(lost) or not has_formed)):
                graph.out_of_sight = None

    @staticmethod
    def _holds_two_jobs(graph: WaitGraph) -> bool:
        ranks = [each.process.rank for each in graph.subjects if each.process.groups]
        return len(set(ranks)) < len(ranks)


def count_votes(members: list[Member]) -> RestartDecision | None:
    """Return None while votes are still to come, or when nobody has asked."""
    votes = [(member.summary.host, member.status.vote) for member in members if member.present and member.status.vote]
    if not votes:
        return None
    gone = [member for member in members if not member.present]
    if gone and not any(member.summary.elastic for member in members):
        lost = [member.summary.host for member in gone if not member.status.left]
        hosts = brief_hosts(lost or [member.summary.host for member in gone])
        return RestartDecision(reason=f"{hosts} is lost" if lost else f"the supervisor on {hosts} has ended")
    if len(votes) < len(members) - len(gone):
        return None
    if vetoes := [(host, vote.veto) for host, vote in votes if vote.veto]:
        host, veto = vetoes[0]
        return RestartDecision(reason=veto if len(vetoes) == len(votes) else f"on {host}, {veto}")
    replaces_gpu = any(vote.replaces_gpu for _, vote in votes)  # one change at a time
    leading = next((vote for _, vote in votes if vote.proposal), votes[0][1])
    if all(vote.hopeless for _, vote in votes) and not (replaces_gpu or leading.proposal):
        return RestartDecision(reason=leading.hopeless)
    return RestartDecision(workarounds=leading.workarounds, proposal=None if replaces_gpu else leading.proposal)


class Coordinator:
    def __init__(self, commands: CommandLog, run: Run, placement: Placement, say: Callable[[str], None]) -> None:
        self._commands, self._settings, self._placement, self._say = commands, run.settings, placement, say
        self._history = PauseHistory()
        self._members: list[Member] = []
        self._pause: JobPause | None = None
        self._earlier: EarlierState | None = None
        self._said: set[str] = set()
        self._addressed: set[str] = set()
        """Who was there for our last order. Those who come later do not get it."""
        self._began = time.monotonic()
        self._run_began = self._began - max(0, time.time() - run.began_at)

    def take_turn(self, members: list[Member]) -> bool:
        """Take one turn, and say whether the next should come soon."""
        commands, self._members = self._commands, members
        job, orders = commands.state.job, commands.state.orders
        if any(each.present and (each.summary.job != job or each.status.obeyed < orders) for each in members):
            return True
        if commands.last(JobEnded):
            if decision := count_votes(members):
                commands.command(decision)
            return True
        self._follow_pause()
        commands.state.idle = self._pause is not None and self._pause.is_idle and not commands.last(DiagnoseCommand)
        self._replace_silent_speaker()
        troubled = [member for member in members if member.status.trouble]
        if not commands.last(JobCancelled):
            self._consider(troubled)
        if not any(member.running for member in members):
            self._conclude(troubled)
        if commands.state.orders > orders:
            self._addressed = {member.name for member in members}
        is_nearly_due = commands.state.idle and self._pause is not None and self._pause.is_nearly_due
        is_judging = is_nearly_due or commands.is_asking or bool(commands.awaits_verdict)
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
            pause = self._pause = self._pause or JobPause(self._settings, self._history, self._say, self._placement)
            pause.follow(self._members, awaits_snapshots=self._commands.awaits_answers(self._members, _ANSWER_TIMEOUT))
            self._remember(pause)
        elif self._pause:
            self._pause.graph = None
        if hosts := [m.summary.host for m in self._members if m.silent and m.unwatched and m.name not in self._said]:
            self._said.update(member.name for member in self._members if member.silent)
            self._say(f"nothing is heard from {brief_hosts(hosts)}, but the job goes on; ranks there are not watched")

    def _remember(self, pause: JobPause) -> None:
        """NCCL aborts the operation first, so the job may move a little before it fails of a timeout."""
        old, now = self._earlier, time.monotonic()
        is_disturbed = any(member.status.trouble or member.status.cancelled_by for member in self._members)
        keeps = old and old.near_time_out and old.length > pause.length and now - old.at < TIME_OUT_TO_FAILURE_SECONDS
        if pause.graph and not (is_disturbed or keeps or (old and old.graph is pause.graph)):
            left = console.time_left_in_group(pause.graph, pause.length)
            names, near = [member.name for member in self._members], left is not None and left[0] < 15
            self._earlier = EarlierState(
                pause.graph, names, pause.snapshots, pause.length, pause.deserved_a_notice, near, now
            )

    def _on_pause(self) -> None:
        pause, last = self._pause, self._commands.last(DiagnoseCommand)
        if pause is None or pause.graph is None:
            self._commands.drop_question()
            return
        if last and self._commands.age_of(last) < pause.length:
            return  # it has its verdict
        if verdict := pause.verdict():
            if self._commands.has_answers(self._members, _ANSWER_TIMEOUT):
                self._judge(verdict, holder(pause.graph, self._members), self._allowed("everything"))
            return
        self._commands.drop_question()
        if pause.notice_due():
            pause.give_notice()
        pause.warn_if_group_times_out()

    def _on_failure(self, troubled: list[Member]) -> None:
        first = min(troubled, key=lambda member: (_trouble(member).grade, _time(member)))
        older_than, scope = self._what_to_stop(min(map(_time, troubled)))
        if verdict := max(_trouble(member).verdict for member in troubled):
            last = self._commands.last(DiagnoseCommand)
            has_newcomer = self._addressed and any(m.present and m.name not in self._addressed for m in self._members)
            if has_newcomer or _SCOPES.index(scope) > _SCOPES.index(last.stop if last else "nothing"):
                self._commands.command(DiagnoseCommand(verdict=verdict, stop=scope, older_than=older_than))
            return
        if scope == "nothing" and all(_trouble(member).minor for member in troubled):
            self._on_pause()
            return
        cancelled = [time.time() - m.status.cancelled + m.clock_ahead for m in self._members if m.status.cancelled_by]
        timeout = _OWN_FAILURE_TIMEOUT if _trouble(first).grade == OWN else _ANSWER_TIMEOUT
        if self._commands.has_answers(self._members, timeout) and min(cancelled, default=99) > _SIGNAL_SPREAD_SECONDS:
            self._judge_failure(first, scope, older_than)

    def _judge_failure(self, first: Member, scope: Scope, older_than: float) -> None:
        if (timed_out := self._time_out_of(first)) and self._earlier:
            commission_earlier(self._commands, self._members, self._earlier, timed_out, scope, older_than)
        elif first.status.incident:
            self._commands.adopt(first.summary.host, first.status.incident, scope)
        else:
            signals = [m.status.cancelled - m.clock_ahead for m in self._members if m.status.cancelled_by]
            came_first = all(_time(first) < moment - 0.5 for moment in signals)
            self._judge("failure", first, scope, older_than, despite_signals=came_first)

    def _time_out_of(self, first: Member) -> str | None:
        """The rank that gives up first is one that waited. Who it waited for is known from before it did."""
        earlier, trouble = self._earlier, _trouble(first)
        if earlier is None or trouble.grade == OWN or any(member.lost for member in self._members):
            return None
        is_recent = time.monotonic() - earlier.at < TIME_OUT_TO_FAILURE_SECONDS
        calls = (own[0] for own in earlier.graph.calls.values() if own[0].process.rank == trouble.rank)
        if is_recent and (trouble.timed_out or earlier.near_time_out) and (call := next(calls, None)):
            return f"{'the launcher' if trouble.rank is None else f'rank {trouble.rank}'} gave up waiting in {call}"
        return None

    def _what_to_stop(self, failed_at: float) -> tuple[float, Scope]:
        """After a failure, nothing is stopped while anyone works or a launcher could start anew."""
        pause, members = self._pause, self._members
        graph = pause.graph if pause else None
        if pause is None or graph is None or graph.working or graph.excuse:
            return 0, "nothing"
        if pause.idle_for < STUCK_SECONDS or pause.unwatched:
            return 0, "nothing"
        may_form_anew = any(member.summary.elastic for member in members) or any(
            process.restartable for process in graph.snapshot.processes
        )
        is_final = not may_form_anew and any(member.lost or member.status.exit_status for member in members)
        waiting = [own[0].process for own in graph.calls.values()]
        if any(process.rank is not None and (is_final or process.started_at < failed_at) for process in waiting):
            return 0 if is_final else time.time() - failed_at, self._allowed("ranks")
        last = self._commands.last(DiagnoseCommand)
        is_left_over = is_final and (bool(waiting) or (last is not None and last.stop == "ranks"))
        if is_left_over or pause.verdict():
            return 0, self._allowed("everything")
        lingers = any(isinstance(each := s.process, RemoteProcess) and each.subject.failure for s in graph.subjects)
        return 0, self._allowed("failed_ranks" if lingers else "nothing")

    def _allowed(self, scope: Scope) -> Scope:
        return "nothing" if any(member.status.warn_only for member in self._members) else scope

    def _on_cancellation(self, troubled: list[Member]) -> None:
        """Whoever ends a job that has failed or stands still wants to know why it did."""
        present = [member for member in self._members if member.present]
        moment = min(member.status.cancelled - member.clock_ahead for member in present)
        earlier = [m for m in troubled if not (_trouble(m).verdict or _trouble(m).minor) and _time(m) < moment - 0.5]
        last, before = self._commands.last(DiagnoseCommand), self._earlier
        is_untold = not (last and before and self._commands.age_of(last) < before.length)
        if earlier:
            first = min(earlier, key=lambda member: (_trouble(member).grade, _time(member)))
            self._judge("failure", first, "nothing", despite_signals=True)
        elif before and before.was_stuck and is_untold and time.monotonic() - before.at < _ANSWER_TIMEOUT:
            commission_earlier(self._commands, self._members, before, None, "nothing", 0)
        reason = self._commands.why_ending(warned=present[0].status.cancelled_by != "SIGTERM")
        self._commands.command(JobCancelled(speaker=present[0].name, reason=reason))

    def _conclude(self, troubled: list[Member]) -> None:
        members, commands = self._members, self._commands
        untold = (
            troubled and not any(_trouble(member).verdict for member in troubled) and not commands.last(JobCancelled)
        )
        failed = any(member.status.exit_status or member.lost for member in members)
        restarts = all(member.status.restarts for member in members if member.present)
        # A quick task must not close the job before a slow one has joined. Only a short job ever waits for that.
        waiting_since = self._began if failed or restarts else self._run_began
        is_early = is_anyone_missing(members) and time.monotonic() - waiting_since < _LATECOMER_SECONDS
        is_settled = not ((failed and untold) or is_early or commands.awaits_verdict)
        if is_settled and (speaker := next((member for member in members if member.present), None)):
            commands.command(JobEnded(speaker=speaker.name, failed=failed, may_restart=failed and restarts))
            self._earlier = None

    def _judge(
        self,
        occasion: Occasion,
        wanted: Member | None,
        stop: Scope,
        older_than: float = 0,
        *,
        despite_signals: bool = False,
    ) -> None:
        nodes, command = (
            nodes_of(self._members, self._placement),
            DiagnoseCommand(occasion=occasion, stop=stop, older_than=older_than),
        )
        for node in nodes.members if despite_signals else ():
            node.cancelled_by = None
        if pause := self._pause:
            command.stalled_for, command.idle_for, command.last_work = pause.length, pause.idle_for, pause.last_work
        commission(self._commands, self._members, wanted, nodes, command)

    def _replace_silent_speaker(self) -> None:
        command = self._commands.awaits_verdict
        present = {member.name: member for member in self._members if member.present}
        if command and present and command.speaker not in present:
            self._judge(command.occasion, None, command.stop, command.older_than)


def _trouble(member: Member) -> NodeFailure:
    assert member.status.trouble
    return member.status.trouble


def _time(member: Member) -> float:
    return _trouble(member).time - member.clock_ahead
