"""The SQLite file: its tables, its limits and its lock. It has a rollback journal, since WAL fails on NFS."""

import collections
import contextlib
import errno
import os
import random
import re
import sqlite3
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
from msgspec import structs

from stallwart.errors import UserError
from stallwart.history.records import DETAILS, RunRecord, is_alive, own_mark

VERSION = 1
KEPT_RECORDS, KEPT_TRIALS, KEPT_LANDMARKS = 3000, 200, 500
KEPT_SECONDS = 2 * 366 * 86400
KEPT_DETAIL_BYTES = 32 << 20
_PRUNE_EVERY = 20
_STALE_LOCK_SECONDS, _EMPTY_LOCK_SECONDS = 60.0, 5.0
_OUTLINE = rb'\{"schema":1,"id":[^\x00-\x1f]{0,4000}?"writer":(?:null|"[^"]*")\}'
_TABLES = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL, outcome TEXT NOT NULL,
        host TEXT, command_key TEXT NOT NULL, began_at REAL NOT NULL, written_at REAL NOT NULL, outline TEXT NOT NULL
    )""",
    "CREATE TABLE details (number INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE, bytes INTEGER, json TEXT)",
    # What an earlier release saved is taken in only once, also if its record is deleted later.
    "CREATE TABLE known_files (name TEXT PRIMARY KEY)",
)


class NewerStore(UserError):
    """Raised for a database that a later release has written."""


@contextlib.contextmanager
def opened(path: Path, timeout: float) -> Iterator["Database"]:
    """Lock the database, for one transaction. Raises OSError, sqlite3.Error or NewerStore."""
    with locked(path.with_suffix(".lock"), timeout) as has_locks:
        if not path.exists():
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
        with connected(path, timeout, "mode=rw" if has_locks else "mode=rw&nolock=1") as database:
            if not database.version:
                database.execute("PRAGMA auto_vacuum = FULL")
            for setting in ("journal_mode = DELETE", "secure_delete = ON", "foreign_keys = ON"):
                database.execute(f"PRAGMA {setting}")
            database.execute("BEGIN")
            for statement in () if database.version else (*_TABLES, f"PRAGMA user_version = {VERSION}"):
                database.execute(statement)
            yield database
            database.execute("COMMIT")


@contextlib.contextmanager
def connected(path: Path, timeout: float, options: str = "mode=ro") -> Iterator["Database"]:
    """Open it without the lock. To read it so works also on a full disk or in a read-only directory."""
    uri = f"file:///{quote(os.fsencode(path.as_posix().lstrip('/')), safe='/:')}?{options}"
    with contextlib.closing(Database(uri, uri=True, timeout=timeout, isolation_level=None)) as database:
        database.text_factory = bytes
        version = database.version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise NewerStore(f"{path} has format {version}, and this release reads {VERSION}; upgrade Stallwart", 1)
        yield database


def damage_in(path: Path) -> bool:
    """Say whether the file is damaged. One that is locked or unreadable is not."""
    try:
        with connected(path, 0) as database:
            collections.deque(database.records(in_full=True), maxlen=0)
            return database.unreadable > 0 or database.execute("PRAGMA integrity_check").fetchall() != [(b"ok",)]
    except sqlite3.Error as error:
        return is_damage(error)


def is_damage(error: Exception) -> bool:
    return type(error) is sqlite3.DatabaseError or "no such" in str(error)


def salvage(path: Path) -> list[RunRecord]:
    """Return the records that can be saved. The file's bytes are searched too: SQLite stops at a damaged page."""
    found = {}
    for match in re.finditer(_OUTLINE, path.read_bytes()):
        with contextlib.suppress(msgspec.MsgspecError, ValueError):
            record = msgspec.json.decode(match[0], type=RunRecord)
            found[record.id] = structs.replace(record, number=None)
    for in_full in (False, True):
        with contextlib.suppress(sqlite3.Error), connected(path, 0) as database:
            for record in database.records(in_full=in_full):
                found[record.id] = record
    return sorted(found.values(), key=lambda record: (record.number is None, record.number, record.began_at))


def saved_name(path: str) -> str:
    """Return the name of the run's directory for one of its incidents, or of the file of a stress result."""
    saved = Path(path)
    return saved.name if saved.suffix == ".json" else saved.parent.name


class Database(sqlite3.Connection):
    """An open database, with its queries."""

    version = 0
    unreadable = 0
    """Rows that were passed over."""

    def put(self, record: RunRecord) -> None:
        known = self.execute("SELECT number, written_at FROM runs WHERE id = ?", (record.id,)).fetchone()
        if known and known[1] > record.written_at:
            return
        fields = structs.asdict(record)
        details = msgspec.json.encode({name: fields.pop(name) for name in DETAILS})
        row = (record.id, record.kind, record.outcome, record.host, record.command_key, record.began_at)
        number = self.execute(
            "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (known[0] if known else record.number, *row, record.written_at, msgspec.json.encode(fields).decode()),
        ).lastrowid
        self.execute("INSERT OR REPLACE INTO details VALUES (?, ?, ?)", (number, len(details), details.decode()))
        for path in record.incident_folders:
            self.execute("INSERT OR IGNORE INTO known_files VALUES (?)", (saved_name(path),))
        if not known and (number or 0) % _PRUNE_EVERY == 0:
            self.prune()

    def records(self, *, in_full: bool = False, only: str | None = None) -> Iterator[RunRecord]:
        details = "(SELECT json FROM details WHERE details.number = runs.number)" if in_full else "NULL"
        query = f"SELECT number, outline, {details} FROM runs" + (" WHERE id = ?" if only else "")
        for number, outline, more in self.execute(query, (only,) if only else ()):
            try:
                record = msgspec.json.decode(outline[:-1] + b"," + more[1:] if more else outline, type=RunRecord)
            except (msgspec.MsgspecError, ValueError, TypeError):
                self.unreadable += 1
                continue
            record.number = number
            yield record

    def delete(self, record: RunRecord) -> None:
        self.execute("DELETE FROM runs WHERE id = ?", (record.id,))

    def known_files(self) -> set[str]:
        return {name.decode(errors="replace") for (name,) in self.execute("SELECT name FROM known_files")}

    def prune(self) -> None:
        """Delete old records. Landmarks stay longer: notes, and each command's last good run on each host."""
        landmarks = """SELECT number FROM (
            SELECT number, max(began_at) AS time FROM runs WHERE kind = 'run' AND outcome = 'worked'
            GROUP BY command_key, host UNION SELECT number, began_at FROM runs WHERE kind = 'note'
        ) ORDER BY time DESC LIMIT ?"""
        newest = "SELECT number FROM runs WHERE (kind = 'trial') = ? AND began_at > ? ORDER BY began_at DESC LIMIT ?"
        oldest = time.time() - KEPT_SECONDS
        self.execute(
            "DELETE FROM runs WHERE " + " AND ".join(f"number NOT IN ({kept})" for kept in (landmarks, newest, newest)),
            (KEPT_LANDMARKS, False, oldest, KEPT_RECORDS, True, oldest, KEPT_TRIALS),
        )
        room = KEPT_DETAIL_BYTES
        for number, size in self.execute("SELECT number, bytes FROM details ORDER BY number DESC").fetchall():
            if (room := room - size) < 0:
                self.execute("DELETE FROM details WHERE number <= ?", (number,))
                break
        self.execute("DELETE FROM known_files WHERE rowid <= (SELECT max(rowid) FROM known_files) - ?", (KEPT_RECORDS,))


@contextlib.contextmanager
def locked(path: Path, timeout: float) -> Iterator[bool]:
    """Hold the lock, and say whether the file system has locks for SQLite too. Raises OSError, or TimeoutError."""
    descriptor = _create_lock(path, timeout)
    mark = own_mark().encode()
    try:
        with open(descriptor, "wb", buffering=0) as file:
            file.write(mark)
            has_locks = _has_locks(descriptor)
        yield has_locks
    finally:
        with contextlib.suppress(OSError):
            if path.read_bytes() in (mark, b""):  # or it was taken from us while we were suspended
                path.unlink()


def _create_lock(path: Path, timeout: float) -> int:
    end = time.monotonic() + timeout
    while True:
        try:
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            if _remove_if_stale(path):
                continue
            if time.monotonic() > end:
                raise TimeoutError(errno.ETIMEDOUT, "another process holds its lock") from None
            time.sleep(random.uniform(0.002, 0.03))


def _remove_if_stale(path: Path) -> bool:
    try:
        mark, age = path.read_bytes(), time.time() - path.stat().st_mtime
        too_old = abs(age) > (_STALE_LOCK_SECONDS if mark else _EMPTY_LOCK_SECONDS)
        if (too_old or is_alive(mark.decode(errors="replace")) is False) and path.read_bytes() == mark:
            path.unlink()
            return True
    except FileNotFoundError:
        pass
    return False


def _has_locks(descriptor: int) -> bool:
    """Say whether POSIX locks work. They do not on Lustre without `flock`, or on NFS without its lock daemon."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
