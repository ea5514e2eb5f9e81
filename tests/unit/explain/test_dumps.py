import contextlib
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.errors import UserError
from stallwart.logs.documents import NotPlainData, load_plain
from tests.explain.texts import py_spy, verdict

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


def dump(*entries, members="[0, 1, 2]"):
    """Return an NCCL flight record. Each entry is the group, the number, the name and whether it has completed."""
    return {
        "version": "2.4",
        "pg_config": {"0": {"name": "0", "ranks": members}},
        "entries": [
            {
                "process_group": (group, "a group"),
                "collective_seq_id": number,
                "profiling_name": f"nccl:{name}",
                "state": "completed" if done else "scheduled",
                "retired": True,
                "input_sizes": [[8]],
                "frames": [{"filename": "train.py", "line": 10 + len(name), "name": name}],
            }
            for group, number, name, done in entries
        ],
    }


def pickled(records):
    return {f"nccl_trace_rank_{rank}": pickle.dumps(record, 2) for rank, record in records.items()}


FINISHED, WAITING = ("0", 5, "all_reduce", True), ("0", 6, "all_reduce", False)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_with_pickle(value, protocol):
    assert load_plain(pickle.dumps(value, protocol)) == value


@given(st.data())
def test_a_damaged_pickle_raises_only_its_own_error(data):
    whole = pickle.dumps(dump(FINISHED), 2)
    damaged = bytearray(whole)
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(NotPlainData):
        load_plain(bytes(damaged))
    with pytest.raises(NotPlainData, match="cut short"):
        load_plain(whole[: data.draw(st.integers(0, len(whole) - 1))])


def test_a_pickle_never_runs_code(explain, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(UserError, match="holds Python objects"):
        explain({"trace_0": pickle.dumps({"version": "2.4", "entries": [Toucher()]})})
    assert not (tmp_path / "ran").exists()


def test_the_rank_that_has_not_entered_is_late(explain):
    diagnosis = explain(pickled({0: dump(FINISHED, WAITING), 1: dump(FINISHED), 2: dump(FINISHED, WAITING)}))
    assert verdict(diagnosis) == ("hang", "code.slow_rank", 1)


def test_a_member_without_a_dump_is_the_suspect(explain):
    files = {f"trace_{rank}.json": json.dumps(dump(FINISHED, WAITING)).encode() for rank in (0, 1)}
    assert explain(files).culprit.rank == 2


def test_a_rank_that_waits_in_another_group_passes_the_blame_on(explain):
    records = {
        0: dump(FINISHED, WAITING),
        1: dump(FINISHED, ("7", 3, "all_gather", False)),
        2: dump(FINISHED, ("7", 2, "all_gather", True)),
    }
    assert explain(pickled(records)).culprit.rank == 2


def test_records_of_a_job_that_finished_show_no_failure(explain):
    assert explain(pickled({rank: dump(FINISHED) for rank in range(3)})).symptom == "none"


def test_dumps_of_several_ranks_blame_the_one_outside_the_collective(explain):
    waiting = "all_reduce (torch/distributed/distributed_c10d.py:2806)"
    files = {f"rank{rank}.txt": py_spy(100 + rank, waiting) for rank in (0, 2)}
    files["rank1.txt"] = py_spy(101, "FileBaton.wait (torch/utils/file_baton.py:42)", "build (ops.py:7)")
    diagnosis = explain(files, hung=True)
    assert verdict(diagnosis) == ("hang", "code.deadlock", 1)
    assert (diagnosis.culprit.pid, diagnosis.culprit.location) == (101, "ops.py:7 in build")
