"""Each record is first a file of its own, which needs no lock. It waits there while the database cannot be had."""

import contextlib
import os
from pathlib import Path

import msgspec

from stallwart.history.records import SCHEMA, RunRecord

MOST_WAITING = 3000


class Inbox:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, record: RunRecord) -> None:
        """Each copy has its own name, so whoever takes in an older one cannot delete a newer one."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._folder / f"{record.id}@{record.written_at:.6f}.json"
        draft = path.with_suffix(".tmp")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                file.write(msgspec.json.encode(record))
                if record.outcome == "running":  # if the machine freezes, this copy is the last
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        names = self._names()
        outdated = [name for name in names if name.startswith(f"{record.id}@") and name < path.name]
        self.remove([self._folder / name for name in outdated + names[:-MOST_WAITING]])

    def waiting(self, most: int | None = None) -> dict[Path, RunRecord]:
        """What a newer release has left here, and what cannot be read, stays untouched."""
        found = {}
        for path in (self._folder / name for name in self._names() if name.endswith(".json")):
            with contextlib.suppress(OSError, ValueError, msgspec.MsgspecError):
                record = msgspec.json.decode(path.read_bytes(), type=RunRecord)
                if record.schema == SCHEMA:
                    found[path] = record
            if len(found) == most:
                break
        return found

    @staticmethod
    def remove(paths: list[Path]) -> None:
        for path in paths:
            with contextlib.suppress(OSError):
                path.unlink()

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self._folder))
        except OSError:
            return []
