"""Checks that several commands share."""

import math
import sys
from pathlib import Path

from stallwart.errors import UserError

_UNITS = {"s": 1, "m": 60, "h": 3600}


def read_seconds(text: str | float) -> float:
    """Read "90", "90s", "10m" or "2h". Raises ValueError."""
    word = str(text).strip()
    unit = _UNITS.get(word[-1:])
    try:
        value = float(word[:-1] if unit else word) * (unit or 1)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError(f"{word!r} is not a time above zero, such as 90, 10m or 2h")
    return value


def seconds(text: str | float) -> float:
    """The same, as a parser for Typer."""
    try:
        return read_seconds(text)
    except ValueError as error:
        import typer

        raise typer.BadParameter(str(error)) from None


def require_place_for(option: str, file: Path) -> None:
    if file.is_dir():
        raise UserError(f"{option} {file} is a folder")
    if not file.absolute().parent.is_dir():
        raise UserError(f"{option} {file} is in a folder that does not exist")


def require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise UserError(f"`stallwart {command}` needs Linux or WSL; explain, report, history and diff read files here")
