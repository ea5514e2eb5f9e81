"""Reads the dumps of PyTorch's flight recorder, pickled or as JSON, one file for each rank."""

import re
from collections import deque
from typing import Any

import msgspec
from msgspec import Struct

from stallwart.evidence.log import FlightRecord, LogEvidence, LogFrame, LoggedCollective
from stallwart.probe.recorder import settle_batches

MOST_PER_GROUP = 40
_MOST_ENTRIES, _MOST_GROUPS, _MOST_FRAMES = 20_000, 64, 40
_TRAILING_NUMBER = re.compile(r"(\d{1,6})(?:\.[A-Za-z][\w]{0,8}){0,2}$")
_TRANSFER = re.compile(r"(send|recv) \d{1,7}(?:->|<-)(\d{1,7})$")


class _Frame(Struct):
    filename: str = ""
    line: int | None = None
    name: str | None = None


class _Entry(Struct):
    profiling_name: str
    process_group: Any = None
    pg_id: int | None = None
    collective_seq_id: int | None = None
    p2p_seq_id: int | None = None
    seq_id: int = 0
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    input_sizes: Any = None
    frames: Any = None

    @property
    def group(self) -> str:
        named = self.process_group[0] if isinstance(self.process_group, list) and self.process_group else None
        return named[:64] if named and isinstance(named, str) else str(self.pg_id or 0)


class _Status(Struct):
    last_enqueued_collective: int = 0
    last_completed_collective: int = 0


def is_flight_record(document: object) -> bool:
    return isinstance(document, dict) and "version" in document and ("entries" in document or "pg_status" in document)


def read_flight_record(source: str, document: dict[str, Any]) -> LogEvidence:
    """Raises msgspec.ValidationError when the entries are not of a known form."""
    raw_entries = settle_batches(msgspec.convert(document.get("entries", []), list[dict[Any, Any]])[-_MOST_ENTRIES:])
    entries = msgspec.convert(raw_entries, list[_Entry], strict=False)
    collectives = [(at, entry) for at, entry in enumerate(entries) if not (entry.is_p2p or _peer_in(entry))]
    transfers = [(at, entry) for at, entry in enumerate(entries) if _peer_in(entry)]
    members = _members(document.get("pg_config"))
    record = FlightRecord(
        collectives=_around_the_oldest_pending(collectives, MOST_PER_GROUP),
        members=members,
        transfers=_around_the_oldest_pending(transfers, 1),
        counts=_counts(document.get("pg_status"), entries, list(members)),
        mixed=sorted({entry.group for entry in entries if entry.is_p2p or entry.p2p_seq_id})[:_MOST_GROUPS],
    )
    found = _TRAILING_NUMBER.search(source)
    notes = [] if found else [f"{source} was not compared with other ranks: its name does not end in its rank."]
    return LogEvidence(source=source, rank=int(found[1]) if found else None, flight_record=record, notes=notes)


def _around_the_oldest_pending(entries: list[tuple[int, _Entry]], most_done: int) -> list[LoggedCollective]:
    pending: dict[str, list[tuple[int, _Entry]]] = {}
    done: dict[str, deque[tuple[int, _Entry]]] = {}
    for position, entry in entries:
        if entry.group in done or len(done) < _MOST_GROUPS:
            finished = done.setdefault(entry.group, deque(maxlen=most_done))
            (finished if _is_done(entry) else pending.setdefault(entry.group, [])).append((position, entry))
    return [_collective(*each) for group in done for each in (*done[group], *pending.get(group, [])[:MOST_PER_GROUP])]


def _counts(status: object, entries: list[_Entry], names: list[str]) -> dict[str, tuple[int, int]]:
    """The counts go by an id that is the rank's own. Ids and numbered names both rise as groups are made."""
    by_id = msgspec.convert(status or {}, dict[int, _Status], strict=False, str_keys=True)
    named = {entry.pg_id: entry.group for entry in entries}
    if len(names) == len(by_id) and all(name.isdecimal() and len(name) < 8 for name in names):
        in_order = dict(zip(sorted(by_id), sorted(names, key=int), strict=True))
        if all(named.get(number, name) == name for number, name in in_order.items()):
            named.update(in_order.items())
    return {
        named[number]: (each.last_enqueued_collective, each.last_completed_collective)
        for number, each in list(by_id.items())[:_MOST_GROUPS]
        if number in named
    }


def _peer_in(entry: _Entry) -> re.Match[str] | None:
    return _TRANSFER.search(entry.profiling_name[:80])


def _is_done(entry: _Entry) -> bool:
    # Gloo's entries stay "scheduled" for ever. NCCL retires an entry also when it has timed out.
    return entry.state == "completed" or (entry.retired and not entry.profiling_name.startswith("nccl"))


def _collective(position: int, entry: _Entry) -> LoggedCollective:
    frames = msgspec.convert(entry.frames[:_MOST_FRAMES] if isinstance(entry.frames, list) else [], list[_Frame])
    sizes = entry.input_sizes[0] if isinstance(entry.input_sizes, list) and entry.input_sizes else None
    transfer = _peer_in(entry)
    number = entry.p2p_seq_id if transfer else entry.collective_seq_id
    return LoggedCollective(
        group=entry.group,
        number=entry.seq_id if number is None else number,
        name=transfer[1] if transfer else entry.profiling_name[:80].rpartition(":")[2],
        position=position,
        peer=int(transfer[2]) if transfer else None,
        shapes=str(msgspec.convert(sizes[:8], list[int])) if isinstance(sizes, list) else "",
        done=_is_done(entry),
        frames=[LogFrame(frame.filename[:400], frame.line, frame.name and frame.name[:200]) for frame in frames],
    )


def _members(config: object) -> dict[str, list[int]]:
    members = {}
    for group, settings in list(config.items())[:_MOST_GROUPS] if isinstance(config, dict) else ():
        ranks = settings.get("ranks") if isinstance(settings, dict) else None
        if isinstance(group, str) and isinstance(ranks, str):
            members[group] = [int(rank) for rank in re.findall(r"\d{1,7}", ranks[:1_000_000])]
    return members
