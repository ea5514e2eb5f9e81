"""The command line, as Typer parses it."""

import importlib
import pkgutil
from typing import Annotated

import typer

from stallwart import __version__
from stallwart.cli import commands
from stallwart.cli.helping import Command, Group


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stallwart {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out why GPU training hung or crashed: what failed, on which rank and line, and what to do.

    Each command has its own --help.

    Examples:
        stallwart run -- torchrun --nproc-per-node 4 train.py
        stallwart explain slurm-123.out
        stallwart doctor
    """


def build_app(arguments: list[str]) -> typer.Typer:
    app = typer.Typer(cls=Group, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_top_level)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    # Start-up time counts, so a call that names a command loads only that one.
    for name in [name for name in names if name in arguments[:1]] or names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        app.command(name, cls=Command, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app
