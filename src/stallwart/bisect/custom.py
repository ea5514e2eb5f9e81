"""The user's own switches, from `--switch` and from a TOML file."""

import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from stallwart.bisect.switches import Switch, already_set
from stallwart.diagnose.knowledge import Knowledge
from stallwart.errors import UserError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SCHEMA = 1
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class _Entry(Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    variables: dict[str, str | int] = {}
    unset: list[str] = []
    arguments: list[str] = []
    cause: str | None = None
    covers: list[str] = []
    implies: str = "The job fails only without this change."
    cost: str = ""
    fix: str | None = None


class _File(Struct, forbid_unknown_fields=True):
    schema: int = SCHEMA
    switch: list[_Entry] = []


def users_switches(
    texts: list[str], file: Path | None, knowledge: Knowledge, environment: Mapping[str, str]
) -> list[Switch]:
    """Raises UserError."""
    entries = [("--switch", _parse(text, number)) for number, text in enumerate(texts, 1)]
    entries += [(f"{file}: switch {entry.name!r}", entry) for entry in _read(file)] if file else []
    for source, entry in entries:
        if problem := _find_problem(entry, knowledge):
            raise UserError(f"{source}: {problem}")
    return [_switch(entry, environment) for _, entry in entries]


def _parse(text: str, number: int) -> _Entry:
    """Read assignments and then arguments, as a shell does."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"--switch {text!r}: {error}") from None
    entry = _Entry(name=f"own-{number}")
    while words and (name := words[0].partition("=")[0]) != words[0] and _VARIABLE.fullmatch(name):
        entry.variables[name] = words.pop(0).partition("=")[2]
    if words and not words[0].startswith("-"):
        raise UserError(f"--switch takes NAME=VALUE or an option of the command, such as --no-amp, not {words[0]!r}")
    entry.arguments = words
    return entry


def _read(file: Path) -> list[_Entry]:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if document.get("schema", SCHEMA) != SCHEMA:
            raise UserError(f"{file}: schema {document['schema']} is unknown; this version reads schema {SCHEMA}")
        return msgspec.convert(document, _File).switch
    except OSError as error:
        raise UserError(f"cannot read the switches in {file}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{file} is not a valid file of switches: {error}") from None


def _find_problem(entry: _Entry, knowledge: Knowledge) -> str | None:
    if not re.fullmatch(r"[\w.-]{1,60}", entry.name):
        return "a name has only letters, digits, dots and hyphens"
    if not (entry.variables or entry.unset or entry.arguments):
        return "it changes nothing"
    for name in (*entry.variables, *entry.unset):
        if not _VARIABLE.fullmatch(name) or name.startswith("STALLWART_"):
            return f"{name!r} is not a variable that a switch can change"
    if any("\0" in str(value) for value in (*entry.variables.values(), *entry.arguments)):
        return "it holds a null character"
    if entry.cause and entry.cause not in knowledge.causes:
        return f"there is no cause {entry.cause!r}; take one from docs/causes.md"
    return None


def _switch(entry: _Entry, environment: Mapping[str, str]) -> Switch:
    variables: dict[str, str | None] = {name: str(value) for name, value in entry.variables.items()}
    variables |= dict.fromkeys(entry.unset)
    return Switch(
        name=entry.name,
        variables=variables,
        arguments=tuple(entry.arguments),
        causes=(entry.cause,) if entry.cause else (),
        implies=entry.implies,
        cost=entry.cost,
        fix=entry.fix,
        covers=frozenset(entry.covers),
        skipped=None if entry.arguments else already_set(variables, environment),
        is_users=True,
    )
