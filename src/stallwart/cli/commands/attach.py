"""`stallwart attach`."""

from typing import Annotated

import typer

from stallwart.cli.options import require_linux, seconds


def command(
    pid: Annotated[int, typer.Argument(help="The launcher, any rank, or the single process.")],
    duration: Annotated[
        float,
        typer.Option("--seconds", parser=seconds, metavar="S", help="How long to watch. Take more than one step."),
    ] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the diagnosis as JSON.")] = False,
    native: Annotated[
        bool,
        typer.Option(
            "--native", help="Pause the suspects to read their native frames. That can cut a blocked write short."
        ),
    ] = False,
) -> None:
    """Diagnose a job that is already stuck, and leave it running.

    Example: stallwart attach $(pgrep -of train.py)
    """
    require_linux("attach")

    from stallwart.attach import attach
    from stallwart.terminal.console import make_console, print_json
    from stallwart.terminal.diagnosis import show_diagnosis

    diagnosis = attach(pid, duration, native=native)
    if as_json:
        print_json(diagnosis)
    else:
        show_diagnosis(make_console(), diagnosis)
