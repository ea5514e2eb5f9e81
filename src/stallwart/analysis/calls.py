"""The operation that a rank is in, and how the ranks' flight records of one group differ."""

import collections
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from stallwart.analysis.frames import location, users_frame
from stallwart.analysis.waits import JOINS_THE_JOB
from stallwart.evidence.job import Collective, Frame, Group, Process
from stallwart.util.text import name_ranks, shorten

_FAMILIES = {
    "all_reduce": ("allreduce", "barrier"),  # NCCL's barrier is an all-reduce, and can be matched by one
    "all_gather": ("allgather",),
    "reduce_scatter": ("reducescatter",),
    "all_to_all": ("alltoall",),
}
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "all_gather")  # NCCL records an uneven gather as broadcasts
_ELEMENT_BYTES = {
    "Bool": 1, "Byte": 1, "Char": 1, "Short": 2, "Half": 2, "BFloat16": 2, "Int": 4, "Float": 4, "Long": 8, "Double": 8,
}  # fmt: skip
_MOST_CALLS_SINCE_EXTRA = 8
ENDS_WITHOUT_PEERS = ("broadcast", "reduce", "gather", "scatter", "broadcast_oop", "reduce_oop", "coalesced")
"""With NCCL, on some ranks: what is sent needs no answer."""
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)$")
Member = TypeVar("Member")
GroupKey = tuple[str, int, tuple[int, ...]]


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
    certain: bool = True
    """The stack shows that it waits for this very operation, and not for a long kernel or for another."""
    late: list[Process] = field(default_factory=list)
    """The members in sight that have not issued it, alive or not. Calls that are alike share the list, so for a send
    or a receive whose peer is not known it can include the caller."""
    peer: int | None = None
    """The other rank of a send or a receive."""
    tag: int | None = None
    presumed: bool = False
    """The rank is idle in a computation that spans the ranks, as far as can be seen. That stops no job."""
    needs: Sequence[int] = ()

    @property
    def rank(self) -> int:
        return self.process.rank or 0

    @property
    def sends(self) -> bool:
        return (self.operation or "").startswith("send")

    @property
    def key(self) -> Hashable:
        """Equal for the calls that together make one operation. Groups of one name can have different members."""
        group = self.group and group_key(self.group)
        if self.peer is not None:
            return group, *((self.rank, self.peer) if self.sends else (self.peer, self.rank)), self.tag
        if self.point_to_point:
            return group, self.operation
        return group, self.sequence, self.entry and self.entry.backend, self.joins

    @property
    def point_to_point(self) -> bool:
        return self.entry.point_to_point if self.entry else self.operation in ("send", "recv")

    @property
    def has_moved_on(self) -> bool:
        """NCCL has queued it in a backward pass, which leaves no frames, and `stack` is where the rank waits since."""
        if self.entry is None or self.entry.backend != "nccl" or self.entry.stack:
            return False
        return not any("/torch/autograd/" in frame.file or frame.function == self.operation for frame in self.stack)

    @property
    def joins(self) -> bool:
        return self.operation in (*JOINS_THE_JOB, "new_group")

    @property
    def kind(self) -> str:
        """What it is, whoever it is for."""
        name = self.operation or ("a JAX computation" if self.presumed else "a collective")
        number = "" if self.sequence is None or self.point_to_point else f" #{self.sequence}"
        return f"{name}{number}{self._in_group}"

    @property
    def _in_group(self) -> str:
        default = self.process.groups[0].name if self.process.groups else None
        return f" in group {self.group.name}" if self.group and self.group.name != default and not self.joins else ""

    def __str__(self) -> str:
        if self.peer is not None:
            tag = f" with tag {self.tag}" if self.tag else ""
            return f"{self.operation} {'to' if self.sends else 'from'} rank {self.peer}{tag}{self._in_group}"
        if self.joins and self.group and len(self.group.ranks) != self.process.world_size:
            return f"{self.kind} of {shorten(name_ranks(self.group.ranks), 60)}"
        return self.kind


def group_key(group: Group) -> GroupKey:
    ranks = group.ranks
    return group.name, len(ranks), (*ranks[:2], *ranks[-1:])


class Mismatch(NamedTuple):
    """Ranks that are in different collectives of one group."""

    calls: list[Call]
    odd: list[Call]
    """Those that differ from the rest; empty when no side is more suspect than the other."""
    proven: bool
    sizes_differ: bool = False
    is_cycle: bool = False
    roots_differ: bool = False


def first_difference(ranks: list[Process]) -> Mismatch | None:
    """Compare the recorded histories of ranks that need not be alive."""
    likes = {(entry.group, entry.backend): entry for process in ranks for entry in process.collectives or ()}
    return next(filter(None, (difference_in_group(ranks, like, None) for like in likes.values())), None)


def difference_in_group(members: list[Process], like: Collective, group: Group | None) -> Mismatch | None:
    histories = [(member, _comparable(member, like)) for member in members]
    kinds = {(e.sequence, e.operation, e.elements, e.dtype) for _, history in histories for e in history.values()}
    variety = collections.Counter(kind[0] for kind in kinds)

    def calls_at(sequence: int) -> list[Call]:
        return [
            recorded_call(member, history[sequence], group, member.threads[0].stack if member.threads else [], True)
            for member, history in histories
            if sequence in history
        ]

    for sequence in sorted(sequence for sequence, count in variety.items() if count > 1):
        if found := _compare(calls_at(sequence)):
            earlier = (calls_at(sequence - back) for back in range(1, _MOST_CALLS_SINCE_EXTRA + 1))
            is_routine = all(map(times_made_before, found.odd or found.calls))
            return next(filter(None, map(_extra_call, earlier if is_routine else ())), found)
    return None


def _extra_call(calls: list[Call]) -> Mismatch | None:
    """An extra call can pair up with a routine one of its kind. Only the next ones clash, and both are routine."""
    places = [location(call.entry.stack) or "" for call in calls if call.entry]
    odd = odd_ones(calls, places) if all(places) else []
    is_new = odd and not any(map(times_made_before, odd)) and any(map(times_made_before, calls))
    return Mismatch(calls, odd, proven=True) if is_new else None


def root_of(call: Call) -> int | None:
    """Known only while the rank is still inside the call, as with Gloo."""
    given = call.process.threads[0].arguments if call.process.threads else None
    is_same = given is not None and call.group is not None and given.group == call.group.name
    return given.peer if given and is_same and not call.point_to_point else None


def different_roots(calls: dict[int, list[Call]]) -> Mismatch | None:
    """The flight record does not hold the root."""
    by_operation: dict[Hashable, list[Call]] = {}
    for own in (each for each in calls.values() if len(each) == 1 and root_of(each[0]) is not None):
        by_operation.setdefault(own[0].key, []).append(own[0])
    for alike in by_operation.values():
        if len(set(roots := list(map(root_of, alike)))) > 1:
            return Mismatch(alike, odd_side(alike, roots, lambda _: 0), proven=False, roots_differ=True)
    return None


def recorded_call(process: Process, entry: Collective, group: Group | None, stack: list[Frame], blocked: bool) -> Call:
    stack = entry.stack if users_frame(entry.stack) else stack  # a backward pass issues its collectives without frames
    operation = "barrier" if "barrier" in entry.operation else entry.operation.strip("_").removesuffix("_base")
    call = Call(process, operation, stack, group, entry.sequence, entry, blocked)
    if entry.point_to_point and (transfer := _TRANSFER.match(operation)):
        call.operation, index = transfer[1], int(transfer[2])  # the record counts within the group
        call.peer = group.ranks[index] if group and index < len(group.ranks) else None
    return call


def entries_like(process: Process, like: Collective) -> list[Collective]:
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
def family(operation: str, *, on_gloo: bool) -> str:
    if on_gloo and operation == "barrier":
        return operation
    bare = operation.replace("_", "")
    return next(
        (family for family, names in _FAMILIES.items() if any(name in bare for name in names)), operation.strip("_")
    )


def _compare(calls: list[Call]) -> Mismatch | None:
    entries = [call.entry for call in calls if call.entry]
    kinds = [family(entry.operation, on_gloo=entry.backend != "nccl") for entry in entries]
    if len(set(kinds)) > 1:
        return Mismatch(calls, odd_ones(calls, kinds), proven=True)
    sizes = [str(entry.elements) for entry in entries]
    dense = not any("sparse" in entry.operation for entry in entries)
    one_type = len({entry.dtype for entry in entries}) == 1
    comparable = kinds[0] == "all_reduce" or one_type
    in_bytes = [(entry.elements or 0) * _ELEMENT_BYTES.get(entry.dtype or "", 0) for entry in entries]
    if not comparable and all(in_bytes):  # these only move bytes, of whatever type
        comparable, sizes = True, list(map(str, in_bytes))
    if kinds[0] in _SAME_SIZE_EVERYWHERE and dense and comparable and len(set(sizes)) > 1:
        one_place = len({location(call.stack) for call in calls}) == 1
        sizes_differ = len({call.operation for call in calls}) == 1 and (one_type or one_place)
        return Mismatch(calls, odd_ones(calls, sizes), proven=True, sizes_differ=sizes_differ)
    return None


def odd_ones(calls: list[Call], kinds: Sequence[Hashable]) -> list[Call]:
    return odd_side(calls, kinds, times_made_before)


def odd_side(members: list[Member], kinds: Sequence[Hashable], habit: Callable[[Member], int]) -> list[Member]:
    """Return the side that is at fault, or none in a tie. `habit` says how often a member has done the same before.

    A side that does something new is at fault beside one that keeps to its routine, however many are on it.
    Otherwise it is the minority, and between equal sides the one with the weaker habit.
    """
    sides: dict[Hashable, list[Member]] = {}
    for member, kind in zip(members, kinds, strict=True):
        sides.setdefault(kind, []).append(member)
    habits = [(habit(side[0]), side) for side in sides.values()]
    scores = [((times > 0, len(side), times), side) for times, side in habits]
    ranked = sorted(scores, key=lambda each: each[0])
    return ranked[0][1] if len(ranked) > 1 and ranked[0][0] < ranked[1][0] else []


def times_made_before(call: Call) -> int:
    if call.entry is None:
        return int(call.operation is None)  # DDP's own calls are the usual ones
    alike = [
        entry
        for entry in entries_like(call.process, call.entry)
        if entry.sequence < call.entry.sequence
        and (entry.operation, entry.elements, location(entry.stack))
        == (call.entry.operation, call.entry.elements, location(call.entry.stack))
    ]
    return len(alike)
