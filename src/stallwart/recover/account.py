"""Reads the account of an attempt that has ended from what watched it."""

import time

from stallwart.evidence.job import REPORT_SECONDS
from stallwart.logs.steps import last_position
from stallwart.recover.attempt import Attempt
from stallwart.recover.holdings import Holding
from stallwart.watch import signals
from stallwart.watch.ranks import variables_of
from stallwart.watch.watcher import Watcher

_READ_BYTES = 64 << 10


def account_of(watcher: Watcher, status: int) -> Attempt:
    job, incidents = watcher.job, watcher.scribe.incidents
    members, processes = job.tree.everyone(), job.observer.glance().processes
    reports = [member.report for member in members if member.report]
    saves = [report.saved for report in reports if report.saved]
    output = job.child.relay.capture.contents()[-_READ_BYTES:]
    ranks = [process for process in processes if process.rank is not None]
    attempt = Attempt(
        began_at=job.child.began_at,
        ended_at=time.time(),
        status=status,
        incident=incidents[-1] if incidents and status else None,
        last_line=output.strip().rpartition(b"\n")[2].decode(errors="replace"),
        trained_from=job.pace.trained_from,
        steps=max((report.progress.steps for report in reports), default=0),
        saved_at=max((save.time for save in saves), default=None),
        loads=max((save.loads for save in saves), default=0),
        printed_position=printed_position(output),
        pids={member.pid for member in members},
        gpus=sorted({index for process in processes for index in process.gpus}),
        uses_gpu=any(process.uses_gpu for process in processes),
        store_files={report.identity.store_file for report in reports if report.identity.store_file},
        spans_nodes=any((process.world_size or 0) > len(ranks) for process in ranks),
    )
    attempt.uses_gpu |= attempt.symptom == "cuda_fault"
    # Only rank 0's node serves the store.
    hosts = {process.pid for process in ranks if process.rank == 0}
    ports = (variables_of(member).get("MASTER_PORT", "") for member in members if member.pid in hosts)
    attempt.ports = {int(port) for port in ports if port.isdecimal() and 0 < int(port) < 1 << 16}
    if attempt.symptom != "hang" and not any(report.fatal and report.progress.steps for report in reports):
        attempt.uncounted_steps = int(REPORT_SECONDS / (job.pace.step_seconds or 1)) + bool(attempt.steps)
    for holdings in job.listener.holdings.latest_runs()[-1:]:
        _add_checkpoints(attempt, holdings)
    return attempt


def _add_checkpoints(attempt: Attempt, holdings: list[Holding]) -> None:
    saved = [(each.outcome.step, each.outcome.time) for each in holdings if each.outcome and each.outcome.step]
    attempt.restored_step = attempt.saved_step = holdings[0].restored or 0
    if len(saved) == len(holdings):
        attempt.saved_step, attempt.saved_at = min(saved)
    attempt.reached_step = max(attempt.saved_step, *(each.reached or 0 for each in holdings))


def printed_position(output: bytes) -> tuple[int, int] | None:
    return last_position(output.decode(errors="replace").splitlines())


def ended_on_purpose(watcher: Watcher) -> str | None:
    """Say why it seems that someone wanted the job to end."""
    job = watcher.job
    if number := watcher.cancelled_by or watcher.warned_by:
        return f"it was ended with {number.name}"
    if job.child.relay.reader_gone:
        return "nobody reads its output any more"
    if watcher.stopped_the_job:
        return None
    if number := next((each for each in signals.CANCELLING if job.child.status == 128 + each), None):
        return f"it was ended with {number.name}"
    launchers = (process for process in job.observer.glance().processes if process.rank is None)
    if any(error.chain[0].type.endswith("SignalException") for process in launchers for error in process.errors):
        return "its launcher was sent a signal to end"
    return None
