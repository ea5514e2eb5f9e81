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


class _Frame(Struct):
    filename: str = ""
    line: int | None = None
    name: str | None = None


class _Entry(Struct):
    profiling_name: str
    process_group: Any = None
    pg_id: int | None = None
    collective_seq_id: int | None = None
    seq_id: int = 0
    is_p2p: bool = False
    state: str = ""
    retired: bool = False
    input_sizes: Any = None
    frames: Any = None


def is_flight_record(document: object) -> bool:
    return isinstance(document, dict) and "version" in document and ("entries" in document or "pg_status" in document)


def read_flight_record(source: str, document: dict[str, Any]) -> LogEvidence:
    """Raises msgspec.ValidationError when the entries are not of a known form."""
    raw_entries = settle_batches(msgspec.convert(document.get("entries", []), list[dict[Any, Any]])[-_MOST_ENTRIES:])
    pending: dict[str, list[_Entry]] = {}
    done: dict[str, deque[_Entry]] = {}
    for entry in msgspec.convert(raw_entries, list[_Entry], strict=False):
        named = entry.process_group[0] if isinstance(entry.process_group, list) and entry.process_group else None
        group = named[:64] if named and isinstance(named, str) else str(entry.pg_id or 0)
        if entry.is_p2p or (group not in done and len(done) == _MOST_GROUPS):
            continue
        finished = done.setdefault(group, deque(maxlen=MOST_PER_GROUP))
        (finished if _is_done(entry) else pending.setdefault(group, [])).append(entry)
    collectives = [
        _collective(group, entry)
        for group in done
        for entry in (*done[group], *pending.get(group, [])[:MOST_PER_GROUP])
    ]
    found = _TRAILING_NUMBER.search(source)
    notes = [] if found else [f"{source} was not compared with other ranks: its name does not end in its rank."]
    record = FlightRecord(collectives=collectives, members=_members(document.get("pg_config")))
    return LogEvidence(source=source, rank=int(found[1]) if found else None, flight_record=record, notes=notes)


def _is_done(entry: _Entry) -> bool:
    # Gloo's entries stay "scheduled" for ever. NCCL retires an entry also when it has timed out.
    return entry.state == "completed" or (entry.retired and not entry.profiling_name.startswith("nccl"))


def _collective(group: str, entry: _Entry) -> LoggedCollective:
    frames = msgspec.convert(entry.frames[:_MOST_FRAMES] if isinstance(entry.frames, list) else [], list[_Frame])
    sizes = entry.input_sizes[0] if isinstance(entry.input_sizes, list) and entry.input_sizes else None
    return LoggedCollective(
        group=group,
        number=entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id,
        name=entry.profiling_name[:80].rpartition(":")[2],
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
