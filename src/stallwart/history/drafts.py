"""Begins the record of a command."""

import os
import socket
from collections.abc import Mapping

from stallwart.history.commands import command_key, program_of
from stallwart.history.records import Kind, RunRecord
from stallwart.privacy.secrets import Scrubber

_MOST_WORDS, _LONGEST_WORD = 400, 2000


def new_record(
    record_id: str,
    kind: Kind,
    began_at: float,
    command: list[str],
    directory: str | None,
    scrubber: Scrubber,
    environment: Mapping[str, str] = os.environ,
) -> RunRecord:
    """The scrubber learns the command's secrets, so that it finds them in the job's other texts too."""
    words = scrubber.command(command)
    return RunRecord(
        id=record_id,
        kind=kind,
        command=[word[:_LONGEST_WORD] for word in words[:_MOST_WORDS]],
        directory=directory,
        host=socket.gethostname(),
        began_at=began_at,
        command_key=command_key(words, directory, environment),
        program=program_of(words, directory),
    )


def working_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None
