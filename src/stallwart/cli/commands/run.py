"""`stallwart run`, with the options of `cli.options`."""

import inspect
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from stallwart.cli.configuration import configure
from stallwart.cli.options import BY_NAME, read_flags, require_linux
from stallwart.cli.shortcuts import run_job

CONTEXT_SETTINGS = {"allow_interspersed_args": False}
_BY_POSITION = ("hang_timeout", "hard_timeout", "warn_only", "max_restarts", "workarounds", "job_dir", "report")
"""The order in which `command` has always taken its options from a Python caller."""


def command(job: list[str], *by_position: Any, **options: Any) -> None:
    """Run a training command, and say what failed, on which rank and line, if it hangs or crashes.

    Exits with the job's own status, or 124 after stopping a hang.

    Examples:
        stallwart run -- torchrun --nproc-per-node 4 train.py
        stallwart run --hang-timeout 2m --max-restarts 3 -- python train.py
        stallwart run --warn-only -- accelerate launch train.py
    """
    require_linux("run")
    options |= dict(zip(_BY_POSITION, by_position, strict=False))
    raise typer.Exit(run_job(job, configure(read_flags(options))))


def _parameters() -> Iterator[inspect.Parameter]:
    def parameter(name: str, kind: Any, info: Any, default: object) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[kind, info], default=default
        )

    job = typer.Argument(metavar="-- COMMAND...", help="The training command, unchanged.")
    yield parameter("job", list[str], job, inspect.Parameter.empty)
    for option in BY_NAME.values():
        info = option.for_typer()
        if option.metavar:
            yield parameter(option.name, list[str] | None if option.repeats else str | None, info, None)
        else:
            yield parameter(option.name, bool, info, False)
            yield parameter(f"no_{option.name}", bool, typer.Option(option.opposite, hidden=True), False)


# Typer reads a command's options from its signature.
command.__signature__ = inspect.Signature(list(_parameters()))  # type: ignore[attr-defined]
command.__annotations__ = {each.name: each.annotation for each in _parameters()}
