"""Every name, argument and flag that a release has offered still works. stored/released.json lists them."""

import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).with_name("stored") / "released.json").read_text())
REPLACED = set((Path(__file__).with_name("stored") / "replaced.txt").read_text().partition("\n\n")[2].split())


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
    broken = [each for module, names in RELEASED["modules"].items() for each in broken_names(module, names)]
    assert [each for each in broken if each.partition(": ")[0] not in REPLACED] == []
    assert {each.partition(": ")[0] for each in broken} == REPLACED


def test_a_renamed_argument_method_attribute_and_setting_reach_the_new_ones(tmp_path, monkeypatch):
    from stallwart.diagnose.job.standstill import Standstill, analyse

    from stallwart import shared_files
    from stallwart.analysis.wait_graph import WaitGraph
    from stallwart.evidence.job import Look

    look = Look(time=0, window=0, root=1, processes=[])
    graph = analyse(look=look)
    assert (Standstill, type(graph), graph.look) == (WaitGraph, WaitGraph, look)
    monkeypatch.setattr(shared_files, "read", lambda path: b"patched")
    assert importlib.import_module("stallwart.util.files").read_afresh(tmp_path / "a") == b"patched"


def test_a_name_that_never_was_stays_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("stallwart.watch.nothing")
    for module in ("stallwart.watch.pace", "stallwart.evidence.job"):
        assert not hasattr(importlib.import_module(module), "Nothing")


def test_the_source_uses_no_old_module():
    package = Path(importlib.import_module("stallwart").__file__).parent
    moved = re.findall(r"^([\w.]+) ->", (package / "aliases.txt").read_text(), re.MULTILINE)
    pattern = re.compile(rf"stallwart\.({'|'.join(map(re.escape, moved))})\b")
    assert len(moved) > 100
    assert [str(file) for file in package.rglob("*.py") if pattern.search(file.read_text())] == []


@pytest.mark.parametrize(
    "names", [{"gone": None}, {"write_whole": "path data mode="}, {"write_whole": "path"}, {"write_whole": "file data"}]
)
def test_a_lost_name_or_a_changed_argument_would_be_found(names):
    assert len(broken_names("stallwart.util.files", names)) == 1


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_offered(stallwart, command):
    offered = re.findall(r"--[a-z-]+", stallwart(command, "--help").stdout)
    assert set(RELEASED["flags"][command]) <= set(offered)
