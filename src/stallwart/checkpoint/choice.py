"""Finds the newest checkpoint that is whole. The ranks share the reading, and all reach the same answer."""

import functools
from pathlib import Path
from typing import Any

from stallwart.checkpoint.notices import CheckpointError
from stallwart.checkpoint.store import files, folder
from stallwart.checkpoint.team import Team
from stallwart.terminal.stderr import say


def newest_sound(path: Path, team: Team) -> tuple[Path, dict[str, Any], dict[Path, str]] | None:
    """Return its folder, its manifest, and what is wrong with each newer one. Nothing is changed."""
    damaged: dict[Path, str] = {}
    for step in team.led_by_first(lambda: folder.steps_in(path)):
        checkpoint = folder.path_of(path, step)
        manifest, problem = team.each(functools.partial(_check_share, checkpoint, team))
        if not (problem := next(filter(None, team.gather(problem)), "")):
            return checkpoint, manifest, damaged
        damaged[checkpoint] = problem
    if damaged:
        problems = "; ".join(f"{checkpoint.name}: {problem}" for checkpoint, problem in damaged.items())
        raise CheckpointError(f"every checkpoint in {path} is damaged ({problems}). To start over, move them away.")
    return None


def _check_share(checkpoint: Path, team: Team) -> tuple[dict[str, Any], str]:
    try:
        manifest = files.read_record(checkpoint / folder.MANIFEST)
        files.verify(checkpoint, dict(list(manifest["files"].items())[team.rank :: team.size]))
    except files.Damaged as problem:
        return {}, str(problem)
    except OSError as error:
        raise CheckpointError(f"{error.filename or checkpoint} cannot be read: {error.strerror}") from None
    return manifest, ""


def set_aside(damaged: dict[Path, str], step: int) -> None:
    """Or they would count among those that are kept, in the place of good ones."""
    for checkpoint, problem in damaged.items():
        new_name = folder.set_aside(checkpoint, "damaged").name
        say(f"warning: {checkpoint} is damaged ({problem}) and is now {new_name}; resuming from step {step}")
