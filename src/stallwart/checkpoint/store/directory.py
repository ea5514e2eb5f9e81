"""A directory of checkpoints. Ranks write into a hidden draft, and the one that finds it complete renames it.

No rank waits for another, so this works the same in a running job and after a crash.
"""

import contextlib
import itertools
import os
import re
import shutil
from pathlib import Path

from stallwart.checkpoint.store import files, locks, part
from stallwart.checkpoint.store.part import Stored
from stallwart.checkpoint.store.snapshot import OTHER_RANKS, OUTLINE, Item, name_for_rank
from stallwart.util.files import sync

MANIFEST = "stallwart.json"
METADATA = ".metadata"
_CHECKPOINT = re.compile(r"step-(\d{8,})")
_DRAFT = re.compile(r"\.step-(\d{8,})\.([0-9a-f]+)\.of-(\d+)\.draft")


def path_of(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}"


def draft_of(directory: Path, step: int, run: str, ranks: int) -> Path:
    """The run is in the name, so that parts of two attempts never make up one checkpoint."""
    return directory / f".step-{step:08d}.{run}.of-{ranks}.draft"


def steps_in(directory: Path) -> list[int]:
    """Return the steps on disk, newest first. A checkpoint without its manifest is recognised by its first part."""
    named = (int(match[1]) for name in os.listdir(directory) if (match := _CHECKPOINT.fullmatch(name)))
    markers = (MANIFEST, part.record_name(0))
    return sorted(
        (step for step in named if any((path_of(directory, step) / s).exists() for s in markers)), reverse=True
    )


def drafts_in(directory: Path) -> list[tuple[int, Path]]:
    return [(int(match[1]), directory / name) for name in os.listdir(directory) if (match := _DRAFT.fullmatch(name))]


def commit(draft: Path) -> None:
    """Make a checkpoint of a draft, if every rank's part is there."""
    match = _DRAFT.fullmatch(draft.name)
    assert match
    step, run, ranks = int(match[1]), match[2], int(match[3])
    # Another rank may get there first, and a part may be damaged. The draft is then gone, or is cleared away later.
    with contextlib.suppress(FileNotFoundError, files.Damaged):
        if not ranks or not set(os.listdir(draft)).issuperset(map(part.record_name, range(ranks))):
            return
        with locks.holding(draft.parent / locks.COMMIT):
            records = [files.read_record(draft / part.record_name(rank)) for rank in range(ranks)]
            checksums = {name: checksum for record in records for name, checksum in record["files"].items()}
            stored = [Stored(Item(*fields), file) for record in records for fields, file in record["items"]]
            outlines = [(file, item.start, item.length) for item, file in stored if item.name == OUTLINE]
            stored = [each for each in stored if each.item.name != OUTLINE]
            checksums[METADATA] = files.write_durably(draft / METADATA, part.metadata_pickle(_by_name(stored)))
            files.write_record(draft / MANIFEST, step=step, run=run, ranks=ranks, files=checksums, outlines=outlines)
            sync(draft)
            target = path_of(draft.parent, step)
            if os.path.lexists(target) and draft.exists():
                set_aside(target, "replaced")
            draft.rename(target)
            sync(draft.parent)


def _by_name(stored: list[Stored]) -> dict[str, list[Stored]]:
    values: dict[str, list[Stored]] = {}
    owners: dict[str, int] = {}
    for item, file in sorted(stored, key=lambda each: each.item.owner):
        if owners.setdefault(item.name, item.owner) != item.owner:
            path = [OTHER_RANKS, str(item.owner), *item.path]
            item = item._replace(name=name_for_rank(item.name, item.owner), path=path)
        values.setdefault(item.name, []).append(Stored(item, file))
    return values


def set_aside(path: Path, why: str) -> Path:
    names = (path.with_name(f"{path.name}.{why}{f'-{number}' if number else ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def prune(directory: Path, keep: int) -> None:
    steps = steps_in(directory)
    for step in steps[keep:]:
        _remove(directory, step)
    clear_drafts(directory, before=steps[0] if steps else 0)


def clear_drafts(directory: Path, *, before: float) -> None:
    for step, draft in drafts_in(directory):
        if step < before:
            shutil.rmtree(draft, ignore_errors=True)


def make_room(directory: Path) -> int | None:
    """Delete the oldest checkpoint and return its step, but only if a newer one is intact."""
    steps = steps_in(directory)
    if len(steps) < 2:
        return None
    newest = path_of(directory, steps[0])
    try:
        files.verify(newest, files.read_record(newest / MANIFEST)["files"])
    except files.Damaged:
        return None
    return steps[-1] if _remove(directory, steps[-1]) else None


def _remove(directory: Path, step: int) -> bool:
    """Rename it to a draft that can never be complete, then delete it, so that a kill leaves no partial checkpoint."""
    path, renamed = path_of(directory, step), draft_of(directory, 0, os.urandom(8).hex(), 0)
    try:
        if path.is_symlink():
            return False
        path.rename(renamed)
    except OSError:  # another rank was quicker
        return False
    shutil.rmtree(renamed, ignore_errors=True)
    return True
