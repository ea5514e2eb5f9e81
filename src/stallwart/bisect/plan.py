"""Which switches a search has, built in or the user's own, which can apply, and in what order they are tried."""

import fnmatch
import graphlib
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from stallwart.bisect.records import Trial, TrialFailure
from stallwart.bisect.switches import BLOCKING, Switch, already_set
from stallwart.diagnose.knowledge import Knowledge
from stallwart.errors import UserError
from stallwart.probe.switches import LOADED, NO_CUDNN, NO_PINNING, NO_WORKERS

SCHEMA = 1
_WEIGHTS = {"confirmed": 8.0, "likely": 4.0, "possible": 2.0}
_UNREACHED = {
    NO_CUDNN: "the probe saw no import of PyTorch",
    NO_PINNING: "the job pins no memory",
    NO_WORKERS: "the job has no DataLoader with workers",
}
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Plan:
    """The switches of one search, and the order in which to try them."""

    def __init__(self, switches: list[Switch]) -> None:
        self.switches = {switch.name: switch for switch in switches}

    def is_narrower(self, one: str, other: str) -> bool:
        return one in self.switches[other].covers

    def are_alike(self, one: str, other: str) -> bool:
        family = self.switches[one].family
        return family is not None and family == self.switches[other].family

    def arrange(self, baselines: list[Trial]) -> list[Switch]:
        """Return the switches, the most probable first. Those that the baseline rules out are marked as skipped."""
        failures = [trial.failure for trial in baselines if trial.failure]
        notes = {note for trial in baselines for note in trial.probe_notes}
        arranged = []
        for switch in self.switches.values():
            if failures and switch.in_pytorch and switch.name not in notes:
                switch = structs.replace(switch, skipped=_why_unreached(switch, notes))
            if not switch.only_if_suspected or any(_is_suspected(switch, failure) for failure in failures):
                arranged.append(switch)
        return sorted(arranged, key=lambda switch: (not switch.is_users, -_priority(switch, failures)))


def _why_unreached(switch: Switch, notes: set[str]) -> str:
    if LOADED not in notes:
        return "the probe does not load in this job, as under python -I, in a container or without Python"
    return _UNREACHED[switch.name if NO_CUDNN in notes else NO_CUDNN]


def _is_suspected(switch: Switch, failure: TrialFailure) -> bool:
    return failure.symptom in switch.symptoms and switch.causes[0] in failure.causes


def _priority(switch: Switch, failures: list[TrialFailure]) -> float:
    total = 0.0
    for failure in failures:
        if switch.name == BLOCKING and failure.symptom == "cuda_fault":
            total += 100  # cure or not, it gives the error's true line
        total += failure.symptom in switch.symptoms
        for position, (cause, confidence) in enumerate(failure.causes.items(), 1):
            if cause in switch.causes:
                total += _WEIGHTS[confidence] / position / (1 if cause == switch.causes[0] else 2)
    return total


def make_plan(
    own: list[Switch],
    built_in: list[Switch],
    knowledge: Knowledge,
    environment: Mapping[str, str],
    *,
    only: list[str],
    skip: list[str],
) -> Plan:
    """Join all switches and choose among them. `only` and `skip` hold names or patterns. Raises UserError."""
    switches: list[Switch] = []
    for switch in (*own, *built_in, *_workarounds(knowledge, environment)):
        duplicate = next((index for index, other in enumerate(switches) if _is_same(switch, other)), None)
        if duplicate is None:
            switches.append(switch)
        elif not switches[duplicate].causes:
            switches[duplicate] = structs.replace(switch, is_users=True, only_if_suspected=False)
    _check(switches, [*only, *skip])
    typed = [each.name for each in switches if any(_is_same(each, one) for one in own if one.name.startswith("own-"))]
    if only and not any(_matches(name, only) for name in typed):
        only = [*only, *typed]  # a --switch is meant to be tried
    chosen = [each for each in switches if _matches(each.name, only or ["*"]) and not _matches(each.name, skip)]
    if not chosen:
        raise UserError("--skip leaves no switch to try")
    return Plan([structs.replace(switch, only_if_suspected=False) for switch in chosen] if only else chosen)


def _workarounds(knowledge: Knowledge, environment: Mapping[str, str]) -> Iterator[Switch]:
    for cause in knowledge.causes.values():
        if cause.switch:
            yield Switch(
                name=cause.id,
                variables=dict(cause.switch.variables),
                causes=(cause.id,),
                symptoms=tuple(cause.switch.symptoms),
                implies=cause.summary,
                cost=f"{cause.switch.cost[:1].upper()}{cause.switch.cost[1:]}.",
                skipped=already_set(cause.switch.variables, environment),
                only_if_suspected=True,
            )


def _is_same(one: Switch, other: Switch) -> bool:
    return (one.variables, one.arguments, one.in_pytorch) == (other.variables, other.arguments, other.in_pytorch)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _check(switches: list[Switch], patterns: list[str]) -> None:
    names = [switch.name for switch in switches]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"two switches are named {repeated}")
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            raise UserError(f"there is no switch {pattern!r}. Choose from {', '.join(names)}.")
    try:
        graphlib.TopologicalSorter({switch.name: switch.covers for switch in switches}).prepare()
    except graphlib.CycleError as error:
        raise UserError(f"switches cannot cover each other: {', '.join(error.args[1])}") from None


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
    """Read the switches of `--switch` and `--switches`. Raises UserError."""
    entries = [("--switch", _parse(text, number)) for number, text in enumerate(texts, 1)]
    entries += [(f"{file}: switch {entry.name!r}", entry) for entry in _read(file)] if file else []
    return [_switch(source, entry, knowledge, environment) for source, entry in entries]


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
        document = msgspec.toml.decode(file.read_text(encoding="utf-8-sig"))
        if document.get("schema", SCHEMA) != SCHEMA:
            raise UserError(f"{file}: schema {document['schema']} is unknown; this version reads schema {SCHEMA}")
        return msgspec.convert(document, _File).switch
    except OSError as error:
        raise UserError(f"cannot read the switches in {file}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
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


def _switch(source: str, entry: _Entry, knowledge: Knowledge, environment: Mapping[str, str]) -> Switch:
    if problem := _find_problem(entry, knowledge):
        raise UserError(f"{source}: {problem}")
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
