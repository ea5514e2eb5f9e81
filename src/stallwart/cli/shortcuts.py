"""Plain calls of `run` and `explain`, without Typer, which takes a fifth of a second to load.

Anything else, such as help or a mistake, is left to it.
"""

import os
import sys
from typing import Any


def take_shortcut(command: str, arguments: list[str]) -> int | None:
    """Return the exit status, or None if the call is not plain."""
    if command == "run" and sys.platform == "linux":
        return _run(arguments)
    return _explain(arguments) if command == "explain" else None


def _run(arguments: list[str]) -> int | None:
    from stallwart.cli.configuration import configure
    from stallwart.cli.run_options import CONFIG, OPTIONS
    from stallwart.cli.running import run_job

    options = {option.flag: option for option in (*OPTIONS, CONFIG)}
    given: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        if word == "--":
            return run_job(job, configure(given)) if (job := list(words)) else None
        if (option := options.get(word)) is None:
            break
        text = next(words, "") if option.metavar else "true"
        if not text or text.startswith("-"):
            break
        try:
            value = option.read(text)
        except ValueError:
            break
        given[option.name] = [*given.get(option.name, []), value] if option.repeats else value
    return None


def _explain(arguments: list[str]) -> int | None:
    from stallwart.cli.explaining import explain

    inputs = [word for word in arguments if word not in ("--hung", "--json")]
    if os.name == "nt" or any(word.startswith("-") and word != "-" for word in inputs):
        return None  # on Windows, Typer expands wildcards
    explain(inputs, [], hung="--hung" in arguments, as_json="--json" in arguments)
    return 0
