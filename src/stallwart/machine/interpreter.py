"""Finds the user's Python, which is often not the one that runs Stallwart."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from stallwart.errors import UserError
from stallwart.machine.files import Files
from stallwart.util.process import run_helper

DEADLINE = 10.0
_PYTHON = re.compile(r"python[\d.]*t?")


def search_path(python: str, environment: Mapping[str, str]) -> list[str]:
    """Ask an interpreter where it finds packages. That takes milliseconds, and importing PyTorch seconds."""
    command = [python, "-c", "import sys; sys.stdout.write('\\0' + '\\0'.join(sys.path))"]
    try:
        answer = run_helper(command, DEADLINE, env=environment).stdout
    except OSError as error:
        raise UserError(f"{python} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{python} did not start within {DEADLINE:g} s") from None
    if b"\0" not in answer:
        raise UserError(f"{python} is not a working Python interpreter")
    return [directory for directory in os.fsdecode(answer).split("\0")[1:] if directory.startswith("/")]


def find_python(named: str | None) -> str:
    """Return the named interpreter, or else the first with PyTorch: `python` or `python3` on the PATH, or our own."""
    if named is not None:
        if (found := shutil.which(named)) is None:
            raise UserError(f"--python {named}: there is no such program")
        search_path(found, os.environ)
        return os.path.abspath(found)
    for python in dict.fromkeys(filter(None, map(shutil.which, ("python", "python3")))):
        with contextlib.suppress(UserError):
            if any(os.path.isdir(f"{directory}/torch") for directory in search_path(python, os.environ)):
                return os.path.abspath(python)
    return sys.executable


def job_python(command: Sequence[str], environment: Mapping[str, str]) -> str | None:
    """Return the interpreter of `python train.py`, or of a script such as torchrun. A shell script hides it."""
    path = environment.get("PATH")
    program = shutil.which(command[0], path=path) if command else None
    if program is None or _PYTHON.fullmatch(os.path.basename(program)):
        return program
    first_line = Files(Path("/")).line(os.path.abspath(program)) or ""
    words = first_line[2:].split() if first_line.startswith("#!") else []
    return next((shutil.which(word, path=path) for word in words if _PYTHON.fullmatch(os.path.basename(word))), None)
