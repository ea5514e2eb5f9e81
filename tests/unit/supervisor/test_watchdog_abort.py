"""NCCL's watchdog aborts a rank that has lost its connection. The lines are those of PyTorch 2.11."""

import pytest

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.job import Ending, Frame, Group, JobEvidence, JobSnapshot, Process
from stallwart.logs.scan import scan_bytes

LOST_A_PEER = (
    "[rank{0}]:[E101 02:29:12.285826197 ProcessGroupNCCL.cpp:2119] [PG ID 0 PG GUID 0(default_pg) Rank {0}] Process "
    "group watchdog thread terminated with exception: NCCL error: remote process exited or there was a network error, "
    "NCCL version 2.28.9\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
    "Last error:\n"
    "socketProgress: Connection closed by remote peer localhost<40168>\n"
    "terminate called after throwing an instance of 'c10::DistBackendError'\n"
)


def rank(number, status, time, **fields):
    ending = Ending(time=time, status=status, orderly=not status, stack=[Frame("main", "train.py", 40 + number)])
    fields |= {"groups": [Group(name="0", backend="nccl", ranks=[0, 1], sequence=9)], "finished": not status}
    known = {"name": "train.py", "python": True, "probed": True, "world_size": 2, "uses_gpu": True}
    return Process(pid=10 + number, parent=1, started_at=0, rank=number, ending=ending, **known, **fields)


def judge(ranks, reporters):
    job = JobEvidence(
        host="a", occasion="failure", failed=True, look=JobSnapshot(time=200, window=0, root=1, processes=ranks)
    )
    output = "".join(map(LOST_A_PEER.format, reporters)).encode()
    return diagnose(Evidence(logs=[scan_bytes("output", output, built_in_knowledge())], job=job))


@pytest.mark.parametrize("left_group_at", [None, 99])
def test_the_rank_that_left_is_blamed_and_not_the_one_that_was_aborted(left_group_at):
    found = judge([rank(0, 0, 100, left_group_at=left_group_at), rank(1, -6, 160)], [1])
    assert (found.symptom, found.culprit.rank) == ("comm_error", 0)
    assert ("destroy_process_group" in found.causes[0].remedy) == (left_group_at is None)


def test_a_forked_rank_that_has_returned_is_not_placed_at_its_parents_line():
    forked = rank(0, 0, 100)
    forked.ending.stack.insert(0, Frame("_launch", "/usr/lib/python3.12/multiprocessing/popen_fork.py", 73))
    culprit = judge([forked, rank(1, -6, 160)], [1]).culprit
    assert (culprit.rank, culprit.location) == (0, None)


def test_if_all_were_aborted_the_network_is_suspected_and_no_rank():
    found = judge([rank(0, -6, 160), rank(1, -6, 160.1)], [0, 1])
    assert (found.symptom, found.culprit, found.causes[0].id) == ("comm_error", None, "network.fabric")
    assert found.causes[0].restart_helps


@pytest.mark.parametrize("time", [100, 160.3])
def test_a_rank_that_aborted_by_itself_stays_the_culprit(time):
    found = judge([rank(0, -6, time), rank(1, -6, 160)], [1])
    assert (found.symptom, found.culprit.rank) == ("native_crash", 0)
