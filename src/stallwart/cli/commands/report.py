"""`stallwart report`."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from stallwart.cli.options import require_place_for
from stallwart.errors import UserError
from stallwart.terminal.stderr import say
from stallwart.util.files import write_whole
from stallwart.util.text import size


def command(
    run: Annotated[
        str | None,
        typer.Argument(
            metavar="[RUN]",
            help="A number from `stallwart history`, or the directory of an incident or a job.",
            show_default="the latest run",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help=".md for a bug tracker, .html for a page with a timeline, .tar.gz or .zip for the evidence.",
            show_default="Markdown on standard output",
        ),
    ] = None,
    keep_names: Annotated[
        bool, typer.Option("--keep-names", help="Keep users, hosts and addresses. Secrets are still removed.")
    ] = False,
) -> None:
    """Write up a run for a bug tracker, for a browser, or for `explain` on another machine.

    Tokens and passwords are removed, and names are replaced. Read it before you publish it.

    Examples:
        stallwart report --output bug.md
        stallwart report 12 --output run.html
        stallwart report --output evidence.tar.gz
    """
    from stallwart.report.writing import make_report

    gc.disable()  # a large job's timelines are millions of small objects, none in a cycle
    file = None if output is None or str(output) == "-" else output
    if file:
        require_place_for("--output", file)
    report, warnings = make_report(run, file.name if file else "report.md", keep_names=keep_names)
    for warning in warnings:
        say(warning)
    if file is None:
        sys.stdout.buffer.write(report)
        sys.stdout.buffer.flush()
        return
    try:
        write_whole(file, report)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from None
    say(f"wrote {file} ({size(len(report))})")
