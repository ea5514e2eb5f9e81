"""The place in the job's folder where its supervisors meet."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, cast

from stallwart import shared_files
from stallwart.cluster.messages import Bulletin, Dossier, Order, Summary, Verdict, decode, encode

_BULLETIN = re.compile(r"lead-(\d{1,9})")
_JOB = re.compile(r"[0-9a-f]{12}")


def new_job_id() -> str:
    return os.urandom(6).hex()


class Board:
    """Each call may raise OSError, or never return."""

    def __init__(self, job_folder: Path) -> None:
        self._folder = job_folder / ".board"
        self._nodes = self._folder / "nodes"

    def latest_bulletin(self) -> tuple[int, Bulletin | None]:
        """Return the term of office, 0 before the first, and what its leader has last written."""
        term = max(self._terms(), default=0)
        bulletin = decode(shared_files.read(self._folder / f"lead-{term}"), Bulletin) if term else None
        return term, bulletin if bulletin is None or _JOB.fullmatch(bulletin.job or "0" * 12) else None

    def _terms(self) -> list[int]:
        return [int(found[1]) for name in shared_files.names_in(self._folder) if (found := _BULLETIN.fullmatch(name))]

    def claim(self, term: int, bulletin: Bulletin) -> bool:
        won = shared_files.create(self._folder / f"lead-{term}", encode(bulletin))
        for old in self._terms() if won else ():
            if old < term:
                shared_files.remove(self._folder / f"lead-{old}")
        return won

    def post(self, term: int, bulletin: Bulletin) -> None:
        shared_files.replace(self._folder / f"lead-{term}", encode(bulletin))

    def report(self, summary: Summary) -> bool:
        """Say whether the place for it was there already."""
        was_there = self._nodes.is_dir()
        shared_files.replace(self._nodes / summary.name, encode(summary))
        return was_there

    def summaries(self) -> dict[str, Summary | None]:
        return {
            name: decode(shared_files.read(self._nodes / name), Summary) for name in shared_files.names_in(self._nodes)
        }

    def strike(self, name: str) -> None:
        """This does a living supervisor no harm, as it writes again."""
        shared_files.remove(self._nodes / name)

    def give_order(self, job: str, number: int, order: Order) -> bool:
        return shared_files.create(self._folder / job / f"order-{number}", encode(order))

    def order(self, job: str, number: int) -> Order | None:
        return decode(shared_files.read_afresh(self._folder / job / f"order-{number}"), cast("type[Any]", Order))

    def hand_over(self, job: str, number: int, speaker: str, dossier: Dossier) -> None:
        shared_files.replace(self._folder / job / f"dossier-{number}-{speaker}", encode(dossier))

    def take_dossier(self, job: str, number: int, speaker: str) -> Dossier | None:
        path = self._folder / job / f"dossier-{number}-{speaker}"
        if dossier := decode(shared_files.read_afresh(path), Dossier):
            shared_files.remove(path)
        return dossier

    def pronounce(self, job: str, number: int, verdict: Verdict) -> None:
        shared_files.create(self._folder / job / f"verdict-{number}", encode(verdict))

    def verdict(self, job: str, number: int) -> Verdict | None:
        return decode(shared_files.read_afresh(self._folder / job / f"verdict-{number}"), Verdict)

    def clear_earlier_runs(self) -> None:
        for name in filter(_JOB.fullmatch, shared_files.names_in(self._folder)):
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def take_down(self, term: int) -> None:
        """For a supervisor that has been alone. Whatever another has put here since stays."""
        with contextlib.suppress(OSError):
            self._nodes.rmdir()
            shared_files.remove(self._folder / f"lead-{term}")
            self._folder.rmdir()
