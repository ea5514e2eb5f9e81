"""`stallwart diff`."""

from typing import Annotated

import typer


def command(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[A] [B]",
            help="Each a run's number or id, `last`, `now`, a file of `doctor --save`, or an incident's directory.",
        ),
    ] = None,
    python: Annotated[str | None, typer.Option(metavar="PROGRAM", help="The Python to look at for `now`.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Compare two runs or two machines, with the differences that matter first.

    One run, by default the last that failed, is compared with the run in which its command last worked.
    One file is compared with this machine now.

    Examples: stallwart diff; stallwart diff 12 15; stallwart diff other-pc.json
    """
    from stallwart.diagnose.knowledge import load_knowledge
    from stallwart.history.comparison import choose, compare_items
    from stallwart.terminal.console import make_console, print_json
    from stallwart.terminal.history import show_comparison

    comparison = compare_items(*choose(names or [], python), load_knowledge())
    if as_json:
        print_json(comparison)
    else:
        show_comparison(make_console(), comparison)
