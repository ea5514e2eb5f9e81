"""The options of `run`, declared once for Typer, the shortcut, the environment and the configuration file."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stallwart.cli.options import read_seconds


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return text.lower() in ("1", "true", "yes", "on")


def _count(text: str) -> int:
    if not re.fullmatch(r"\s*\+?[0-9][0-9_]{0,99}\s*", text):
        raise ValueError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


class Option(NamedTuple):
    name: str
    """That of its field in `Settings`."""
    metavar: str | None
    """None for a switch."""
    read: Callable[[str], Any]
    """Raises ValueError."""
    help: str
    default: str | None = None
    """In words, for the help."""
    repeats: bool = False
    panel: str | None = None

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def opposite(self) -> str:
        return "--" + (self.flag[5:] if self.flag.startswith("--no-") else f"no-{self.flag[2:]}")

    @property
    def variable(self) -> str:
        return "STALLWART_" + self.name.upper()


OPTIONS = (
    Option(
        "hang_timeout",
        "S",
        read_seconds,
        "Stop the job after this long with no progress and nobody working. Seconds, or 10m, 2h.",
        default="5m or twice the job's longest pause, if nothing could end its wait",
    ),
    Option("hard_timeout", "S", read_seconds, "Stop the job after this long with no progress, even if it is busy."),
    Option("warn_only", None, _switch, "Diagnose, but never stop anything."),
    Option("no_probe", None, _switch, "Run nothing inside the job. It is watched from outside, which shows less."),
    Option(
        "max_restarts",
        "N",
        _count,
        "Start a failed job again, if that can help. It must resume from its checkpoint.",
        default="0",
    ),
    Option("workarounds", None, _switch, "Let a restart change the job's environment to get past the fault."),
    Option("job_dir", "DIR", _path, "Save incidents here. Supervisors that share it form one job."),
    Option("requeue", None, _switch, "Under Slurm, requeue the job without the host at fault."),
    Option("exclude_file", "FILE", _path, "Add hosts at fault to this list, for sbatch --exclude."),
    Option("report", "FILE", _path, "Write the outcome as JSON when the job ends."),
    Option("notify", "URL", str, "Send each incident to this Apprise URL. Repeatable.", repeats=True, panel="Alerts"),
    Option("on_incident", "COMMAND", str, "Run this in a shell, with the diagnosis as JSON on stdin.", panel="Alerts"),
    Option("prometheus", "FILE", _path, "Keep metrics in this file, for node_exporter.", panel="Alerts"),
)
CONFIG = Option(
    "config",
    "FILE",
    str,
    "Read options from this TOML file. Variables such as STALLWART_HANG_TIMEOUT override it, and flags override both.",
    default="~/.config/stallwart/config.toml",
)
