"""The files that earlier releases wrote, and what is lost in reading one."""

from pathlib import Path

STORED = Path(__file__).parents[1] / "stored"


def losses(stored, read, path=""):
    if isinstance(stored, dict) and isinstance(read, dict):
        return [loss for key, value in stored.items() for loss in losses(value, read.get(key), f"{path}.{key}")]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [loss for pair in zip(stored, read, strict=True) for loss in losses(*pair, path)]
    return [] if stored == read else [path]
