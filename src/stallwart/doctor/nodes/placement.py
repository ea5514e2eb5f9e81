"""Works out which task this is, which directory it shares with the others, and which nodes to expect."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stallwart.errors import UserError
from stallwart.scheduler.placement import placement_of
from stallwart.util.hostlist import MOST_HOSTS, expand_hosts

_PROTOCOL = "doctor-1"
"""Names the directory, so releases that could not read each other's messages never share one."""


@dataclass(frozen=True, kw_only=True)
class TaskPlacement:
    """One task's place among those of `doctor --nodes`."""

    host: str
    directory: Path | None
    """None for the only task."""
    task: int | None = None
    """The number that srun or mpirun gave it. Such a launcher also gathers what all tasks print."""
    tasks: int = 0
    hosts: tuple[str, ...] = ()
    nodes: int = 0
    first_on_host: bool = True
    own_directory: bool = False
    """No other run uses the directory."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions:
    """The options of `doctor --nodes`."""

    wait: float
    active: bool = False
    rounds: int = 1
    timeout: float = 30
    chosen: list[int] | None = None
    force: bool = False


def place_task(environment: Mapping[str, str], job_dir: Path | None, expect: str | None) -> TaskPlacement:
    place = placement_of(environment, [], None)
    launched = place.merged_output
    hosts, nodes = _read_expected(expect) if expect is not None else (expand_hosts(place.step_hosts or ""), 0)
    if not launched and expect is None:
        if environment.get("SLURM_STEP_NUM_TASKS") == "1" and job_dir is None:
            return TaskPlacement(host=place.host, directory=None)
        nodes = place.tasks or 0
    if not (launched or hosts or nodes):
        raise UserError(
            "--nodes must run on every node: start it with srun or mpirun, "
            "or give each node --job-dir DIR and --expect with the number of nodes"
        )
    if (directory := job_dir or place.folder) is None:
        raise UserError("--nodes needs --job-dir DIR here, a directory that all nodes share")
    if job_dir and place.folder:  # other steps may use the same directory at the same time
        directory /= place.folder.name
    return TaskPlacement(
        host=place.host,
        directory=directory.absolute() / _PROTOCOL,
        task=place.task if launched else None,
        tasks=(place.tasks or 0) if launched else 0,
        hosts=tuple(dict.fromkeys(hosts)),
        nodes=nodes,
        first_on_host=place.first_on_host,
        own_directory=place.folder is not None,
    )


def _read_expected(text: str) -> tuple[list[str], int]:
    if re.fullmatch("[0-9]{1,9}", text) and 0 < int(text) <= MOST_HOSTS:
        return [], int(text)
    if re.search("[A-Za-z]", text) and (hosts := expand_hosts(text)):
        return hosts, 0
    raise UserError(f"--expect takes the number of nodes, or their names such as 'node[01-04]', not {text!r}")
