"""`stallwart history`."""

import datetime
import sys
import time
from typing import Annotated

import typer

from stallwart.errors import UserError

_CHANGES = "Changing the history"


def command(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Show this one in full: its number, its id, or `last`.")
    ] = None,
    last: Annotated[int, typer.Option("--last", "-n", metavar="N", min=1, help="List this many.")] = 20,
    everything: Annotated[bool, typer.Option("--all", help="List all, with the trials of bisect.")] = False,
    host: Annotated[str | None, typer.Option(metavar="NAME", help="List this host only, or note its change.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    note: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Record a change that cannot be seen from here.", rich_help_panel=_CHANGES),
    ] = None,
    when: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="When it was made, if not now: 2026-03-03 14:00.", rich_help_panel=_CHANGES),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Delete RUN and its saved incidents.", rich_help_panel=_CHANGES)
    ] = False,
    repair: Annotated[
        bool,
        typer.Option("--repair", help="Set a damaged store aside, and keep what it yields.", rich_help_panel=_CHANGES),
    ] = False,
) -> None:
    """List past runs, what changed between them, and how sure it is that a change has fixed a failure.

    Examples: stallwart history; stallwart history 12; stallwart history --note "swapped the RAM"
    """
    from stallwart.history import store
    from stallwart.history.recall import overview
    from stallwart.terminal.console import make_console, print_json, show
    from stallwart.terminal.history import show_overview, show_record
    from stallwart.util.text import printable

    if (note is not None) + (run is not None) + repair > 1:
        raise UserError("give only one of RUN, --note and --repair")
    if when is not None and note is None:
        raise UserError("--when goes with --note")
    if forget and run is None:
        raise UserError("--forget needs the run: stallwart history --forget 12")
    console = make_console()
    if repair:
        repaired = store.repair()
        message = (
            "Kept {1} records. The damaged file is now {0}".format(*repaired) if repaired else "Nothing is damaged."
        )
        show(make_console(sys.stderr) if as_json else console, printable(message))
    if note is not None:
        store.add_note(note, host, _moment(when))
    if run is None:
        listing = overview(store.read_all(), last=None if everything else last, host=host)
        print_json(listing) if as_json else show_overview(console, listing)
        if listing.trouble:
            raise UserError(listing.trouble, 1)
        return
    record = store.find_run(run)
    if forget:
        store.forget(record)
    if as_json:
        print_json(record)
    elif forget:
        show(console, printable(f"Forgot {record.kind} {record.name}."))
    else:
        show_record(console, record)


def _moment(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        moment = datetime.datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError, OSError):
        moment = -1
    if not 0 < moment <= time.time():
        raise UserError(f'--when takes a time in the past, such as 2026-03-03 or "2026-03-03 14:00", not {text!r}')
    return moment
