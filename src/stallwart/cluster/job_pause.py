"""A pause in which no node of the job makes progress."""

import time
from collections.abc import Callable

from stallwart.cluster.roll import Member
from stallwart.diagnose.job.nodes import never_joined
from stallwart.diagnose.job.standstill import UNSEEN_RANKS, Standstill, analyse
from stallwart.evidence.job import Look
from stallwart.evidence.nodes import Nodes
from stallwart.scheduler.placement import Placement
from stallwart.terminal.hosts import brief_hosts
from stallwart.watch.pause import Habits, Pause
from stallwart.watch.settings import Settings

_MOST_ABSENT_NAMED = 64
_LAST_LOOK_SECONDS = 5.0
_RUN_UP_SECONDS = 2.5


def count_absent(members: list[Member]) -> int:
    expected = max((member.summary.tasks or 0 for member in members), default=0)
    return max(0, expected - len(members))


def is_anyone_missing(members: list[Member]) -> bool:
    """Where no launcher has said how many tasks there are, the ranks show it."""
    if any(member.summary.tasks for member in members):
        return count_absent(members) > 0
    ranks = {rank for member in members for rank in member.status.ranks}
    return len(ranks) < max((member.status.world_size or 0 for member in members), default=0)


def nodes_of(members: list[Member], placement: Placement) -> Nodes:
    absent = count_absent(members)
    names = _absent_names(members, len(members) + absent, placement) if absent else []
    return Nodes(members=[member.as_node() for member in members], absent=absent, absent_names=names)


def _absent_names(members: list[Member], expected: int, placement: Placement) -> list[str]:
    if placement.step_hosts:
        from stallwart.scheduler.slurm import expand_hosts

        heard = {member.summary.host for member in members}
        if hosts := [host for host in expand_hosts(placement.step_hosts) if host not in heard]:
            return hosts[:_MOST_ABSENT_NAMED]
    tasks = {member.summary.task for member in members}
    if None in tasks or len(tasks) < len(members):
        return []
    word = "task" if placement.merged_output else "node rank"
    return [f"{word} {task}" for task in range(expected) if task not in tasks][:_MOST_ABSENT_NAMED]


class JobPause(Pause):
    def __init__(self, settings: Settings, habits: Habits, say: Callable[[str], None], placement: Placement) -> None:
        super().__init__(settings, habits, say)
        self.members: list[Member] = []
        self.looks: dict[str, float | None] = {}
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

    def follow(self, members: list[Member], *, awaits_looks: bool) -> None:
        """Every running member must have a sight. While new ones come in, the job is not analysed for each."""
        running = [member for member in members if member.running]
        self.members, self._length = members, min(member.age_of(member.status.progress_at) for member in running)
        idle_for = min(member.age_of(member.status.worked_at) for member in running)
        self._idle_since = max(self._idle_since, time.monotonic() - min(idle_for, self._length))
        seen = [(member.name, member.lost, member.present) for member in members]
        looks = {member.name: member.status.looked for member in members}
        if seen != self._seen or self.standstill is None or (looks != self.looks and not awaits_looks):
            self._seen, self.looks = seen, looks
            nodes = nodes_of(members, self._placement)
            self.standstill = analyse(Look(time=time.time(), window=0, root=0, processes=[]), nodes)
            self._find_what_is_unseen(self.standstill, nodes)
        self._weigh_look()

    @property
    def is_idle(self) -> bool:
        standstill = self.standstill
        return standstill is not None and not (standstill.working or standstill.excuse or standstill.out_of_sight)

    @property
    def is_nearly_due(self) -> bool:
        """The nodes then beat faster, so that the last questions add little to the time-out."""
        return self.hang_timeout - self.idle_for < _RUN_UP_SECONDS

    @property
    def deserved_a_notice(self) -> bool:
        return self.is_idle and self.idle_for >= self._notice_after

    def _find_what_is_unseen(self, standstill: Standstill, nodes: Nodes) -> None:
        lost = [member for member in self.members if member.lost]
        worked = [member for member in lost if member.status.worked_at > member.status.progress_at]
        busy = [member.summary.host for member in worked if member.age_of(member.status.worked_at) < _LAST_LOOK_SECONDS]
        self.unwatched = [node.host for node in nodes.members if node.standing == "unwatched"]
        if self.unwatched:
            standstill.out_of_sight = f"the ranks on {brief_hosts(self.unwatched)} are not being watched"
        elif busy:  # a large checkpoint can stall the very file system that carries its reports
            standstill.out_of_sight = f"{brief_hosts(busy)} was at work when last heard"
        elif self._holds_two_jobs(standstill):
            standstill.out_of_sight = "several jobs share this job folder"
            standstill.mismatch, standstill.departed = None, []
        elif never_joined(standstill) and not lost:
            # Unless a launcher has started all tasks at once, a node may still be queued or be fetching its image.
            is_overdue = self._placement.merged_output and len({node.host for node in nodes.members}) > 1
            patient = not (is_overdue or self._settings.hang_timeout)
            standstill.out_of_sight = "a node may still be on its way" if patient else None
        elif standstill.out_of_sight == UNSEEN_RANKS:
            unstarted = not nodes.absent and any(not member.status.ranks for member in self.members)
            of_lost = {rank for member in lost for rank in member.status.ranks}
            has_formed = any(process.groups for process in standstill.look.processes)
            if of_lost.issuperset(standstill.unseen_ranks) or (unstarted and (bool(lost) or not has_formed)):
                standstill.out_of_sight = None

    @staticmethod
    def _holds_two_jobs(standstill: Standstill) -> bool:
        ranks = [each.process.rank for each in standstill.subjects if each.process.groups]
        return len(set(ranks)) < len(ranks)
