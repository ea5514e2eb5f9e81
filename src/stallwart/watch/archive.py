"""Saves incidents, so that they can be read and diagnosed again later."""

import re
import shutil
from pathlib import Path

import msgspec

from stallwart.diagnosis import Incident
from stallwart.evidence.bundle import Evidence
from stallwart.storage import state_home, write_whole
from stallwart.terminal.console import to_json

KEPT_RUNS = 100
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d+(-[0-9a-f]{4})?")


class Archive:
    """The folder of one run's incidents. It is made when the first one happens."""

    def __init__(self, folder: Path | None, run_id: str) -> None:
        self._is_default = folder is None
        self._folder = folder or state_home() / "runs" / run_id

    def save(self, incident: Incident, evidence: Evidence, output: bytes) -> Path:
        """Raises OSError when the folder is unwritable or the disk is full."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._new_folder()
        self.update(folder, incident, evidence)
        write_whole(folder / "output.log", output)
        if self._is_default:
            self._prune()
        return folder

    @staticmethod
    def update(folder: Path, incident: Incident, evidence: Evidence) -> None:
        write_whole(folder / "diagnosis.json", to_json(incident))
        write_whole(folder / "evidence.json", msgspec.json.encode(evidence))

    def _new_folder(self) -> Path:
        number = 1
        while True:
            try:
                (folder := self._folder / f"incident-{number}").mkdir(mode=0o700)
                return folder
            except FileExistsError:  # of an earlier run, or of another node
                number += 1

    def _prune(self) -> None:
        runs = sorted(path for path in self._folder.parent.iterdir() if _RUN_NAME.fullmatch(path.name))
        for old in runs[:-KEPT_RUNS]:
            shutil.rmtree(old, ignore_errors=True)
