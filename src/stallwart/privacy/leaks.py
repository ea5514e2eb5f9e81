"""Takes a run's own secrets out of a saved incident. A report made later, in another shell, would not know them."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from stallwart.evidence.bundle import Evidence
from stallwart.privacy.secrets import Scrubber
from stallwart.privacy.structures import map_text
from stallwart.storage import write_whole


def remove_from_evidence(evidence: Evidence, environment: Mapping[str, str], command: list[str]) -> None:
    scrubber = _knowing(environment, command)
    if scrubber.known:
        clean = map_text(evidence, scrubber.without_known)
        for name, value in msgspec.structs.asdict(clean).items():
            setattr(evidence, name, value)


def remove_from_output(file: Path, output: bytes, environment: Mapping[str, str], command: list[str]) -> None:
    scrubber = _knowing(environment, command)
    if any(os.fsencode(value) in output for value in scrubber.known):
        with contextlib.suppress(OSError):
            write_whole(file, os.fsencode(scrubber.without_known(os.fsdecode(output))))


def _knowing(environment: Mapping[str, str], command: list[str]) -> Scrubber:
    scrubber = Scrubber(environment)
    scrubber.learn_command(command)
    return scrubber
