"""What the user does to the store: note a change, forget a run, repair the database."""

import contextlib
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from stallwart.errors import UserError
from stallwart.history import store
from stallwart.history.database import damage_in, locked, opened, salvage
from stallwart.history.records import RunRecord, new_id, this_host
from stallwart.privacy import gate
from stallwart.util.files import state_home

_LONGEST_NOTE = 300


@contextlib.contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"cannot {action} in {store.database_path().parent}: {reason}", 1) from None


def add_note(text: str, host: str | None, moment: float | None) -> RunRecord:
    if not 0 < len(text := " ".join(text.split())) <= _LONGEST_NOTE:
        raise UserError(f'--note takes up to {_LONGEST_NOTE} characters, such as "swapped the RAM"')
    known = {record.host for record in store.survey_runs().records}
    if host and host not in {*known, this_host()}:
        raise UserError(f"--host {host}: the history knows no host of that name")
    moment = time.time() if moment is None else moment
    note = RunRecord(id=new_id("note", moment), kind="note", began_at=moment, ended_at=moment, summary=text)
    note.host = host or this_host()
    with _explained("save the note"):
        store.save(note := gate.clean(note))
    return store.find_run(note.id)


def forget(record: RunRecord) -> None:
    """Delete the record, and its incidents unless they were saved in a directory of the user's choice."""
    if record.outcome == "running":
        raise UserError(f"run {record.name} is still running")
    with _explained("delete the record"):
        with opened(store.database_path(), store.PATIENCE) as database:
            database.delete(record)
        for path in map(Path, record.incident_folders):
            if path.parent.parent == state_home() / "runs":
                shutil.rmtree(path.parent, ignore_errors=True)
            elif path.parent == state_home() / "stress":
                path.unlink(missing_ok=True)


def repair() -> tuple[Path, int] | None:
    """Set a damaged database aside, and start another with what it still yields. Return its new name and that count."""
    path = store.database_path()
    if not store.read(in_full=True).trouble and not (path.exists() and damage_in(path)):
        return None
    aside = path.with_name(f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.sqlite")
    with _explained("repair the database"):
        with locked(path.with_suffix(".lock"), store.PATIENCE):
            if not damage_in(path):
                raise UserError(f"{path} is not damaged, but it cannot be read now", 1)
            path.rename(aside)
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}-journal").rename(f"{aside}-journal")
        records = salvage(aside)
        with opened(path, store.PATIENCE) as database:
            for record in records:
                database.put(record)
    return aside, len(records)
