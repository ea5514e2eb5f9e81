"""When the probe reads PyTorch's flight recorder, and what it makes of a real record of NCCL's."""

import json
import os
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart import diagnose_files
from stallwart.probe import recorder
from stallwart.probe.recorder import FlightRecorder, settle_batches

BATCHES = Path(__file__).parent / "recorded" / "batches"
"""PyTorch 2.11 on an H100: two ring exchanges, an uneven gather and coalesced all-reduces. Then rank 1 is late."""


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass


@pytest.fixture
def job(monkeypatch):
    """A process with the record of rank 0. `queries` counts the dumps that would have asked CUDA."""
    job = SimpleNamespace(
        record=json.loads((BATCHES / "rank0.json").read_text()), queries=0, operations=6, variables={}
    )

    def dump(with_entries, _with_stacks, _only_pending):
        job.queries += with_entries
        return pickle.dumps(job.record if with_entries else {"pg_status": job.record["pg_status"]})

    def start(version="2.11.0+cu130"):
        torch = SimpleNamespace(
            __version__=version, _C=SimpleNamespace(_distributed_c10d=SimpleNamespace(_dump_nccl_trace=dump))
        )
        monkeypatch.setitem(sys.modules, "torch", torch)
        job.recorder, job.graph = FlightRecorder(lambda: job.operations), type("Graph", (Graph,), {})()
        job.recorder.switch_on(torch)
        job.recorder.watch_captures(type(job.graph))
        return job

    monkeypatch.setattr(recorder, "_prepare_this_thread", lambda: True)
    monkeypatch.setattr(recorder, "os", SimpleNamespace(environ=os.environ, putenv=job.variables.__setitem__))
    job.start, job.read = start, lambda blocked=True: job.recorder.read(is_blocked=blocked, with_stacks=False)
    return job


@pytest.mark.parametrize("blocked", [True, False])
def test_the_members_of_a_finished_batch_are_not_pending(job, blocked):
    entries = job.start().read(blocked)
    assert [(each["operation"], each["sequence"]) for each in entries if not each["done"]] == [("all_reduce", 6)]
    assert [each["point_to_point"] for each in entries if each["operation"] == "coalesced"] == [True, True, False]


def test_nor_does_explain_take_them_for_the_hang():
    diagnosis = diagnose_files(BATCHES)
    assert diagnosis.culprit.rank == 1
    assert "all_reduce #6" in diagnosis.causes[0].summary


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.booleans()), max_size=12))
def test_each_operation_gets_the_state_of_its_own_batch(batches):
    entries, wanted = [], []
    for number, (group, members, done) in enumerate(batches):
        common = {"pg_id": group, "collective_seq_id": 1, "p2p_seq_id": number}
        entries += [{**common, "profiling_name": "nccl:send 0->1", "retired": False} for _ in range(members)]
        entries.append({**common, "profiling_name": "nccl:coalesced" if members else "nccl:recv 0<-1", "retired": done})
        wanted += [done] * (members + 1)
    assert [entry["retired"] for entry in settle_batches(entries)] == wanted


@pytest.mark.parametrize(
    ("version", "variables", "is_read"),
    [
        ("2.2.2", {}, False),
        ("2.3.1", {}, False),
        ("2.4.0", {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}, True),
        ("2.8.0a0+git", {"TORCH_FR_BUFFER_SIZE": "2000"}, True),
        ("2.11.0", {}, True),
    ],
)
def test_it_is_neither_switched_on_nor_read_before_2_4(job, version, variables, is_read):
    assert (bool(job.start(version).read()), bool(job.queries), job.variables) == (is_read, is_read, variables)


def test_cuda_is_not_asked_about_a_rank_that_runs_with_nothing_pending(job):
    job.record["pg_status"]["0"]["last_completed_collective"] = 6
    assert (job.start().read(blocked=False), job.queries) == (None, 0)


@pytest.mark.parametrize(
    "setting", ["TORCH_NCCL_BLOCKING_WAIT=1", "NCCL_BLOCKING_WAIT=true", "TORCH_NCCL_CUDA_EVENT_CACHE=0"]
)
def test_nor_where_events_may_have_been_freed_even_if_the_setting_was_taken_back(job, monkeypatch, setting):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    job.start().recorder.note_settings()
    monkeypatch.delenv(name)
    assert (job.read(), job.queries) == (None, 0)


@pytest.mark.parametrize(
    ("version", "captured", "is_read"), [("2.11.0", 0, True), ("2.11.0", 1, False), ("2.5.1", 0, False)]
)
def test_nor_during_a_capture_or_after_one_that_may_hold_collectives(job, version, captured, is_read):
    job.start(version).graph.capture_begin()
    assert (job.read(), job.queries) == (None, 0)
    job.operations += captured
    job.graph.capture_end()
    assert (bool(job.read()), bool(job.queries)) == (is_read, is_read)


def test_a_captured_send_is_found_by_its_time_and_ends_the_reading(job):
    job.start().graph.capture_begin()
    job.record["entries"][-1]["time_created_ns"] = time.time_ns()
    job.graph.capture_end()
    assert (job.read(), job.read(), job.queries) == (None, None, 1)


@pytest.mark.parametrize(("destroyed", "is_kept"), [(None, False), ("0", False), ("1", True)])
def test_the_entries_of_a_destroyed_group_are_not_its_successors(job, destroyed, is_kept):
    for entry in job.record["entries"]:
        entry["time_created_ns"] = time.time_ns() - 1
    job.start().recorder.note_destroyed(destroyed)
    assert bool(job.read()) == is_kept
