from pathlib import Path
from typing import Annotated

import typer

from stallwart.cli.options import require_linux, seconds
from stallwart.cli.running import run_job
from stallwart.watch.settings import Settings

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The training command, unchanged.")],
    hang_timeout: Annotated[
        float | None,
        typer.Option(
            parser=seconds,
            metavar="S",
            help="Stop the job after this long with no progress and nobody working. Seconds, or 10m, 2h.",
            show_default="5m, or twice the job's longest pause",
        ),
    ] = None,
    hard_timeout: Annotated[
        float | None,
        typer.Option(
            parser=seconds, metavar="S", help="Stop the job after this long with no progress, even if it is busy."
        ),
    ] = None,
    warn_only: Annotated[bool, typer.Option("--warn-only", help="Diagnose, but never stop anything.")] = False,
    max_restarts: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Start a failed job again, if that can help. It must resume from its checkpoint."
        ),
    ] = 0,
    workarounds: Annotated[
        bool, typer.Option("--workarounds", help="Let a restart change the job's environment to get past the fault.")
    ] = False,
    job_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save incidents here. Supervisors that share it form one job.")
    ] = None,
    requeue: Annotated[
        bool, typer.Option("--requeue", help="Under Slurm, requeue the job without the host at fault.")
    ] = False,
    exclude_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Add hosts at fault to this list, for sbatch --exclude.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the outcome as JSON when the job ends.")
    ] = None,
) -> None:
    """Run a training command, and say what failed, on which rank and line, if it hangs or crashes.

    Exits with the job's own status, or 124 after stopping a hang.

    Example: stallwart run -- torchrun --nproc-per-node 4 train.py
    """
    require_linux("run")
    settings = Settings(
        hang_timeout=hang_timeout,
        hard_timeout=hard_timeout,
        warn_only=warn_only,
        max_restarts=max_restarts,
        workarounds=workarounds,
        job_dir=job_dir,
        requeue=requeue,
        exclude_file=exclude_file,
        report=report,
    )
    raise typer.Exit(run_job(job, settings))
