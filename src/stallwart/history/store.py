"""The user's history: `list_runs` and `find_run` read it, `save` adds to it, and `forget` and `repair` maintain it.

A record is first a file in the inbox, which needs no lock. Whoever gets the lock moves it into the database.
"""

import contextlib
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from stallwart.errors import UserError
from stallwart.history.database import NewerStore, connected, damage_in, is_damage, locked, opened, salvage, saved_name
from stallwart.history.records import SCHEMA, RunRecord, is_alive, new_id, this_host
from stallwart.privacy import gate
from stallwart.util import files
from stallwart.util.background import BackgroundCall

MOST_WAITING = 3000
LOCK_TIMEOUT = 2.0
STORE_ERRORS = (OSError, sqlite3.Error, NewerStore)
"""All that a locked, damaged, newer, read-only or full store raises."""
_HEARTBEAT_TIMEOUT = 300.0
"""A supervisor writes at least once a minute."""
_LONGEST_NOTE = 300


@dataclass
class StoredRuns:
    """The records that could be read."""

    records: list[RunRecord] = field(default_factory=list)
    """The oldest first."""
    trouble: str | None = None
    """Why some may be missing."""


def database_path() -> Path:
    return files.state_home() / "history" / "history.sqlite"


def _inbox() -> Path:
    return database_path().with_name("inbox")


def _names_in_inbox() -> list[str]:
    try:
        return sorted(os.listdir(_inbox()))
    except OSError:
        return []


def deposit(record: RunRecord) -> None:
    """Put a record without secrets into the inbox, which waits for no lock. Raises OSError."""
    _make_directory()
    record.written_at = record.written_at or time.time()
    # Each version has its own name, so whoever removes an older one cannot remove a newer one.
    path = _inbox() / f"{record.id}@{record.written_at:.6f}.json"
    # If the machine freezes, a running job's copy is its last.
    files.replace(path, msgspec.json.encode(record), durably=record.outcome == "running")
    names = _names_in_inbox()
    outdated = [name for name in names if name.startswith(f"{record.id}@") and name < path.name]
    for name in outdated + names[:-MOST_WAITING]:
        files.remove(path.parent / name)


def _waiting(most: int | None = None) -> dict[Path, RunRecord]:
    """Return the inbox's records by file. Files that are unreadable, or of a newer release, are left alone."""
    inbox, found = _inbox(), {}
    for path in (inbox / name for name in _names_in_inbox() if name.endswith(".json")):
        with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
            record = msgspec.json.decode(path.read_bytes(), type=RunRecord)
            if record.schema == SCHEMA:
                found[path] = record
        if len(found) == most:
            break
    return found


def take_in(patience: float = LOCK_TIMEOUT, *, most: int | None = None, with_old_files: bool = False) -> None:
    """Move the inbox's records into the database, which numbers them. If that fails, they stay in the inbox."""
    with contextlib.suppress(*STORE_ERRORS):
        _make_directory()
        with opened(database_path(), patience) as database:
            waiting = _waiting(most)
            records = list(waiting.values())
            if with_old_files:
                records += _old_files(database.known_files(), records)
            for record in sorted(records, key=lambda record: record.began_at):
                database.put(record)
        for path in waiting:
            files.remove(path)


def save(record: RunRecord, patience: float = LOCK_TIMEOUT) -> None:
    """Store a record, and number it if the database is free. Raises OSError."""
    deposit(record)
    take_in(patience, with_old_files=not database_path().exists())


def save_if_possible(record: RunRecord) -> None:
    with contextlib.suppress(OSError):
        BackgroundCall(lambda: save(record, LOCK_TIMEOUT / 4)).result_unless_stalled(LOCK_TIMEOUT)


def _make_directory() -> None:
    directory = database_path().parent
    if sys.platform != "win32" and os.geteuid() == 0:
        nearest = next(path for path in (directory, *directory.parents) if path.exists())
        if "SUDO_UID" in os.environ and nearest.stat().st_uid != 0:
            raise PermissionError(1, "files that root made there would lock its owner out")
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)


def _old_files(known: set[str], recorded: list[RunRecord]) -> list[RunRecord]:
    home = files.state_home()
    if not any(os.path.exists(home / directory) for directory in ("runs", "stress")):
        return []
    from stallwart.history.legacy import unrecorded

    names = {name for record in recorded for name in (record.id, *map(saved_name, record.incident_folders))}
    return unrecorded(home, known | names)


def read(
    *, in_full: bool = False, only: str | None = None, patience: float = LOCK_TIMEOUT, with_old_files: bool = True
) -> StoredRuns:
    """Return whatever can be read: of all records, or of the one with this id. Raises only NewerStore."""
    # The inbox is read first, so that a record that moves to the database meanwhile is not missed.
    deposited = [record for record in _waiting().values() if only in (None, record.id)]
    loaded, known = _read_database(in_full, only, patience)
    records = {record.id: record for record in loaded.records}
    for record in deposited:
        stored = records.setdefault(record.id, record)
        if record.written_at > stored.written_at:
            record.number, records[record.id] = stored.number, record
    if with_old_files and only not in records:
        records |= {each.id: each for each in _old_files(known, list(records.values())) if only in (None, each.id)}
    loaded.records = sorted(records.values(), key=lambda record: record.began_at)
    for record in loaded.records:
        if record.outcome == "running":
            alive = is_alive(record.writer or "")
            if alive is False or (alive is None and time.time() - record.written_at >= _HEARTBEAT_TIMEOUT):
                record.outcome = "lost"
    return loaded


def _read_database(in_full: bool, only: str | None, timeout: float) -> tuple[StoredRuns, set[str]]:
    path, loaded = database_path(), StoredRuns()
    try:
        if not path.stat().st_size:
            return loaded, set()
    except (FileNotFoundError, NotADirectoryError):
        return loaded, set()
    except OSError as error:
        return StoredRuns(trouble=_describe(error)), set()
    for opening in (opened, connected):
        try:
            with opening(path, timeout / 2) as database:
                loaded = StoredRuns()
                for record in database.records(in_full=in_full, only=only):  # those before a damaged page are kept
                    loaded.records.append(record)
                if database.unreadable:
                    loaded.trouble = _describe(sqlite3.DatabaseError(f"unreadable records: {database.unreadable}"))
                return loaded, database.known_files()
        except (OSError, sqlite3.Error) as error:
            loaded.trouble = _describe(error)
    return loaded, set()


def _describe(error: Exception) -> str:
    if is_damage(error):
        return f"{database_path()} is damaged ({error}); `stallwart history --repair` saves what it can"
    return f"{database_path()} cannot be read: {getattr(error, 'strerror', None) or error}"


def read_all(*, in_full: bool = False) -> StoredRuns:
    """Read everything, after giving a number to whatever lacks one."""
    loaded = read(in_full=in_full)
    if any(record.number is None for record in loaded.records) and not loaded.trouble:
        take_in(with_old_files=True)
        return read(in_full=in_full)
    return loaded


def list_runs(*, in_full: bool = True) -> list[RunRecord]:
    """Return the records of every kind but trials, the newest first. Without `in_full` they lack `records.DETAILS`."""
    return [each for each in reversed(read_all(in_full=in_full).records) if each.kind != "trial"]


def find_run(name: str | None) -> RunRecord:
    """Return the record with this number, id or beginning of an id. None or "last": the latest run."""
    loaded = read_all()
    records = loaded.records
    if name in (None, "last"):
        jobs = [record for record in records if record.kind in ("run", "attach")]
        found = (jobs or [record for record in records if record.kind == "stress"])[-1:]
        absent = "no run has been recorded yet; start one with `stallwart run -- COMMAND`"
    else:
        found = [record for record in records if name in (record.name, record.id, f"#{record.name}")]
        found = found or [record for record in records if name and len(name) > 7 and record.id.startswith(name)]
        absent = f"there is no run {name}; `stallwart history` lists them"
    if not found:
        raise UserError(f"{absent}. {loaded.trouble}" if loaded.trouble else absent)
    if len(found) > 1:
        raise UserError(f"{len(found)} runs have an id that begins with {name}; give its number")
    return next(iter(read(in_full=True, only=found[0].id).records), found[0])


def record_bisection(command: list[str], began_at: float, summary: str, report: dict[str, Any]) -> None:
    """Add the verdict of `bisect`, which has just ended in this directory. Trouble with the store is passed over."""
    from stallwart.history.drafts import Draft, working_directory

    draft = Draft(command, working_directory(), os.environ)
    record = draft.begin(new_id("bisect", began_at), "bisect", began_at)
    record.ended_at, record.summary, record.bisection = time.time(), summary, report
    save_if_possible(draft.finish(record, None))


@contextlib.contextmanager
def _as_user_error(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot {action} in {database_path().parent}: {reason}", 1) from None


def add_note(text: str, host: str | None, moment: float | None) -> RunRecord:
    if not 0 < len(text := " ".join(text.split())) <= _LONGEST_NOTE:
        raise UserError(f'--note takes up to {_LONGEST_NOTE} characters, such as "swapped the RAM"')
    known = {record.host for record in read_all().records}
    if host and host not in {*known, this_host()}:
        raise UserError(f"--host {host}: the history knows no host of that name")
    moment = time.time() if moment is None else moment
    note = RunRecord(id=new_id("note", moment), kind="note", began_at=moment, ended_at=moment, summary=text)
    note.host = host or this_host()
    with _as_user_error("save the note"):
        save(note := gate.clean(note))
    return find_run(note.id)


def forget(record: RunRecord) -> None:
    """Delete the record, and its incidents unless they were saved in a directory of the user's choice."""
    import shutil

    if record.outcome == "running":
        raise UserError(f"run {record.name} is still running")
    with _as_user_error("delete the record"):
        with opened(database_path(), LOCK_TIMEOUT) as database:
            database.delete(record)
        for path in map(Path, record.incident_folders):
            if path.parent.parent == files.state_home() / "runs":
                shutil.rmtree(path.parent, ignore_errors=True)
            elif path.parent == files.state_home() / "stress":
                path.unlink(missing_ok=True)


def repair() -> tuple[Path, int] | None:
    """Set a damaged database aside, and start another with what it still yields. Return its new name and that count."""
    path = database_path()
    if not read(in_full=True).trouble and not (path.exists() and damage_in(path)):
        return None
    aside = path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.sqlite")
    with _as_user_error("repair the database"):
        with locked(path.with_suffix(".lock"), LOCK_TIMEOUT):
            if not damage_in(path):
                raise UserError(f"{path} is not damaged, but it cannot be read now", 1)
            path.rename(aside)
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}-journal").rename(f"{aside}-journal")
        records = salvage(aside)
        with opened(path, LOCK_TIMEOUT) as database:
            for record in records:
                database.put(record)
    return aside, len(records)
