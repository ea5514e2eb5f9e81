"""The entry point."""

import io
import os
import sys
from typing import NoReturn

from stallwart.cli.shortcuts import take_shortcut
from stallwart.errors import UserError
from stallwart.terminal.stderr import say


def main() -> None:
    arguments = sys.argv[1:]
    is_run = arguments[:1] == ["run"]
    if not is_run:  # a job gets the streams as they are
        _make_streams_writable()
    elif sys.stderr is None:  # print would fall back on the job's stdout, and a file would take descriptor 2
        sys.stderr = io.StringIO()
    try:
        if setting := os.environ.get("STALLWART_DEBUG"):
            from stallwart.debug import start_debug_log

            start_debug_log(setting)
        if arguments and (status := take_shortcut(arguments[0], arguments[1:])) is not None:
            sys.exit(status)
        from stallwart.cli.app import build_app

        build_app(arguments)(prog_name="stallwart")
    except KeyboardInterrupt:
        sys.exit(130)
    except UserError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:  # a closed pipe, a full disk, a working directory that is gone
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would report it once more at exit
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        _fail(": ".join(str(part) for part in (error.filename, error.strerror or error) if part), 125 if is_run else 1)


def _make_streams_writable() -> None:
    """Neither a closed stream nor a character that the locale lacks is a reason to fail."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "w", errors="replace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _fail(message: str, status: int) -> NoReturn:
    say(message, keep_lines=True)
    sys.exit(status)
