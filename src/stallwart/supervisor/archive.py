"""Saves incidents, without secrets, so that they can be read and diagnosed again later."""

import re
import shutil
import time
from pathlib import Path

import psutil

from stallwart.callbacks import new_run_id
from stallwart.diagnosis import Incident
from stallwart.evidence.bundle import Evidence
from stallwart.privacy import gate
from stallwart.terminal.console import to_compact_json, to_json
from stallwart.util.background import BackgroundCall
from stallwart.util.files import state_home, write_whole

KEPT_RUNS = 100
_DEADLINE = 10.0
_CLOCK_SLACK = 2.0
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\d+(-[0-9a-f]{4})?")


class Archive:
    """The directory of one run's incidents. It is made when the first one happens."""

    def __init__(self, folder: Path | None, run_id: str | None = None) -> None:
        self._is_default = folder is None
        self._folder = folder or state_home() / "runs" / (run_id or new_run_id())

    def save(self, incident: Incident, evidence: Evidence, output: bytes) -> Path:
        """Raises OSError when the directory is unwritable or stalled, or the disk is full."""
        log = gate.clean_output(output)  # first, since it may label a secret that stands alone in the others
        files = _documents(incident, evidence) | {"output.log": log}
        return BackgroundCall(lambda: self._add(files)).result(_DEADLINE)

    def _add(self, files: dict[str, bytes]) -> Path:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = self._new_folder()
        _write(folder, files)
        if self._is_default:
            self._prune()
        return folder

    @staticmethod
    def update(folder: Path, incident: Incident, evidence: Evidence) -> None:
        files = _documents(incident, evidence)
        BackgroundCall(lambda: _write(folder, files)).result(_DEADLINE)

    def _new_folder(self) -> Path:
        number = 1
        while True:
            try:
                (folder := self._folder / f"incident-{number}").mkdir(mode=0o700)
                return folder
            except FileExistsError:  # of an earlier run, or of another node
                number += 1

    def _prune(self) -> None:
        """A long run begins before many short ones, so the order is that of the last incident."""
        runs = [path for path in self._folder.parent.iterdir() if _RUN_NAME.fullmatch(path.name)]
        for old in sorted(runs, key=lambda run: (_changed_at(run), run.name))[:-KEPT_RUNS]:
            if old != self._folder and not _is_running(old.name):
                shutil.rmtree(old, ignore_errors=True)


def _changed_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:  # another run is pruning too
        return 0


def _is_running(run_id: str) -> bool:
    """The id holds the supervisor's pid and, since pids are used again, when it began."""
    try:
        began_at = time.mktime(time.strptime(run_id[:15], "%Y%m%d-%H%M%S"))
        process = psutil.Process(int(run_id.split("-")[2]))
        return process.create_time() < began_at + _CLOCK_SLACK and "stallwart" in " ".join(process.cmdline())
    except (psutil.Error, ValueError, OverflowError):
        return False


def _documents(incident: Incident, evidence: Evidence) -> dict[str, bytes]:
    return {"diagnosis.json": to_json(incident), "evidence.json": to_compact_json(evidence)}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        write_whole(folder / name, data)
