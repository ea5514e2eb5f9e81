"""Makes the record of a command, with its fingerprint and without its secrets."""

import os
from collections.abc import Mapping

from msgspec import structs

from stallwart.evidence.history import Fingerprint
from stallwart.evidence.machine import Machine
from stallwart.history.commands import command_key, program_of
from stallwart.history.hosts import this_host
from stallwart.history.records import Kind, RunRecord
from stallwart.history.surroundings import Sighting, Surroundings
from stallwart.privacy import gate

_MOST_WORDS, _LONGEST_WORD = 400, 2000


class Draft:
    def __init__(self, command: list[str], directory: str | None, environment: Mapping[str, str]) -> None:
        self._directory, self._environment = directory, environment
        self._words = gate.clean_command(command, environment)
        self._surroundings = Surroundings(command, directory, environment)
        self._described: tuple[Sighting | None, Machine | None, Fingerprint] = (None, None, {})

    def begin(self, record_id: str, kind: Kind, began_at: float) -> RunRecord:
        return RunRecord(
            id=record_id,
            kind=kind,
            command=[word[:_LONGEST_WORD] for word in self._words[:_MOST_WORDS]],
            directory=self._directory,
            host=this_host(self._environment),
            began_at=began_at,
            command_key=command_key(self._words, self._directory, self._environment),
            program=program_of(self._words, self._directory),
        )

    def describe(self, sighting: Sighting) -> None:
        """A stalled file system can block this."""
        if sighting != self._described[0]:
            machine, fingerprint = self._surroundings.describe(sighting)
            self._described = sighting, gate.clean(machine), gate.clean(fingerprint)

    def finish(self, record: RunRecord, sighting: Sighting | None) -> RunRecord:
        """Return the record as it may be stored. Without a sighting no file is read, and the last one stands."""
        if sighting:
            self.describe(sighting)
        _, machine, fingerprint = self._described
        return structs.replace(gate.clean(record), machine=machine, fingerprint=fingerprint)


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None
