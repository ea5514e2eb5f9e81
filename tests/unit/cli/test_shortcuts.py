import contextlib
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from stallwart.cli.app import build_app
from stallwart.cli.shortcuts import take_shortcut

OPTIONS = [
    ["--hang-timeout", "15"], ["--hard-timeout", "2h"], ["--max-restarts", "0"], ["--max-restarts", "3"],
    ["--warn-only"], ["--workarounds"], ["--report", "a b.json"], ["--job-dir", "~/jobs"], ["--requeue"],
    ["--exclude-file", "x"], ["--notify", "a://1"], ["--notify", "b://2"], ["--on-incident", "cat > a"],
    ["--prometheus", "a.prom"], ["--config", "/dev/null"], ["--hang-timeout", "0.5"],
]  # fmt: skip
ODD = [
    ["--hang-timeout", "0"],
    ["--hang-timeout", "soon"],
    ["--report", "--"],
    ["--report", ""],
    ["--help"],
    ["python"],
]
commands = st.lists(st.sampled_from(["python", "--", "--report", "-c", ""]), min_size=1, max_size=4)


def assert_same_call(command, arguments, function):
    target = f"stallwart.cli.commands.{command}.{function}"
    with mock.patch(target, return_value=0) as by_typer, contextlib.suppress(SystemExit):
        build_app([command])([command, *arguments])
    with mock.patch(f"stallwart.cli.shortcuts.{function}", return_value=0) as by_shortcut:
        assert take_shortcut(command, arguments) == 0
    assert by_shortcut.call_args == by_typer.call_args


@given(st.lists(st.sampled_from(OPTIONS), max_size=5), commands)
def test_a_plain_run_means_the_same_with_and_without_typer(options, command):
    assert_same_call("run", [*(word for option in options for word in option), "--", *command], "run_job")


@given(st.lists(st.sampled_from(["--hung", "--json", "-", "a b.log", "Xid 79"]), max_size=5))
def test_so_does_a_plain_explain(arguments):
    assert_same_call("explain", arguments, "explain")


@given(st.sampled_from(ODD), commands)
def test_any_other_call_is_left_to_typer(option, command):
    assert take_shortcut("run", [*option, "--", *command]) is None
    assert take_shortcut("explain", [*option, "--rules", *command]) is None
