"""Every name, argument and flag that a release has offered still works. stored/released.json lists them."""

import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).with_name("stored") / "released.json").read_text())


def calls(parameters):
    """The fullest and the barest call, by position and by keyword. `=` marks a default, and `*` is as in Python."""
    placed, _, named = (part.split() for part in parameters.partition("*"))
    for is_wanted in (lambda _: True, lambda name: not name.endswith("=")):
        first, rest = ([name.rstrip("=") for name in names if is_wanted(name)] for names in (placed, named))
        yield first, dict.fromkeys(rest)
        yield [], dict.fromkeys(first + rest)


def broken_names(module, names):
    broken = []
    for name, parameters in names.items():
        try:
            thing = functools.reduce(getattr, name.split("."), importlib.import_module(module))
            for arguments, keywords in calls(parameters) if parameters is not None else ():
                inspect.signature(thing).bind(*arguments, **keywords)
        except (ImportError, AttributeError, TypeError) as error:
            broken.append(f"{module}:{name}: {error}")
    return broken


def test_every_released_name_takes_its_old_calls():
    assert [each for module, names in RELEASED["modules"].items() for each in broken_names(module, names)] == []


@pytest.mark.parametrize(
    "names", [{"gone": None}, {"write_whole": "path data mode="}, {"write_whole": "path"}, {"write_whole": "file data"}]
)
def test_a_lost_name_or_a_changed_argument_would_be_found(names):
    assert len(broken_names("stallwart.util.files", names)) == 1


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_offered(stallwart, command):
    offered = re.findall(r"--[a-z-]+", stallwart(command, "--help").stdout)
    assert set(RELEASED["flags"][command]) <= set(offered)
