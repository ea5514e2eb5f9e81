"""Removes secrets from all the texts of something that is about to be stored."""

import functools
from typing import TypeVar

import msgspec
from msgspec import Struct

from stallwart.privacy.secrets import Scrubber

Stored = TypeVar("Stored", bound=Struct)


def scrubbed(value: Stored, scrubber: Scrubber) -> Stored:
    """Also replaces the bytes of paths and arguments that are not UTF-8, which JSON cannot hold."""

    @functools.cache
    def clean(text: str) -> str:
        return scrubber.text(text.encode(errors="replace").decode())

    def walk(part: object) -> object:
        if isinstance(part, str):
            return clean(part)
        if isinstance(part, dict):
            return {walk(name): walk(item) for name, item in part.items()}
        return [walk(item) for item in part] if isinstance(part, list | tuple) else part

    return msgspec.convert(walk(msgspec.to_builtins(value)), type(value))
