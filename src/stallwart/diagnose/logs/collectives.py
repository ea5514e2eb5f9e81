"""Finds the late rank, or the one out of step, from the numbers of the collectives that each rank has reached."""

import functools
import re
from collections import Counter
from dataclasses import dataclass

from stallwart.assessment import ALL_IN_COLLECTIVE, DECISIVE, FIRST_COLLECTIVE, STRONG
from stallwart.diagnose.logs.context import LogAnalysis
from stallwart.diagnose.logs.failures import ClueCounter, cite, events_in, group_by
from stallwart.diagnose.logs.ranks import RankTable, location_in
from stallwart.diagnosis import Citation, Party
from stallwart.evidence.log import LogEvidence, LoggedCollective
from stallwart.util.text import name_ranks

_WORK = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,18}), )?OpType=(\w{1,40})(?:, NumelIn=(\d{1,20}))?")
_STATUS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,20}),(?: last started (?:NCCL )?work: -?\d{1,20},)?"
    r" last completed (?:NCCL )?work: (-?\d{1,20})"
)
_CALL = re.compile(r"(\w{1,20}): opCount ([\da-f]{1,16}) .{1,100}? count (\d{1,20}) .{1,100}?\[nranks=(\d{1,7})\]")
_GROUP = re.compile(r"PG GUID (\w{1,64})|\[PG (\d{1,6}) ")
_POINT_TO_POINT = re.compile("send|recv|coalesced")
_SAME_SIZE_EVERYWHERE = ("allreduce", "all_reduce", "broadcast", "_allgather_base", "_reduce_scatter_base")
_FEW_AMONG = 3
_LINES_OF_ONE_REPORT = 50
_BEFORE_A_STEP = 5  # DDP checks and broadcasts its model first
_EARLY = 2  # the collectives with which a job sets itself up
_Records = dict[int, tuple[LogEvidence, list[LoggedCollective]]]
"""Each rank's dump, with its entries for one process group."""


@dataclass
class CollectivePosition:
    """The collective that one rank has reached."""

    rank: int
    citation: Citation
    number: int
    """The collective that the rank waits in or, if it is not waiting, the last that it entered."""
    waiting: bool = True
    group: str | None = None
    name: str | None = None
    size: str | None = None
    location: str | None = None

    def describe(self) -> str:
        if not self.waiting:
            return f"has not entered collective #{self.number + 1}"
        return f"{self.name or 'collective'} #{self.number}"


def compare_collectives(analysis: LogAnalysis) -> bool:
    """Blame the rank that is late or out of step, if one is. Say whether any rank is known to wait in a collective."""
    logs, table, tally = analysis.logs, analysis.table, analysis.tally
    recorded, members = _from_flight_records(logs)
    positions = recorded or _from_watchdogs(analysis) or _from_calls(logs, table, tally)
    waiters = [position for position in positions if position.waiting]
    if not waiters:
        return False
    present = {position.rank for position in positions}
    lowest = min(waiter.number for waiter in waiters)
    set_up = _EARLY if any(log.progress for log in logs) or recorded else _BEFORE_A_STEP
    if max(waiter.number for waiter in waiters) <= set_up:
        tally.establish(FIRST_COLLECTIVE, waiters[0].citation)
    else:
        tally.establish("under_way")
    late = [position for position in positions if not position.waiting and position.number < lowest]
    is_whole_job = waiters[0].group in (None, "0")
    absent = sorted(members - present) if members else table.absent_from(present) if is_whole_job else []
    # Silent ranks that are scattered among the others have mostly been left out of a paste.
    is_one_block = bool(absent) and absent[-1] - absent[0] < len(absent) and len(absent) <= len(present)
    if (odd := _out_of_step(waiters, tally)) is not None:
        _conclude(analysis, positions, odd, [])
    elif late or is_one_block or (absent and (members or len(absent) * _FEW_AMONG <= len(present))):
        _count_late(late, absent, waiters, tally)
        _conclude(analysis, positions, late, [] if late else absent)
    else:
        if len(waiters) > 1 and len(waiters) >= (len(members) or table.size(present)):
            tally.establish(ALL_IN_COLLECTIVE, waiters[0].citation)
        _conclude(analysis, positions, [], [])
    return True


def has_pending_collective(logs: list[LogEvidence]) -> bool:
    """Flight records in which a collective is pending exist because the job hung."""
    return any(position.waiting for position in _from_flight_records(logs)[0])


def _from_watchdogs(analysis: LogAnalysis) -> list[CollectivePosition]:
    """Return each rank's first report. Later ones describe only its effects."""
    positions: dict[int, CollectivePosition] = {}
    idle: dict[tuple[str | None, int], CollectivePosition] = {}
    # Timeouts well before a log's first standing failure belong to an earlier attempt.
    since = {first.log.source: first.line - _LINES_OF_ONE_REPORT for first, *_ in filter(None, analysis.by_log)}
    for log, event in events_in(analysis.logs):
        work, status = _WORK.search(event.text), _STATUS.search(event.text)
        rank = analysis.table.complete(log, event.writer).rank if work or status else None
        if rank is None or event.line < since.get(log.source, 0):
            continue
        named = _GROUP.search(event.text)
        group = named and (named[1] or named[2])
        position_at = functools.partial(CollectivePosition, rank, cite(log, event))
        if work and work[1] and (group or "0", rank) not in idle:
            positions.setdefault(rank, position_at(int(work[1]), name=work[2].lower(), size=work[3]))
        elif status and int(status[1]) > int(status[2]) and (group, rank) not in idle:
            positions.setdefault(rank, position_at(max(int(status[2]), 0) + 1, group=group))
        elif status:
            idle.setdefault((group, rank), position_at(max(int(status[1]), 0), waiting=False, group=group))
        if rank in positions and positions[rank].group is None:
            positions[rank].group = group
    # Numbers can be compared only within a process group.
    group = next((waiter.group for waiter in positions.values() if waiter.group), None)
    waiters = {rank: waiter for rank, waiter in positions.items() if waiter.group in (None, group)}
    others = [each for each in idle.values() if each.rank not in waiters and each.group in (None, group or "0")]
    return [*waiters.values(), *others]


def _from_calls(logs: list[LogEvidence], table: RankTable, tally: ClueCounter) -> list[CollectivePosition]:
    """NCCL can log each call. Ranks queue calls ahead, so only different calls with one number tell anything."""
    calls: dict[tuple[str, int], dict[int, CollectivePosition]] = {}
    for log, event in events_in(logs):
        if "nccl.call" not in event.rules or not (call := _CALL.search(event.text)):
            continue
        number, writer = int(call[2], 16), table.complete(log, event.writer)
        if number > _EARLY:
            tally.establish("under_way")
        rank = writer.rank
        if rank is None and writer.gpu and len({host for host, _ in table.gpus}) == 1:
            rank = int(writer.gpu.removeprefix("cuda:")) if len(table.gpus) == int(call[4]) else None
        # Some releases leave the number at 0, and only the group of all ranks is sure to be the same for all.
        if rank is not None and number and int(call[4]) >= table.size({rank}):
            position = CollectivePosition(rank, cite(log, event), number, name=call[1].lower(), size=call[3])
            calls.setdefault((call[4], number), {})[rank] = position
    for _, by_rank in sorted(calls.items()):
        if len({(each.name, each.size) for each in by_rank.values()}) > 1:
            return list(by_rank.values())
    return []


def _from_flight_records(logs: list[LogEvidence]) -> tuple[list[CollectivePosition], set[int]]:
    groups: dict[str, _Records] = {}
    members: dict[str, list[int]] = {}
    for log in logs:
        if log.flight_record and log.rank is not None:
            members.update(log.flight_record.members)
            for each in log.flight_record.collectives:
                groups.setdefault(each.group, {}).setdefault(log.rank, (log, []))[1].append(each)
    stuck = {group: _positions_in(group, records) for group, records in groups.items()}
    waiting = {position.rank for positions in stuck.values() for position in positions if position.waiting}

    def holds_the_origin(group: str) -> tuple[bool, bool, int]:
        # A rank that is late here because it waits in another group is a victim of that group.
        positions = stuck[group]
        is_stuck = any(position.waiting for position in positions)
        passes_blame = any(not position.waiting and position.rank in waiting for position in positions)
        return is_stuck, not passes_blame, len(positions)

    origin = max(stuck, key=holds_the_origin, default=None)
    return (stuck[origin], set(members.get(origin, ()))) if origin is not None else ([], set())


def _positions_in(group: str, records: _Records) -> list[CollectivePosition]:
    calls = (entry for _, entries in records.values() for entry in entries if not _POINT_TO_POINT.search(entry.name))
    by_number = group_by(calls, lambda entry: entry.number)
    disputed = min((same[0].number for same in by_number if len({entry.name for entry in same}) > 1), default=None)
    positions = []
    for rank, (log, entries) in records.items():
        pending = (each for each in entries if (each.number == disputed if disputed else not each.done))
        entry = next(pending, None)
        shown = entry or entries[-1]
        state = "is in" if entry else "last finished"
        citation = Citation(source=log.source, text=f"rank {rank} {state} {shown.name} #{shown.number} {shown.shapes}")
        location = location_in(entry.frames) if entry else None
        positions.append(
            CollectivePosition(rank, citation, shown.number, bool(entry), group, shown.name, shown.shapes, location)
        )
    furthest = max(position.number for position in positions)
    if not any(position.waiting for position in positions):
        # Gloo retires a collective that failed, so only the counts show who was left waiting.
        for position in positions:
            position.waiting = position.number == furthest and any(each.number < furthest for each in positions)
    return positions


def _out_of_step(waiters: list[CollectivePosition], tally: ClueCounter) -> list[CollectivePosition] | None:
    """Return the minority that waits in another collective than the rest (empty in a tie), or None if all agree."""
    if any(_POINT_TO_POINT.search(waiter.name or "") for waiter in waiters):
        return None
    named = [waiter for waiter in waiters if waiter.name] or waiters
    keys = [(each.number, each.name, each.size if each.name in _SAME_SIZE_EVERYWHERE else None) for each in named]
    counts = Counter(keys).most_common()
    if len(counts) == 1:
        return None
    usual = named[keys.index(counts[0][0])]
    odd = [waiter for waiter, key in zip(named, keys, strict=True) if key != counts[0][0]]
    same_number = odd[0].number == usual.number
    if same_number and odd[0].name == usual.name:
        difference = f"passed {odd[0].size} to {odd[0].describe()}, and rank {usual.rank} passed {usual.size}"
    else:
        difference = f"waits in {odd[0].describe()}, and rank {usual.rank} in {usual.describe()}"
    # With different numbers and one kind of collective, a fault in mid-transfer may have let some ranks through.
    weight = DECISIVE if same_number else STRONG + 1 if odd[0].name != usual.name else STRONG - 1
    proof = same_number and usual.group is not None and odd[0].group is not None
    summary = f"The ranks are out of step: rank {odd[0].rank} {difference}."
    tally.add_clue("code.collective_mismatch", weight, [odd[0].citation, usual.citation], summary, proof=proof)
    return odd if counts[0][1] > counts[1][1] else []


def _count_late(
    late: list[CollectivePosition], absent: list[int], waiters: list[CollectivePosition], tally: ClueCounter
) -> None:
    ranks = name_ranks([position.rank for position in late] or absent)
    evidence = [*(position.citation for position in late[:2]), waiters[0].citation]
    what = "had not entered" if late else "did not report waiting in"
    summary = f"{ranks.capitalize()} {what} {waiters[0].describe()} when the others gave up: busy or stuck elsewhere."
    tally.establish("late_rank", evidence[0])
    tally.add_clue("code.slow_rank", 1.5 if late else 0.7, evidence, summary)


def _conclude(
    analysis: LogAnalysis, positions: list[CollectivePosition], culprits: list[CollectivePosition], absent: list[int]
) -> None:
    blamed = {position.rank for position in culprits}
    parties = [Party(role="culprit", ranks=absent, state="reported nothing")] if absent else []
    culprits_first = sorted(positions, key=lambda each: each.rank not in blamed)
    for alike in group_by(culprits_first, lambda each: (each.rank in blamed, each.describe(), each.location)):
        first, ranks = alike[0], sorted(each.rank for each in alike)
        party = Party(role="culprit" if first.rank in blamed else "waiting", ranks=ranks, state=first.describe())
        party.location = first.location
        party.place = analysis.table.of_rank(first.rank).host if len(ranks) == 1 else None
        parties.append(party)
    analysis.result.parties = parties
    if blamed or absent:
        analysis.blame(analysis.table.of_rank(min(blamed or absent)), culprits[0].location if culprits else None)
