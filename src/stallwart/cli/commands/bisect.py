"""`stallwart bisect`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from stallwart.cli.options import BY_NAME, read_flags, require_linux, require_place_for, seconds
from stallwart.errors import UserError

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_SWITCHES = "Switches"
_HUNG = "A trial has hung after this long with no progress and nobody working. Seconds, or 10m, 2h."
_AS_FOR_RUN = "as for run"


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The failing command, unchanged.")],
    hang_timeout: Annotated[str | None, BY_NAME["hang_timeout"].for_typer(help=_HUNG, show_default=_AS_FOR_RUN)] = None,
    hard_timeout: Annotated[str | None, BY_NAME["hard_timeout"].for_typer(help="The same, even if it is busy.")] = None,
    budget: Annotated[
        float | None,
        typer.Option(
            parser=seconds, metavar="S", help="Stop after this long. The same command goes on.", show_default="4h"
        ),
    ] = None,
    reset: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Run this in a shell before each trial, as to remove checkpoints."),
    ] = None,
    min_rate: Annotated[
        float | None,
        typer.Option(metavar="P", help="The rarest failure to wait for, as a share of the runs.", show_default="0.3"),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the trials and the verdict as JSON.")
    ] = None,
    plan_only: Annotated[bool, typer.Option("--plan", help="Show the plan, and run nothing.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", help="Begin again, although a search is unfinished.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Start without asking.")] = False,
    switch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            help="Also try these variables, or these options at the end of the command. Repeatable.",
            rich_help_panel=_SWITCHES,
        ),
    ] = None,
    switches: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also try those in this TOML file.", rich_help_panel=_SWITCHES)
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Try only these, such as no-p2p,'only-gpu-*'.", rich_help_panel=_SWITCHES),
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="Leave these out.", rich_help_panel=_SWITCHES)
    ] = None,
) -> None:
    """Run a failing command many times, with one thing changed at a time, and say which change cures it.

    Exits 0 when the search has ended, with or without a cure, and 3 when it is unfinished.

    Examples:
        stallwart bisect --hang-timeout 30 -- torchrun --nproc-per-node 2 train.py
        stallwart bisect --reset 'rm -rf checkpoints' -- python train.py
        stallwart bisect --plan -- python train.py
    """
    require_linux("bisect")
    from stallwart.bisect.plan import make_plan, users_switches
    from stallwart.bisect.program import bisect, show_plan
    from stallwart.bisect.search import BisectSettings
    from stallwart.bisect.switches import built_in_switches
    from stallwart.cli.configuration import configure
    from stallwart.diagnose.knowledge import load_knowledge
    from stallwart.machine.snapshot import take_snapshot
    from stallwart.terminal.console import make_console

    if report:
        require_place_for("--report", report)
    if min_rate is not None and not 0.001 <= min_rate < 1:
        raise UserError(f"--min-rate is a share from 0.001 to below 1, such as 0.1, not {min_rate:g}")
    as_for_run = configure(read_flags({"hang_timeout": hang_timeout, "hard_timeout": hard_timeout}))
    settings = BisectSettings(
        command=job,
        hang_timeout=as_for_run.hang_timeout,
        hard_timeout=as_for_run.hard_timeout,
        budget=budget or BisectSettings.budget,
        min_rate=min_rate or BisectSettings.min_rate,
        reset=reset,
    )
    knowledge = load_knowledge()
    own = users_switches(switch or [], switches, knowledge, os.environ)
    built_in = built_in_switches(take_snapshot(knowledge=knowledge), os.environ)
    plan = make_plan(own, built_in, knowledge, os.environ, only=_names(only), skip=_names(skip))
    if plan_only:
        show_plan(make_console(), settings, plan.arrange([]))
        return
    raise typer.Exit(bisect(settings, plan, knowledge, report_file=report, fresh=fresh, ask=not yes))


def _names(options: list[str] | None) -> list[str]:
    return [name.strip() for option in options or () for name in option.split(",")]
