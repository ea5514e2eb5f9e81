"""The place in the job's directory where its supervisors meet."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any, cast

from stallwart.cluster.messages import (
    CoordinatorState,
    NodeCommand,
    NodeEvidence,
    NodeReport,
    SharedDiagnosis,
    decode,
    encode,
)
from stallwart.util import files
from stallwart.util.election import Election

_JOB = re.compile(r"[0-9a-f]{12}")


def new_job_id() -> str:
    return os.urandom(6).hex()


class SharedStore:
    """Reads and writes the files through which the supervisors talk. Each call may raise OSError, or never return."""

    def __init__(self, job_folder: Path) -> None:
        self._folder = job_folder / ".board"
        self._nodes = self._folder / "nodes"
        self.election = Election(self._folder, "lead-{}")

    def latest_state(self) -> tuple[int, CoordinatorState | None]:
        """Return the term, 0 before the first, and what its coordinator has last written."""
        term = self.election.latest_term()
        state = decode(self.election.read(term), CoordinatorState) if term else None
        return term, state if state is None or _JOB.fullmatch(state.job or "0" * 12) else None

    def claim(self, term: int, state: CoordinatorState) -> bool:
        return self.election.claim(term, encode(state))

    def post(self, term: int, state: CoordinatorState) -> None:
        self.election.publish(term, encode(state))

    def report(self, summary: NodeReport) -> bool:
        """Say whether the place for it was there already."""
        was_there = self._nodes.is_dir()
        files.replace(self._nodes / summary.name, encode(summary))
        return was_there

    def summaries(self) -> dict[str, NodeReport | None]:
        return {name: decode(files.read(self._nodes / name), NodeReport) for name in files.names_in(self._nodes)}

    def remove(self, name: str) -> None:
        """This does a living supervisor no harm, as it writes again."""
        files.remove(self._nodes / name)

    def give_command(self, job: str, number: int, command: NodeCommand) -> bool:
        return files.create(self._folder / job / f"order-{number}", encode(command))

    def command(self, job: str, number: int) -> NodeCommand | None:
        return decode(files.read_afresh(self._folder / job / f"order-{number}"), cast("type[Any]", NodeCommand))

    def hand_over(self, job: str, number: int, speaker: str, evidence: NodeEvidence) -> None:
        files.replace(self._folder / job / f"dossier-{number}-{speaker}", encode(evidence))

    def take_evidence(self, job: str, number: int, speaker: str) -> NodeEvidence | None:
        path = self._folder / job / f"dossier-{number}-{speaker}"
        if evidence := decode(files.read_afresh(path), NodeEvidence):
            files.remove(path)
        return evidence

    def share_diagnosis(self, job: str, number: int, verdict: SharedDiagnosis) -> None:
        files.create(self._folder / job / f"verdict-{number}", encode(verdict))

    def verdict(self, job: str, number: int) -> SharedDiagnosis | None:
        return decode(files.read_afresh(self._folder / job / f"verdict-{number}"), SharedDiagnosis)

    def clear_earlier_runs(self) -> None:
        for name in filter(_JOB.fullmatch, files.names_in(self._folder)):
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def take_down(self, term: int) -> None:
        """For a supervisor that has been alone. Whatever another has put here since stays."""
        with contextlib.suppress(OSError):
            self._nodes.rmdir()
            self.election.remove(term)
            self._folder.rmdir()
