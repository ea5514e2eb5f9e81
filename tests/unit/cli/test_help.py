"""Every command's help, and the options that two commands share."""

import re
import shlex

import pytest
import typer

from stallwart.cli.app import build_app
from tests.support.forked_calls import COMMANDS


def help_of(command, columns, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    with pytest.raises(SystemExit, match="0"):
        build_app(command)([*command, "--help"], prog_name="stallwart")
    return capsys.readouterr().out


@pytest.mark.parametrize("columns", [40, 80])
@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_help_fits_and_has_every_option_and_examples_that_parse(command, columns, capsys, monkeypatch):
    text = help_of(command, columns, capsys, monkeypatch)
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= columns
    assert "None" not in text
    parsers = typer.main.get_command(build_app([])).commands
    shown = [each for name in command for each in parsers[name].params if not each.hidden]
    names = [name for each in shown for name in each.opts if name.startswith("-")]
    assert set(names if command else COMMANDS) <= set(re.findall(r"[\w-]+", text))

    examples = text.partition("\nExamples:\n")[2].partition("\n\n")[0].replace("\\\n", "").splitlines()
    assert examples
    for example in examples:
        words = shlex.split(re.sub(r"\$\(.*\)", "4101", example))
        name, *arguments = words[words.index("stallwart") + 1 :]
        assert command in ([], [name])
        parsers[name].make_context(name, arguments)


def test_a_call_loads_only_the_command_that_it_names():
    def loaded(*arguments):
        return [command.name for command in build_app(list(arguments)).registered_commands]

    assert loaded("--help") == COMMANDS
    assert [loaded(name, "run") for name in COMMANDS] == [[name] for name in COMMANDS]


@pytest.mark.parametrize("command", ["run", "bisect"])
@pytest.mark.parametrize("flag", ["--hang-timeout", "--hard-timeout"])
def test_run_and_bisect_refuse_a_wrong_timeout_alike(command, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        build_app([command])([command, flag, "soon", "--", "true"])
    assert f"Invalid value for '{flag}': 'soon' is not a time above zero" in capsys.readouterr().err
