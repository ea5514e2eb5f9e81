"""Compares the ranks of one distributed job: who waits in which collective, who is late, and who disagrees."""

from stallwart.analysis.activity import Activity, is_still
from stallwart.analysis.calls import (
    ENDS_WITHOUT_PEERS,
    Call,
    Mismatch,
    difference_in_group,
    entries_like,
    family,
    first_difference,
    odd_ones,
    recorded_call,
)
from stallwart.analysis.frames import location
from stallwart.evidence.job import Collective, Group, Process

__all__ = ["Call", "Mismatch", "World", "first_difference", "group_calls"]

GroupKey = tuple[str, int, int | None]


class World:
    """The ranks of one distributed job that are in sight, the latest process for each."""

    def __init__(self, processes: list[Process], activities: dict[int, Activity]) -> None:
        latest = sorted(processes, key=lambda process: (process.ending is None, process.started_at))
        self.members = {process.rank: process for process in latest if process.rank is not None}
        self.size = max(process.world_size or 0 for process in self.members.values())
        self.unseen = [rank for rank in range(self.size) if rank not in self.members]
        self.alive = [process for process in processes if process.pid in activities and process.ending is None]
        self.ambiguous = len({process.rank for process in self.alive}) < len(self.alive)
        self._activities = activities
        self._lowest: dict[GroupKey, int | None] = {}
        self.calls = {process.pid: calls for process in self.alive if (calls := self._calls(activities[process.pid]))}
        late: dict[object, list[Process]] = {}
        for call in self._all_calls():
            if (likeness := _likeness(call)) not in late:
                late[likeness] = self._late(call)
            call.late = late[likeness]
            call.late = call.late if self._count_late(call) else []

    def _all_calls(self) -> list[Call]:
        return [call for calls in self.calls.values() for call in calls]

    def _calls(self, activity: Activity) -> list[Call]:
        process, wait, stack = activity.process, activity.wait, activity.main.stack
        if activity.light_work or wait.kind in ("stopped", "prompt", "input"):
            return []
        blocked = wait.kind in ("collective", "gpu", "leaving") and is_still(activity.main)
        if wait.kind == "joining":
            return [Call(process, wait.operation, stack)]
        groups = {group.name: group for group in process.groups}
        oldest: dict[tuple[str, str], Collective] = {}
        for entry in process.collectives or ():
            if not entry.done and entry.group in groups and (blocked or not entry.point_to_point):
                oldest.setdefault((entry.group, entry.backend), entry)
        if oldest:
            entries = sorted(oldest.values(), key=lambda entry: entry.issued_at or 0)
            calls = [recorded_call(process, entry, groups[entry.group], stack, blocked) for entry in entries]
            for call in calls:
                call.certain = _stack_agrees(call, activity)
            if wait.operation in ("send", "recv") and not any(entry.point_to_point for entry in entries):
                calls.insert(0, Call(process, wait.operation, stack, blocked=blocked))  # Gloo does not record these
            return calls
        ahead = [group for group in process.groups if self._is_ahead(process, group)]
        unrecorded = process.collectives is None and (wait.kind == "collective" or (wait.kind == "gpu" and ahead))
        if unrecorded or wait.operation:
            group = next(iter(ahead or process.groups), None) if len(ahead or process.groups) == 1 else None
            sequence, certain = group.sequence if group else None, _waits_on_the_host(activity)
            return [Call(process, wait.operation, stack, group, sequence, blocked=blocked, certain=certain)]
        return []

    def _is_ahead(self, process: Process, group: Group) -> bool:
        if (key := _key(group)) not in self._lowest:
            numbers = (_sequence_in(self.members[rank], group) for rank in group.ranks if rank in self.members)
            self._lowest[key] = min((number for number in numbers if number is not None), default=None)
        lowest = self._lowest[key]
        return group.sequence is not None and lowest is not None and lowest < group.sequence

    def _late(self, call: Call) -> list[Process]:
        ranks = call.group.ranks if call.group else self.members
        peers = (self.members[rank] for rank in ranks if rank in self.members)
        return [peer for peer in peers if not self._has_issued(peer, call)]

    def _count_late(self, call: Call) -> int:
        """Without the caller."""
        return max(0, len(call.late) - (call.point_to_point and not self._has_issued(call.process, call)))

    def _has_issued(self, peer: Process, call: Call) -> bool:
        theirs = self.calls.get(peer.pid, [])
        if call.point_to_point:
            wanted = "recv" if (call.operation or "").startswith("send") else "send"
            return any((other.operation or "").startswith((wanted, "coalesced")) for other in theirs)
        if call.entry and call.group and call.group.backend == "nccl" and not entries_like(peer, call.entry):
            return (_sequence_in(peer, call.group) or 0) >= call.entry.sequence  # its record is not to be had
        if call.entry and peer.collectives is not None:
            return any(entry.sequence >= call.entry.sequence for entry in entries_like(peer, call.entry)[::-1])
        if call.group and call.sequence is not None and not theirs:
            has_left = peer.ending is not None or peer.left_group_at is not None
            return has_left and (_sequence_in(peer, call.group) or 0) >= call.sequence
        return any(not other.point_to_point and _may_share_group(other, call) for other in theirs)

    def mismatch(self) -> Mismatch | None:
        if self.ambiguous:
            return None
        return self._recorded_mismatch() or self._circular_wait() or self._mismatch_in_stacks()

    def _recorded_mismatch(self) -> Mismatch | None:
        """Look back as well: NCCL can finish a mismatched pair on one side, and hang only later."""
        stuck = {(c.entry.group, c.entry.backend): c for c in self._all_calls() if c.entry and c.group and c.blocked}
        for call in stuck.values():
            assert call.entry
            assert call.group
            members = [self.members[rank] for rank in call.group.ranks if rank in self.members]
            if found := difference_in_group([each for each in members if each.threads], call.entry, call.group):
                return found
        return None

    def is_deadlock(self, mismatch: Mismatch) -> bool:
        """A mismatch in the past can be sure while the job is not: NCCL lets some pass."""
        return mismatch.proven and all(self._is_blocked(call.process) for call in mismatch.calls)

    def _is_blocked(self, process: Process) -> bool:
        return any(call.blocked for call in self.calls.get(process.pid, ()))

    def may_be_released(self) -> bool:
        """Say whether another thread of a rank that is waited for could still make the missing call."""
        lists = {id(call.late): call.late for call in self._all_calls()}
        if any(call.point_to_point for call in self._all_calls()):  # its peer is not known
            lists = {0: self.alive}
        awaited = (self._activities.get(peer.pid) for peers in lists.values() for peer in peers)
        return any(activity.threads_may_act for activity in awaited if activity)

    def _all_are_certain(self) -> bool:
        return all(any(call.certain for call in calls) for calls in self.calls.values())

    def _everyone_is_blocked(self) -> bool:
        return not self.unseen and all(map(self._is_blocked, self.members.values()))

    def _circular_wait(self) -> Mismatch | None:
        """Everyone waits, each for someone who waits elsewhere."""
        calls = self._all_calls()
        if len(self.members) < 2 or not self._everyone_is_blocked():
            return None
        for call in calls:
            peers = len(call.group.ranks if call.group else self.members) - 1
            if call.operation == "coalesced" or self._count_late(call) < (max(peers, 1) if call.point_to_point else 1):
                return None
        firsts = [own[0] for own in self.calls.values()]
        proven = all(call.entry or call.point_to_point for call in calls) and self._all_are_certain()
        proven = proven and not self.may_be_released()
        return Mismatch(firsts, odd_ones(firsts, [str(call) for call in firsts]), proven)

    def _mismatch_in_stacks(self) -> Mismatch | None:
        """Without a flight recorder: stacks that show different operations, or different lines."""
        calls = [own[0] for own in self.calls.values()]
        if not self._everyone_is_blocked() or any(call.entry or call.point_to_point for call in calls):
            return None
        on_gloo = {group.backend for call in calls for group in call.process.groups} == {"gloo"}
        kinds = [family(call.operation or "", on_gloo=on_gloo) for call in calls]
        if len(set(kinds)) < 2:
            return None
        # A stack that names no operation is in DDP's or FSDP's own code. That is proof only against a direct call
        # of a kind that they never make there.
        in_backward = all(call.operation or "/autograd/" in _innermost_file(call) for call in calls)
        differ = len(set(kinds) - {""}) > 1 or (
            in_backward and not {"all_reduce", "reduce_scatter", "all_gather"} & set(kinds)
        )
        one_group = all(len(call.process.groups) == 1 for call in calls)
        # With NCCL, a rank may be a call ahead of another whose GPU is still busy.
        in_step = on_gloo or (len({call.sequence for call in calls}) == 1 and all(call.operation for call in calls))
        has_helpers = any(self._activities[call.process.pid].threads_may_act for call in calls)
        return Mismatch(calls, odd_ones(calls, kinds), differ and one_group and in_step and not has_helpers)

    def departed(self, *, certainly: bool = False) -> list[Process]:
        """Return the ranks that have ended, or are ending, although a blocked one still needs them."""
        gone: dict[int, Process] = {}
        has_helpers = certainly and self.may_be_released()
        leaving: dict[tuple[int, bool], list[Process]] = {}
        for call in self._all_calls():
            if not call.blocked or self.ambiguous or (call.operation is None and not self._is_first_in(call)):
                continue
            if certainly and (not call.certain or (has_helpers and call.point_to_point)):
                continue
            if (key := (id(call.late), call.joins)) not in leaving:
                leaving[key] = [p for p in call.late if p.ending or (not call.joins and self._is_leaving(p))]
            leavers = leaving[key]
            needs_all = not call.point_to_point and (call.group is not None or len(call.process.groups) <= 1)
            if needs_all or (len(leavers) == self._count_late(call) and not self.unseen):
                gone |= {peer.pid: peer for peer in leavers}
                leaving[key] = []
        return list(gone.values())

    def _is_first_in(self, call: Call) -> bool:
        return call.group is not None and self._is_ahead(call.process, call.group)

    def _is_leaving(self, peer: Process) -> bool:
        activity = self._activities.get(peer.pid)
        is_exiting = activity.is_exiting if activity else peer.finished
        return peer.pid not in self.calls and (peer.left_group_at is not None or is_exiting)


def _waits_on_the_host(activity: Activity) -> bool:
    """`monitored_barrier` has a timeout of its own, and jobs use it to find out who is there."""
    wait, is_on_cpu = activity.wait, not activity.process.uses_gpu
    if wait.operation in ("send", "recv") or is_on_cpu or all(g.backend == "gloo" for g in activity.process.groups):
        return wait.kind == "collective" and wait.operation != "monitored_barrier"
    return wait.operation == "barrier"


def _stack_agrees(call: Call, activity: Activity) -> bool:
    """The CPU waits alike for a collective and for a kernel of its own, which may be long and draw little power."""
    entry = call.entry
    assert entry
    if entry.backend != "nccl":
        return activity.wait.kind == "collective" and activity.wait.operation != "monitored_barrier"
    if entry.point_to_point or call.operation in ENDS_WITHOUT_PEERS:
        return False
    # Batches of sends and receives put some releases' numbers out of step.
    if any(each.point_to_point and each.group == entry.group for each in call.process.collectives or ()):
        return False
    return entry.synchronous or activity.wait.operation == call.operation == "barrier"


def _key(group: Group) -> GroupKey:
    return group.name, len(group.ranks), group.ranks[0] if group.ranks else None


def _likeness(call: Call) -> object:
    """All that decides who is late for a call."""
    what = call.operation if call.point_to_point else (call.sequence, call.entry and call.entry.backend, call.joins)
    return call.group and _key(call.group), what


def group_calls(calls: list[Call], *, with_place: bool = True, with_size: bool = False) -> dict[str, list[Process]]:
    """Return the processes by the description of their call."""
    alike: dict[str, list[Process]] = {}
    for call in calls:
        size = f" of {call.entry.elements} elements" if with_size and call.entry else ""
        place = location(call.stack) if with_place else None
        alike.setdefault(f"{call}{size}" + (f" at {place}" if place else ""), []).append(call.process)
    return alike


def _innermost_file(call: Call) -> str:
    return next((frame.file for frame in call.stack if not frame.native), "")


def _may_share_group(first: Call, second: Call) -> bool:
    return first.joins == second.joins and (
        not first.group or not second.group or first.group.name == second.group.name
    )


def _sequence_in(process: Process, group: Group) -> int | None:
    return next((own.sequence for own in process.groups if own.name == group.name), None)
