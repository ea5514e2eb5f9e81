"""Reaches every piece of text in a structure, whatever fields it may gain."""

import functools
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from msgspec import Struct, structs

Value = TypeVar("Value")
_IDENTIFIERS = {"cause", "check", "id", "kind", "rules", "run_id"}
"""Fields that hold our own keys, which must stay as they are."""


def map_text(value: Value, change: Callable[[str], str]) -> Value:
    """Return a copy with each string changed."""
    return typing.cast(Value, _map(value, change))


def _map(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Struct):
        fields = {name: _map(getattr(value, name), change) for name in _fields_with_text(type(value))}
        return structs.replace(value, **fields) if fields else value
    if isinstance(value, dict):
        return {_map(key, change): _map(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple | set) and not _is_numbers(value):
        return type(value)(_map(item, change) for item in value)
    return value


def labelled_text(value: Any, label: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string, with the name of the field or key that holds it."""
    if isinstance(value, str):
        yield label, value
    elif isinstance(value, Struct):
        for name in _fields_with_text(type(value)):
            yield from labelled_text(getattr(value, name), name)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from labelled_text(key, label)
            yield from labelled_text(item, key if isinstance(key, str) else label)
    elif isinstance(value, list | tuple | set) and not _is_numbers(value):
        for item in value:
            yield from labelled_text(item, label)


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
