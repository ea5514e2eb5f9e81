"""Reaches every piece of text in a structure, whatever fields it may gain."""

import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

Value = TypeVar("Value")
_IDENTIFIERS = {"cause", "check", "id", "kind", "rules", "run_id"}
"""Fields that hold our own keys, which must stay as they are."""


def map_text(value: Value, change: Callable[[str], str]) -> Value:
    """Return a copy with each string changed."""
    return map_labelled(value, lambda _, text: change(text))


def map_labelled(value: Value, change: Callable[[str, str], str]) -> Value:
    """The same, where the change depends on the name of the field or key that holds the string."""

    def walk(part: Any, label: str) -> Any:
        if isinstance(part, str):
            return change(label, part)
        if isinstance(part, Struct):
            labels = {name: f"{label}_name" if name == "name" else name for name in _fields_with_text(type(part))}
            fields = {name: walk(getattr(part, name), own) for name, own in labels.items()}
            return structs.replace(part, **fields) if fields else part
        if isinstance(part, dict):
            return {walk(key, label): walk(item, key if isinstance(key, str) else label) for key, item in part.items()}
        if isinstance(part, list | tuple | set) and not _is_numbers(part):
            return type(part)(walk(item, label) for item in part)
        return part

    return typing.cast(Value, walk(value, ""))


def labelled_text(value: object) -> set[tuple[str, str]]:
    """Return each string with its label."""
    found = set()

    def note(label: str, text: str) -> str:
        found.add((label, text))
        return text

    map_labelled(value, note)
    return found


def _is_numbers(values: Any) -> bool:
    """The members of a process group are listed by each of them, a million numbers for a thousand ranks."""
    return isinstance(values, list) and set(map(type, values)) <= {int, float}


@functools.cache
def _fields_with_text(kind: type[Struct]) -> list[str]:
    return [
        field.name for field in structs.fields(kind) if field.name not in _IDENTIFIERS and _may_hold_text(field.type)
    ]


def _may_hold_text(hint: Any) -> bool:
    if typing.get_origin(hint) is Literal or hint in (int, float, bool, type(None), Ellipsis):
        return False
    return any(map(_may_hold_text, arguments)) if (arguments := typing.get_args(hint)) else True
