"""Plain calls of `run` and `explain`, without Typer, which takes a fifth of a second to load.

Anything else, such as help or a mistake, is left to it.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stallwart.cli.options import seconds

_SECONDS, _PATH = r"[1-9][0-9]{0,8}[smh]?", r"[^-].*"
_FLAGS = ("--warn-only", "--workarounds", "--requeue")
_VALUES: dict[str, tuple[str, Callable[[str], object]]] = {
    "--hang-timeout": (_SECONDS, seconds),
    "--hard-timeout": (_SECONDS, seconds),
    "--max-restarts": (r"[0-9]{1,9}", int),
    "--job-dir": (_PATH, Path),
    "--exclude-file": (_PATH, Path),
    "--report": (_PATH, Path),
}


def take_shortcut(command: str, arguments: list[str]) -> int | None:
    """Return the exit status, or None if the call is not plain."""
    if command == "run" and sys.platform == "linux":
        return _run(arguments)
    return _explain(arguments) if command == "explain" else None


def _run(arguments: list[str]) -> int | None:
    from stallwart.cli.running import run_job
    from stallwart.watch.settings import Settings

    fields: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        name = word[2:].replace("-", "_")
        if word == "--":
            return run_job(job, Settings(**fields)) if (job := list(words)) else None
        if word in _FLAGS:
            fields[name] = True
        elif word in _VALUES and re.fullmatch(_VALUES[word][0], value := next(words, "")):
            fields[name] = _VALUES[word][1](value)
        else:
            break
    return None


def _explain(arguments: list[str]) -> int | None:
    from stallwart.cli.explaining import explain

    inputs = [word for word in arguments if word not in ("--hung", "--json")]
    if os.name == "nt" or any(word.startswith("-") and word != "-" for word in inputs):
        return None  # on Windows, Typer expands wildcards
    explain(inputs, [], hung="--hung" in arguments, as_json="--json" in arguments)
    return 0
