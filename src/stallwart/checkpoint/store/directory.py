"""A directory of checkpoints. Ranks write into a hidden draft, and whoever finds it complete gives it its name.

Nobody waits for anybody, so this works the same in a living job and after its death.
"""

import contextlib
import itertools
import os
import re
import shutil
from pathlib import Path

from stallwart.checkpoint.store import files, locks, part
from stallwart.checkpoint.store import part as pickles
from stallwart.checkpoint.store.snapshot import OTHER_RANKS, OUTLINE, Item, name_for_rank

MANIFEST = "stallwart.json"
METADATA = ".metadata"
_CHECKPOINT = re.compile(r"step-(\d{8,})")
_DRAFT = re.compile(r"\.step-(\d{8,})\.([0-9a-f]+)\.of-(\d+)\.draft")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def draft_of(folder: Path, step: int, run: str, ranks: int) -> Path:
    """The run is in the name, so that parts of two attempts never make up one checkpoint."""
    return folder / f".step-{step:08d}.{run}.of-{ranks}.draft"


def steps_in(folder: Path) -> list[int]:
    """Newest first. One that has lost its manifest is still known as ours by its first part."""
    named = (int(match[1]) for name in os.listdir(folder) if (match := _CHECKPOINT.fullmatch(name)))
    signs = (MANIFEST, part.record_name(0))
    return sorted((step for step in named if any((path_of(folder, step) / s).exists() for s in signs)), reverse=True)


def drafts_in(folder: Path) -> list[tuple[int, Path]]:
    return [(int(match[1]), folder / name) for name in os.listdir(folder) if (match := _DRAFT.fullmatch(name))]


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
            stored = [pickles.Stored(Item(*fields), file) for record in records for fields, file in record["items"]]
            outlines = [(file, item.start, item.length) for item, file in stored if item.name == OUTLINE]
            stored = [each for each in stored if each.item.name != OUTLINE]
            checksums[METADATA] = files.write_durably(draft / METADATA, pickles.metadata(_by_name(stored)))
            files.write_record(draft / MANIFEST, step=step, run=run, ranks=ranks, files=checksums, outlines=outlines)
            files.sync_folder(draft)
            target = path_of(draft.parent, step)
            if os.path.lexists(target) and draft.exists():
                set_aside(target, "replaced")
            draft.rename(target)
            files.sync_folder(draft.parent)


def _by_name(stored: list[pickles.Stored]) -> dict[str, list[pickles.Stored]]:
    values: dict[str, list[pickles.Stored]] = {}
    owners: dict[str, int] = {}
    for item, file in sorted(stored, key=lambda each: each.item.owner):
        if owners.setdefault(item.name, item.owner) != item.owner:
            path = [OTHER_RANKS, str(item.owner), *item.path]
            item = item._replace(name=name_for_rank(item.name, item.owner), path=path)
        values.setdefault(item.name, []).append(pickles.Stored(item, file))
    return values


def set_aside(path: Path, why: str) -> Path:
    names = (path.with_name(f"{path.name}.{why}{f'-{number}' if number else ''}") for number in itertools.count())
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def prune(folder: Path, keep: int) -> None:
    steps = steps_in(folder)
    for step in steps[keep:]:
        _remove(folder, step)
    clear_drafts(folder, before=steps[0] if steps else 0)


def clear_drafts(folder: Path, *, before: float) -> None:
    for step, draft in drafts_in(folder):
        if step < before:
            shutil.rmtree(draft, ignore_errors=True)


def make_room(folder: Path) -> int | None:
    """Give up the oldest checkpoint and return its step, but only if the newest is another one, and sound."""
    steps = steps_in(folder)
    if len(steps) < 2:
        return None
    newest = path_of(folder, steps[0])
    try:
        files.verify(newest, files.read_record(newest / MANIFEST)["files"])
    except files.Damaged:
        return None
    return steps[-1] if _remove(folder, steps[-1]) else None


def _remove(folder: Path, step: int) -> bool:
    """It first becomes a draft that can never be complete, so that a kill leaves no half of a checkpoint."""
    path, doomed = path_of(folder, step), draft_of(folder, 0, os.urandom(8).hex(), 0)
    try:
        if path.is_symlink():
            return False
        path.rename(doomed)
    except OSError:  # another rank was quicker
        return False
    shutil.rmtree(doomed, ignore_errors=True)
    return True
