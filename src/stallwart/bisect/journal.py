"""Keeps the trials of a search on disk, so that the same command goes on where it stopped."""

import contextlib
import fcntl
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from stallwart.bisect.plan import Plan
from stallwart.bisect.records import Trial
from stallwart.bisect.search import BisectSettings
from stallwart.errors import UserError
from stallwart.privacy import gate
from stallwart.terminal.console import to_json
from stallwart.util.files import make_folder, state_home, write_whole
from stallwart.util.text import printable

SCHEMA = 1
KEPT_SEARCHES = 20
_FILE = "journal.json"
_DIRECTORY_NAME = re.compile(r"\d{8}-\d{6}-\d{6}-[0-9a-f]{16}")
_SOURCES = (".py", ".sh", ".toml", ".yaml", ".yml")
_LARGEST_SOURCE = 1 << 20


class Contents(Struct, kw_only=True):
    """The JSON of a journal."""

    schema: int = SCHEMA
    command: list[str]
    began_at: float
    seed: int
    """Of the coin flips, so that an interrupted trial is repeated with the same switch."""
    finished: bool = False
    trials: list[Trial] = []


class _Version(Struct):
    schema: int


def read_contents(file: Path) -> Contents:
    """Raises UserError for a file that is damaged or from a newer release, and leaves it alone."""
    try:
        data = file.read_bytes()
        if (schema := msgspec.json.decode(data, type=_Version).schema) != SCHEMA:
            raise UserError(f"{file} has schema {schema}; this version reads {SCHEMA}. Upgrade, or add --fresh")
        return msgspec.json.decode(data, type=Contents)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UserError(f"{file} is damaged ({error}). Add --fresh to begin a new search") from None


def identify(settings: BisectSettings, plan: Plan, steering: dict[str, str]) -> str:
    """Return the key of a search. It changes with whatever would make earlier trials invalid."""
    facts = (
        gate.clean_command(settings.command), os.getcwd(), socket.gethostname(), sorted(steering.items()),
        [(switch.name, switch.change) for switch in plan.switches.values()],
        settings.hang_timeout, settings.hard_timeout, settings.min_rate, gate.clean_command([settings.reset or ""])[0],
    )  # fmt: skip
    digest = hashlib.sha256(ascii(facts).encode())
    for word in settings.command:
        with contextlib.suppress(OSError):
            if word.endswith(_SOURCES) and os.path.isfile(word):
                with open(word, "rb") as source:
                    digest.update(source.read(_LARGEST_SOURCE))
    return digest.hexdigest()[:16]


class SearchJournal:
    """Opens the unfinished search with this key, or begins one. Raises OSError where nothing can be stored."""

    def __init__(self, key: str, command: list[str], *, fresh: bool) -> None:
        home = state_home() / "bisect"
        make_folder(home)
        latest = max((file.parent for file in home.glob(f"*-{key}/{_FILE}")), default=None)
        if latest and not _lock(latest):
            raise UserError(f"another `stallwart bisect` is at work on this command, in {latest}")
        earlier = read_contents(latest / _FILE) if latest and not fresh else None
        if latest and earlier and not earlier.finished:
            self.directory, self.contents = latest, earlier
            return
        now = time.time()
        self.directory = home / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1e6):06}-{key}"
        self.directory.mkdir(mode=0o700)
        _lock(self.directory)
        shown = [printable(word, keep_lines=True) for word in gate.clean_command(command)]
        self.contents = Contents(command=shown, began_at=now, seed=secrets.randbits(48))
        self.save()
        for old in sorted(path for path in home.iterdir() if _DIRECTORY_NAME.fullmatch(path.name))[:-KEPT_SEARCHES]:
            with contextlib.suppress(OSError):
                if _lock(old):
                    shutil.rmtree(old)

    def save(self) -> None:
        """Write it durably, since the next trial may take the machine down."""
        write_whole(self.directory / _FILE, to_json(self.contents), durably=True)


def _lock(directory: Path) -> bool:
    """Lock the directory until this process ends. Say whether it was free."""
    descriptor = os.open(directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return False
    except OSError:  # a file system without locks
        pass
    return True
