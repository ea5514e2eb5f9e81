"""Elects one coordinator among processes that share a directory, for `run` and for `doctor --nodes`.

Terms are numbered. Whoever creates the next term's file is its coordinator, and rewrites that file as its heartbeat.
The others time the heartbeat by their own clocks, and claim the next term when it stops.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from stallwart.util import files


@dataclass
class Heartbeat:
    """Another process's heartbeats, timed by our own clock, and only while we could have seen them."""

    beat: int
    interval: float
    live: bool = False
    """It has been seen to change, so it is no leftover."""
    silent_for: float = 0
    longest_silence: float = 0
    """Shows how long this file system can take to pass a change on."""

    def listen(self, beat: int, interval: float, elapsed: float) -> bool:
        """Say whether there was a new heartbeat."""
        self.silent_for += elapsed
        if beat == self.beat:
            return False
        self.longest_silence = max(self.longest_silence, min(self.silent_for, 60))
        self.beat, self.interval, self.live, self.silent_for = beat, interval, True, 0
        return True

    def has_stopped(self, least: float) -> bool:
        return self.silent_for > max(least, 2.5 * self.interval, 2 * self.longest_silence)


class Election:
    """One process's view of the terms in a directory. Each call may raise OSError, or never return."""

    def __init__(self, directory: Path, name: str, kept_terms: int = 1) -> None:
        """`name` is that of a term's file, with {} for its number."""
        self._directory, self._name, self._kept_terms = directory, name, kept_terms
        self._pattern = re.compile("([0-9]{1,9})".join(map(re.escape, name.split("{}"))))
        self._followed: tuple[int, Heartbeat] | None = None

    def latest_term(self) -> int:
        """0 before the first."""
        return max(self._terms(), default=0)

    def read(self, term: int) -> bytes | None:
        return files.read_afresh(self._file(term))

    def claim(self, term: int, state: bytes) -> bool:
        """Say whether this process has won the term. The winner removes the files of old ones."""
        won = files.create(self._file(term), state)
        for old in self._terms() if won else ():
            if old <= term - self._kept_terms:
                self.remove(old)
        return won

    def publish(self, term: int, state: bytes) -> None:
        files.replace(self._file(term), state)

    def remove(self, term: int) -> None:
        files.remove(self._file(term))

    def follow(self, term: int, beat: int, interval: float, elapsed: float) -> Heartbeat:
        """Note the count that a term's file shows, `elapsed` seconds after the last reading."""
        if self._followed is None or self._followed[0] != term:
            self._followed = term, Heartbeat(beat, interval)
        else:
            self._followed[1].listen(beat, interval, elapsed)
        return self._followed[1]

    def _file(self, term: int) -> Path:
        return self._directory / self._name.format(term)

    def _terms(self) -> list[int]:
        return [int(found[1]) for name in files.names_in(self._directory) if (found := self._pattern.fullmatch(name))]
