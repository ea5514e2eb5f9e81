"""`stallwart doctor`."""

import functools
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stallwart.cli.options import require_linux
from stallwart.errors import UserError

if TYPE_CHECKING:
    from stallwart.diagnose.knowledge import Knowledge
    from stallwart.evidence.fleet import Fleet
    from stallwart.evidence.machine import Machine
    from stallwart.findings import Finding

_ACTIVE = "Active checks"
_NODES = "Several nodes"


def command(
    json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    root: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read only the files under DIR: a mounted host, or an unpacked archive."),
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the snapshot, for `explain` or --compare.")
    ] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="PROGRAM", help="The job's Python. By default, the one on the PATH if it has PyTorch."),
    ] = None,
    active: Annotated[
        bool,
        typer.Option(
            "--active", help="Also test each idle GPU and each pair, with PyTorch and NCCL.", rich_help_panel=_ACTIVE
        ),
    ] = False,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="0,1,...", help="Test only these, by nvidia-smi's numbers.", rich_help_panel=_ACTIVE),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Test busy GPUs too.", rich_help_panel=_ACTIVE)] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Call a test hung after this long.", rich_help_panel=_ACTIVE)
    ] = 30,
    nodes: Annotated[
        bool,
        typer.Option(
            "--nodes",
            help="Run on every node, for one report that compares them. With --active, test pairs of nodes.",
            rich_help_panel=_NODES,
        ),
    ] = False,
    job_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="A directory that all nodes share. Under srun or mpirun, by default one in the state directory.",
            rich_help_panel=_NODES,
        ),
    ] = None,
    expect: Annotated[
        str | None,
        typer.Option(
            metavar="N|HOSTS",
            help="The number of nodes, or their names as a Slurm host list. srun and mpirun need neither.",
            rich_help_panel=_NODES,
        ),
    ] = None,
    wait: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="Give up on a silent node or directory after this long.", rich_help_panel=_NODES
        ),
    ] = 60,
    rounds: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, help="Pair each node with N others, and suspects with more.", rich_help_panel=_NODES
        ),
    ] = 7,
    compare: Annotated[
        bool, typer.Option("--compare", help="Compare the saved FILES instead of live nodes.", rich_help_panel=_NODES)
    ] = False,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILES", help="For --compare: what --save wrote.", show_default=False),
    ] = None,
) -> None:
    """Check this machine for what makes GPU jobs hang or crash. Needs no root, and changes nothing.

    Exits 0 when nothing failed (there may be warnings), 1 on a failure, 3 when nothing asked for could be checked.

    Examples:
        stallwart doctor
        stallwart doctor --active
        stallwart doctor --save machine.json
        srun stallwart doctor --nodes --active
    """
    if not compare:
        require_linux("doctor")
    from stallwart.diagnose.knowledge import load_knowledge
    from stallwart.diagnose.machine import judge_machine
    from stallwart.findings import exit_status
    from stallwart.machine.interpreter import find_python
    from stallwart.machine.snapshot import take_snapshot

    _refuse(
        {
            "--root reads only files, so it cannot go with --active, --python or --nodes": root
            and (active or python or nodes),
            "--gpus and --force need --active": (gpus is not None or force) and not active,
            "--timeout must be more than 0 seconds and at most a day": not 0 < timeout <= 86400,
            "--wait must be at least a second and at most a day": not 1 <= wait <= 86400,
            "--job-dir and --expect need --nodes": (job_dir or expect is not None) and not nodes,
            "--compare and the files to compare go together": compare != bool(files),
            "--compare reads only files, so it can go only with --json": compare
            and (root or save or python or active or nodes),
        }
    )
    if save:
        _check_target(save)
    chosen = None if gpus is None else _numbers(gpus)
    knowledge = load_knowledge()
    report = functools.partial(_report_fleet, knowledge=knowledge, json=json, save=save)
    if files:
        from stallwart.doctor.nodes.snapshots import read_saved

        raise typer.Exit(report(read_saved(files)))
    if nodes:
        from stallwart.doctor.nodes.placement import CheckOptions, place_task
        from stallwart.doctor.nodes.rendezvous import check_nodes

        options = CheckOptions(wait=wait, active=active, rounds=rounds, timeout=timeout, chosen=chosen, force=force)
        _unwind_on_signals()
        raise typer.Exit(check_nodes(place_task(os.environ, job_dir, expect), options, python, knowledge, report))
    python = None if root else find_python(python)
    machine = take_snapshot(python=python, root=root, knowledge=knowledge)
    if active and python:
        _run_active_checks(machine, python, chosen, force, timeout)
    findings = judge_machine(machine, knowledge)
    _report(machine, findings, json, save)
    tested = [each for each in findings if each.check.startswith("active.")]
    raise typer.Exit(exit_status(findings) or (exit_status(tested) if active else 0))


def _refuse(wrong_calls: dict[str, object]) -> None:
    for message, applies in wrong_calls.items():
        if applies:
            raise UserError(message)


def _report_fleet(fleet: "Fleet", knowledge: "Knowledge", json: bool, save: Path | None) -> int:
    from stallwart.diagnose.fleet import fleet_status, judge_fleet

    findings = judge_fleet(fleet, knowledge)
    _report(fleet, findings, json, save)
    return fleet_status(fleet, findings)


def _report(snapshot: "Machine | Fleet", findings: "list[Finding]", json: bool, save: Path | None) -> None:
    from stallwart.evidence.machine import Machine
    from stallwart.terminal.console import make_console, print_json, to_json
    from stallwart.util.files import write_whole

    if json:
        print_json({"schema": 1, "findings": findings})
    else:
        from stallwart.terminal.doctor import show_fleet, show_machine

        if isinstance(snapshot, Machine):
            show_machine(make_console(), snapshot, findings)
        else:
            show_fleet(make_console(), snapshot, findings)
    try:
        if save:
            write_whole(save, to_json(snapshot))
    except OSError as error:
        raise UserError(f"cannot write the snapshot to {save}: {error.strerror}") from None


def _unwind_on_signals() -> None:
    """Exit through the cleanup code, so that no test is left spinning on a GPU."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise UserError(f"--gpus takes numbers such as 0,1, not {text!r}") from None


def _run_active_checks(machine: "Machine", python: str, chosen: list[int] | None, force: bool, timeout: float) -> None:
    from stallwart.doctor.active import run_trials
    from stallwart.doctor.children import run_together

    _unwind_on_signals()
    run = functools.partial(run_together, python=python, deadline=timeout)
    announce = functools.partial(print, "Testing:", file=sys.stderr, flush=True)
    machine.trials = run_trials(machine, run, chosen=chosen, force=force, announce=announce)


def _check_target(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of active checks."""
    if str(path) == "-":
        raise UserError("--save takes a file's name; use --json for the findings on standard output")
    if os.path.isdir(path):
        raise UserError(f"cannot write the snapshot to {path}: it is a directory")
    if not os.path.isdir(path.parent):
        raise UserError(f"cannot write the snapshot to {path}: there is no directory {path.parent}")
