"""Serves the names of earlier releases from `aliases.txt`, which is read only when an import or a name is missing."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PREFIX = "stallwart."


class AliasFinder:
    """Makes the modules that have moved, and gives the others a `__getattr__` for the names that have left them."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # an upgrade can leave an empty directory behind
            is_package = any(old.startswith(f"{name}.") for old in _table())
            return ModuleSpec(name, self, is_package=is_package) if name in _table() else spec  # type: ignore[arg-type]
        if spec.submodule_search_locations is None:
            spec.loader.create_module = self._with_old_names
        return spec  # type: ignore[no-any-return]

    @staticmethod
    def _with_old_names(spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = functools.partial(_resolve, spec.name)
        return module

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _MovedModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        return [each for each in dir(self) if each[0] != "_"] if name == "__all__" else _resolve(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        """A setting such as a deadline must change where it is read."""
        if name.startswith("__") or f"{self.__name__}.{name}" in _table() or not (home := _home(self.__name__, name)):
            super().__setattr__(name, value)
        else:
            setattr(*home, value)

    def __delattr__(self, name: str) -> None:
        delattr(*_home(self.__name__, name) or (None, name))

    def __dir__(self) -> list[str]:
        successor, renamed = _table()[self.__name__]
        kept = vars(importlib.import_module(successor)) if successor else ()
        return sorted({*kept, *filter(str.isidentifier, renamed)})


@functools.cache
def _table() -> dict[str, tuple[str | None, dict[str, str]]]:
    """Return, by old module, its successor and what has been renamed."""
    table: dict[str, tuple[str | None, dict[str, str]]] = {}
    with open(os.path.join(os.path.dirname(__file__), "aliases.txt"), encoding="utf-8") as file:
        lines = [line for line in file.read().replace("\n    ", " ").splitlines() if line[:1].isalpha()]
    for old, *words in map(str.split, lines):
        successor = _PREFIX + words[1] if words[:1] == ["->"] else None
        table[_PREFIX + old] = successor, dict(word.split("=") for word in words if "=" in word)
    return table


def _home(module: str, name: str) -> tuple[ModuleType, str] | None:
    successor, renamed = _table().get(module, (None, {}))
    other, _, new = renamed.get(name, name).rpartition(":")
    found = _PREFIX + other if other else successor or (module if name in renamed else None)
    return (importlib.import_module(found), new) if found else None


def _resolve(module: str, name: str) -> object:
    home = None if name.startswith("__") else _home(module, name)
    if home is None or home[1] not in vars(home[0]):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    thing, renamed = getattr(*home), _table()[module][1]
    if not isinstance(thing, type):
        return _with_old_keywords(thing, name, renamed)
    for old in {key.partition(".")[2].partition("(")[0] for key in renamed if key.startswith(f"{name}.")}:
        new = renamed.get(f"{name}.{old}", old)
        member = getattr(thing, new, None)
        if not isinstance(member, FunctionType):
            setattr(thing, old, _forward(new))
        elif not hasattr(member, "__signature__"):  # or it has been wrapped before
            setattr(thing, old, _with_old_keywords(member, f"{name}.{old}", renamed))
    return thing


def _forward(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def _with_old_keywords(function: "Callable[..., Any]", name: str, renamed: dict[str, str]) -> object:
    new_names = {key[len(name) + 1 : -1]: new for key, new in renamed.items() if key.startswith(f"{name}(")}
    if not new_names:
        return function
    import inspect

    @functools.wraps(function)
    def call(*arguments: object, **keywords: object) -> object:
        return function(*arguments, **{new_names.get(key, key): value for key, value in keywords.items()})

    signature, old_names = inspect.signature(function), {new: old for old, new in new_names.items()}
    parameters = [each.replace(name=old_names.get(each.name, each.name)) for each in signature.parameters.values()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call


def install() -> None:
    sys.meta_path.insert(0, AliasFinder())
