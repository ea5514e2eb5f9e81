"""Carries out `run`."""

from stallwart.cli.options import require_place_for
from stallwart.errors import UserError
from stallwart.watch.settings import Settings


def run_job(job: list[str], settings: Settings) -> int:
    for option, file in (("--report", settings.report), ("--prometheus", settings.prometheus)):
        if file:
            require_place_for(option, file)
    if settings.max_restarts and settings.warn_only:
        raise UserError("--warn-only never ends a process, so it cannot be combined with --max-restarts")
    if settings.workarounds and not settings.max_restarts:
        raise UserError("--workarounds applies to restarts; add --max-restarts N")

    from stallwart.watch.supervisor import supervise

    return supervise(job, settings)
