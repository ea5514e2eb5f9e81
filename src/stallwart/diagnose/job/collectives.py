"""Compares the ranks of one distributed job: who waits in which collective, who is late, and who disagrees."""

import collections
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from stallwart.diagnose.job.activity import Activity, is_still
from stallwart.diagnose.job.frames import location, users_frame
from stallwart.evidence.job import Collective, Frame, Group, Process

_FAMILIES = {
    "all_reduce": ("allreduce", "barrier"),  # NCCL's barrier is an all-reduce, and can be matched by one
    "all_gather": ("allgather",),
    "reduce_scatter": ("reducescatter",),
    "all_to_all": ("alltoall",),
}
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "all_gather")  # NCCL records an uneven gather as broadcasts
GroupKey = tuple[str, int, int | None]


@dataclass(eq=False)
class Call:
    """An operation that one rank is in."""

    process: Process
    operation: str | None
    stack: list[Frame]
    group: Group | None = None
    sequence: int | None = None
    entry: Collective | None = None
    blocked: bool = True
    """Its main thread is seen to wait. Otherwise the operation is merely pending."""
    late: list[Process] = field(default_factory=list)
    """The members in sight that have not issued it, alive or not. Calls that are alike share the list, so for a send
    or a receive it can include the caller."""

    @property
    def point_to_point(self) -> bool:
        return self.entry.point_to_point if self.entry else self.operation in ("send", "recv")

    @property
    def joins(self) -> bool:
        return self.operation in ("init_process_group", "new_group")

    def __str__(self) -> str:
        name = self.operation or "a collective"
        number = "" if self.sequence is None or self.point_to_point else f" #{self.sequence}"
        default = self.process.groups[0].name if self.process.groups else None
        return f"{name}{number}" + (f" in group {self.group.name}" if self.group and self.group.name != default else "")


class Mismatch(NamedTuple):
    calls: list[Call]
    odd: list[Call]
    """Those that differ from the rest; empty when no side is more suspect than the other."""
    proven: bool
    sizes_differ: bool = False


class World:
    """The ranks of one distributed job that are in sight, the latest process for each."""

    def __init__(self, processes: list[Process], activities: dict[int, Activity]) -> None:
        latest = sorted(processes, key=lambda process: (process.ending is None, process.started_at))
        self.members = {process.rank: process for process in latest if process.rank is not None}
        self.size = max(process.world_size or 0 for process in self.members.values())
        self.unseen = [rank for rank in range(self.size) if rank not in self.members]
        self.alive = [process for process in processes if process.pid in activities and process.ending is None]
        self.ambiguous = len({process.rank for process in self.alive}) < len(self.alive)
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
            return [_recorded_call(process, entry, groups[entry.group], stack, blocked) for entry in entries]
        ahead = [group for group in process.groups if self._is_ahead(process, group)]
        unrecorded = process.collectives is None and (wait.kind == "collective" or (wait.kind == "gpu" and ahead))
        if unrecorded or wait.operation:
            group = next(iter(ahead or process.groups), None) if len(ahead or process.groups) == 1 else None
            return [Call(process, wait.operation, stack, group, group.sequence if group else None, blocked=blocked)]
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
        if call.entry and peer.collectives is not None:
            return any(entry.sequence >= call.entry.sequence for entry in _entries(peer, call.entry)[::-1])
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
            if found := _difference_in_group([each for each in members if each.threads], call.entry, call.group):
                return found
        return None

    def _everyone_is_blocked(self) -> bool:
        return not self.unseen and all(
            any(call.blocked for call in self.calls.get(member.pid, ())) for member in self.members.values()
        )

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
        proven = all(call.entry or call.point_to_point for call in calls)
        return Mismatch(firsts, _odd_ones(firsts, [str(call) for call in firsts]), proven)

    def _mismatch_in_stacks(self) -> Mismatch | None:
        """Without a flight recorder: stacks that show different operations, or different lines."""
        calls = [own[0] for own in self.calls.values()]
        if not self._everyone_is_blocked() or any(call.entry or call.point_to_point for call in calls):
            return None
        on_gloo = {group.backend for call in calls for group in call.process.groups} == {"gloo"}
        kinds = [_family(call.operation or "", on_gloo=on_gloo) for call in calls]
        if len(set(kinds)) < 2:
            return None
        # A stack that names no operation is in DDP's or FSDP's own code. That is proof only against a direct call
        # of a kind that they never make there.
        in_backward = all(call.operation or "/autograd/" in _innermost_file(call) for call in calls)
        differ = len(set(kinds) - {""}) > 1 or (
            in_backward and not {"all_reduce", "reduce_scatter", "all_gather"} & set(kinds)
        )
        one_group = all(len(call.process.groups) == 1 for call in calls)
        return Mismatch(calls, _odd_ones(calls, kinds), differ and one_group)

    def departed(self) -> list[Process]:
        """Return the ranks that have ended, or are ending, although a blocked one still needs them."""
        gone: dict[int, Process] = {}
        leaving: dict[tuple[int, bool], list[Process]] = {}
        for call in self._all_calls():
            if not call.blocked or self.ambiguous or (call.operation is None and not self._is_first_in(call)):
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
        carries_on = any(thread.stack and not thread.daemon for thread in peer.threads[1:])
        return peer.pid not in self.calls and (peer.left_group_at is not None or (peer.finished and not carries_on))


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


def first_difference(ranks: list[Process]) -> Mismatch | None:
    """Compare the recorded histories of ranks that need not be alive."""
    likes = {(entry.group, entry.backend): entry for process in ranks for entry in process.collectives or ()}
    return next(filter(None, (_difference_in_group(ranks, like, None) for like in likes.values())), None)


def _difference_in_group(members: list[Process], like: Collective, group: Group | None) -> Mismatch | None:
    histories = [(member, _comparable(member, like)) for member in members]
    kinds = {(e.sequence, e.operation, e.elements, e.dtype) for _, history in histories for e in history.values()}
    variety = collections.Counter(kind[0] for kind in kinds)
    for sequence in sorted(sequence for sequence, count in variety.items() if count > 1):
        calls = [
            _recorded_call(member, history[sequence], group, member.threads[0].stack if member.threads else [], True)
            for member, history in histories
            if sequence in history
        ]
        if found := _compare(calls):
            return found
    return None


def _innermost_file(call: Call) -> str:
    return next((frame.file for frame in call.stack if not frame.native), "")


def _recorded_call(process: Process, entry: Collective, group: Group | None, stack: list[Frame], blocked: bool) -> Call:
    stack = entry.stack if users_frame(entry.stack) else stack  # a backward pass issues its collectives without frames
    operation = "barrier" if "barrier" in entry.operation else entry.operation.strip("_").removesuffix("_base")
    return Call(process, operation, stack, group, entry.sequence, entry, blocked)


def _may_share_group(first: Call, second: Call) -> bool:
    return first.joins == second.joins and (
        not first.group or not second.group or first.group.name == second.group.name
    )


def _sequence_in(process: Process, group: Group) -> int | None:
    return next((own.sequence for own in process.groups if own.name == group.name), None)


def _entries(process: Process, like: Collective) -> list[Collective]:
    group, backend = like.group, like.backend
    return [e for e in process.collectives or () if e.group == group and e.backend == backend and not e.point_to_point]


def _comparable(process: Process, like: Collective) -> dict[int, Collective]:
    """Batched sends and receives put some releases' numbers out of step, so such a group is not compared."""
    found: dict[int, Collective] = {}
    unclear = []
    for entry in [entry for entry in process.collectives or () if entry.group == like.group]:
        if entry.point_to_point:
            return {}
        if entry.backend == like.backend:
            if entry.sequence in found or "coalesced" in entry.operation:
                unclear.append(entry.sequence)
            found[entry.sequence] = entry
    return {sequence: entry for sequence, entry in found.items() if sequence not in unclear} if unclear else found


@functools.lru_cache(maxsize=128)
def _family(operation: str, *, on_gloo: bool) -> str:
    if on_gloo and operation == "barrier":
        return operation
    bare = operation.replace("_", "")
    return next(
        (family for family, names in _FAMILIES.items() if any(name in bare for name in names)), operation.strip("_")
    )


def _compare(calls: list[Call]) -> Mismatch | None:
    entries = [call.entry for call in calls if call.entry]
    kinds = [_family(entry.operation, on_gloo=entry.backend != "nccl") for entry in entries]
    if len(set(kinds)) > 1:
        return Mismatch(calls, _odd_ones(calls, kinds), proven=True)
    sizes = [str(entry.elements) for entry in entries]
    dense = not any("sparse" in entry.operation for entry in entries)
    comparable = kinds[0] == "all_reduce" or len({entry.dtype for entry in entries}) == 1
    if kinds[0] in _SAME_SIZE_EVERYWHERE and dense and comparable and len(set(sizes)) > 1:
        sizes_differ = len({call.operation for call in calls}) == 1
        return Mismatch(calls, _odd_ones(calls, sizes), proven=True, sizes_differ=sizes_differ)
    return None


def _odd_ones(calls: list[Call], kinds: list[str]) -> list[Call]:
    """The minority is at fault. Between equal sides, it is the one whose call the job has made least often."""
    sides: dict[str, list[Call]] = {}
    for call, kind in zip(calls, kinds, strict=True):
        sides.setdefault(kind, []).append(call)
    ranked = sorted(sides.values(), key=lambda side: (len(side), _habit(side[0])))
    if len(ranked) < 2 or (len(ranked[0]), _habit(ranked[0][0])) == (len(ranked[1]), _habit(ranked[1][0])):
        return []
    return ranked[0]


def _habit(call: Call) -> int:
    if call.entry is None:
        return int(call.operation is None)  # DDP's own calls are the habit
    alike = [
        entry
        for entry in _entries(call.process, call.entry)
        if entry.sequence < call.entry.sequence
        and (entry.operation, entry.elements, location(entry.stack))
        == (call.entry.operation, call.entry.elements, location(call.entry.stack))
    ]
    return len(alike)
