"""Reaches every piece of text in a structure, whatever fields it may gain."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

Value = TypeVar("Value")
_IDENTIFIERS = {"candidate", "cause", "check", "id", "kind", "rules", "run_id", "switch"}
"""Fields that hold our own keys, which must stay as they are."""


def map_text(value: Value, change: Callable[[str], str]) -> Value:
    """Return a copy with each string changed."""
    return map_labelled(value, lambda _, text: change(text))


def map_labelled(
    value: Value,
    change: Callable[[str, str], str],
    *,
    keys: bool = True,
    commands: Callable[[list[str]], list[str]] | None = None,
) -> Value:
    """The same, where the change depends on the name of the field or key that holds the string.

    Without `keys`, those of dictionaries stay. `commands` changes the words of each command, together.
    """

    def walk(part: Any, label: str) -> Any:
        if isinstance(part, str):
            return change(label, part)
        if isinstance(part, Struct):
            labels = {name: f"{label}_name" if name == "name" else name for name in _fields_with_text(type(part))}
            fields = {name: walk(getattr(part, name), own) for name, own in labels.items()}
            return structs.replace(part, **fields) if fields else part
        if isinstance(part, dict):
            return {
                walk(key, label) if keys else key: walk(item, key if isinstance(key, str) else label)
                for key, item in part.items()
            }
        if commands and label == "command" and isinstance(part, list):
            return commands(part)
        if isinstance(part, list | tuple | set | frozenset) and not _is_numbers(part):
            items = [walk(item, label) for item in part]
            return part._make(items) if hasattr(part, "_make") else type(part)(items)
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            names = [field.name for field in dataclasses.fields(part) if field.name not in _IDENTIFIERS]
            return dataclasses.replace(part, **{name: walk(getattr(part, name), name) for name in names})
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
    if typing.get_origin(hint) is dict and typing.get_origin(typing.get_args(hint)[1]) is Literal:
        return False  # our own ids, each with one of our own words
    return any(map(_may_hold_text, arguments)) if (arguments := typing.get_args(hint)) else True
