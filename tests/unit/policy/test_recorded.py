"""Snapshots of real NCCL jobs, replayed against the policy."""

import gzip
from pathlib import Path

import msgspec
import pytest

from stallwart.evidence.job import JobSnapshot
from tests.support.simulated_job import MadeUpPause

RECORDED = sorted(Path(__file__).with_name("recorded").glob("*.json.gz"))


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.name.partition(".")[0])
def test_what_was_seen_of_real_nccl_jobs_gets_the_right_decision(file):
    """`benchmarks.healthy_jobs record` makes these: for each pause, its snapshots, each with the length by then."""
    verdicts = set()
    for snapshots in msgspec.json.decode(
        gzip.decompress(file.read_bytes()), type=list[list[tuple[float, JobSnapshot]]]
    ):
        pause = MadeUpPause()
        verdicts |= {pause.show(snapshot, length) for length, snapshot in snapshots}
    assert verdicts == ({None, "stall"} if file.name.startswith("hung") else {None})
