"""The parsers and rules of the watcher, on their own."""

import json
import os
import signal
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.analysis.frames import location
from stallwart.analysis.wait_graph import analyse
from stallwart.collect import messages
from stallwart.collect.gpus import visible_gpus
from stallwart.collect.ranks import assign_ranks
from stallwart.collect.source import sure_to_escape
from stallwart.collect.tree import TreeProcess
from stallwart.diagnose.engine import diagnose
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.gpu import GpuIdentity, GpuSample
from stallwart.evidence.job import (
    Collective,
    Ending,
    Error,
    Frame,
    Group,
    JobEvidence,
    JobSnapshot,
    Process,
    Raised,
    Thread,
    Usage,
)
from stallwart.machine import cgroup
from stallwart.probe.channel import to_json
from stallwart.supervisor.relay import KEPT_HEAD, KEPT_TAIL, OutputBuffer
from stallwart.util.text import name_ranks, printable

C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(plain_data)
def test_the_probes_json_reads_back_on_one_line(value):
    assert json.loads(to_json(value)) == value
    assert "\n" not in to_json(value)


@given(st.integers(0, 80), st.binary(max_size=5))
def test_a_damaged_message_is_dropped(length, rubbish):
    whole = to_json({"kind": "progress", "steps": 3, "last_step_at": 1.5, "operations": 9}).encode()
    assert messages.decode(whole) == messages.Progress(steps=3, last_step_at=1.5, operations=9)
    assert messages.decode(whole[: min(length, len(whole) - 1)] + b"\xff" + rubbish) is None


@given(st.text())
def test_no_control_character_reaches_the_terminal(text):
    assert not any(ord(character) < 32 or 127 <= ord(character) < 160 for character in printable(text))


@given(st.sets(st.integers(0, 40), min_size=1))
def test_a_list_of_ranks_loses_none(ranks):
    spans = [list(map(int, span.split("-"))) for span in name_ranks(ranks).split()[1].split(",")]
    assert {rank for span in spans for rank in range(span[0], span[-1] + 1)} == ranks


@given(st.lists(st.integers(0, KEPT_TAIL // 2), max_size=12))
def test_captured_output_is_bounded_and_keeps_both_ends(sizes):
    capture, chunks = OutputBuffer(), [bytes([65 + position]) * size + b"\n" for position, size in enumerate(sizes)]
    for chunk in chunks:
        capture.add(chunk)
    whole, kept = b"".join(chunks), capture.contents()
    assert kept.startswith(whole[:KEPT_HEAD])
    assert kept.endswith(whole[-KEPT_TAIL:])
    assert len(kept) < KEPT_HEAD + 2 * KEPT_TAIL + 100


@pytest.mark.parametrize(
    ("names", "variables", "expected"),
    [
        ("AAA", {}, [0, 1, 2]),
        ("AAA", {"CUDA_VISIBLE_DEVICES": "2, 0"}, [2, 0]),
        ("AAA", {"CUDA_VISIBLE_DEVICES": "1,-1,0"}, [1]),
        ("AAA", {"CUDA_VISIBLE_DEVICES": ""}, []),
        ("ABA", {"CUDA_VISIBLE_DEVICES": "1"}, []),
        ("ABA", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, [1]),
        ("ABA", {"CUDA_VISIBLE_DEVICES": "GPU-2a,GPU-"}, [2]),
    ],
)
def test_cudas_numbers_are_mapped_only_where_they_can_be_known(names, variables, expected):
    gpus = [GpuIdentity(index=index, name=name, uuid=f"GPU-{index}abc") for index, name in enumerate(names)]
    assert visible_gpus(variables, gpus) == expected


def member(pid, parent, command, **variables):
    return TreeProcess(pid, parent, "", 0, "python" in command, variables, command.split())


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        (
            [
                member(1, 0, "python torchrun t.py", RANK="3"),  # Kubernetes operators set the node's number so
                member(2, 1, "sh wrap.sh", RANK="0"),
                member(3, 2, "python t.py", RANK="0"),
                member(4, 3, "python t.py", RANK="0"),
            ],
            {3: 0},
        ),
        ([member(1, 0, "python t.py"), member(2, 1, "python /work/t.py", LOCAL_RANK="1")], {1: 0, 2: 1}),
        ([member(1, 0, "python t.py", SLURM_PROCID="5", SLURM_STEP_NUM_TASKS="8")], {1: 5}),
        ([member(1, 0, "python t.py", SLURM_PROCID="0")], {}),
        ([member(1, 0, "mpirun"), member(2, 1, "python t.py", OMPI_COMM_WORLD_RANK="2")], {2: 2}),
        ([member(1, 0, "python t.py", RANK="²")], {}),
    ],
)
def test_wrappers_launchers_and_workers_are_no_ranks(members, expected):
    assert {pid: role.rank for pid, role in assign_ranks(members, {}).items()} == expected


@pytest.mark.parametrize(
    ("source", "escapes"),
    [
        ("try: step()\nfinally:\n  tidy()", True),
        ("try: step()\nexcept OSError:\n  tidy()\n  raise", True),
        ("try: step()\nexcept OSError:\n  tidy()\n  sys.exit(1)", True),
        ("try: step()\nexcept OSError:\n  tidy()", False),
        ("while True:\n try: step()\n except OSError:\n  tidy()\n  if again: continue\n  raise", False),
        ("with suppress(OSError):\n try: step()\n finally:\n  tidy()", False),
        ("try:\n try: step()\n finally:\n  tidy()\nexcept OSError: pass", False),
        ("try:\n try: step()\n finally:\n  tidy()\nexcept KeyboardInterrupt: pass", True),
        ("tidy( )\ntidy() (", False),
    ],
)
def test_an_error_in_clean_up_is_fatal_only_if_nothing_can_catch_it(tmp_path, source, escapes):
    (file := tmp_path / "train.py").write_text(textwrap.dedent(source))
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "tidy()" in text)
    stack = [Frame("<module>", str(file), line)]
    assert sure_to_escape(os.getpid(), stack, stack) == escapes


def test_the_location_is_the_users_innermost_function():
    stack = [
        Frame("barrier", C10D, 9),
        Frame("gather", "/venv/site-packages/transformers/trainer.py", 8),
        Frame("<genexpr>", "/work/train.py", 7),
        Frame("evaluate", "/work/train.py", 6),
        Frame("<module>", "/work/train.py", 5),
    ]
    assert (location(stack), location(stack[:2]), location(stack[:1])) == (
        "train.py:7 in evaluate",
        "trainer.py:8 in gather",
        None,
    )


def rank_in(operation, rank, size, sequence=5):
    """A rank that waits in that operation or, without one, computes and has yet to issue it."""
    stack = [*([Frame(operation, C10D, 1)] if operation else []), Frame("main", "train.py", 1)]
    usage, still_for = (Usage(), 9) if operation else (Usage(cpu_seconds=9, wakeups=9), 0)
    history = [Collective(group="0", backend="gloo", sequence=sequence - 1, operation="all_reduce", done=True)]
    if operation:
        history.append(Collective(group="0", backend="gloo", sequence=sequence, operation=operation, done=False))
    return Process(
        pid=100 + rank, parent=1, name="train.py", started_at=0, python=True, probed=True, rank=rank, world_size=size,
        threads=[Thread(tid=100 + rank, usage=usage, still_for=still_for, stack=stack)],
        groups=[Group(name="0", backend="gloo", ranks=list(range(size)))], collectives=history,
    )  # fmt: skip


def look_at(processes, **more):
    return JobSnapshot(time=100, window=10, root=1, processes=processes, **more)


@given(st.integers(3, 24).flatmap(lambda size: st.permutations(range(size))))
def test_the_odd_rank_is_blamed_whatever_its_number_and_the_order(order):
    odd = order[len(order) // 2]
    look = look_at([rank_in("broadcast" if rank == odd else "all_reduce", rank, len(order)) for rank in order])
    diagnosis = diagnose(Evidence(job=JobEvidence(host="node", occasion="stall", look=look)))
    assert (diagnosis.culprit.rank, diagnosis.causes[0].id) == (odd, "code.collective_mismatch")
    assert [len(party.ranks) for party in diagnosis.parties] == [1, len(order) - 1]


@given(st.lists(st.booleans(), min_size=2, max_size=24).filter(any))
def test_a_job_is_at_work_while_any_late_rank_computes(late):
    graph = analyse(look_at([rank_in(None if each else "barrier", n, len(late)) for n, each in enumerate(late)]))
    assert graph.working
    assert not graph.proven_dead
    assert [each.process.rank for each in graph.awaited] == [n for n, each in enumerate(late) if each]


@pytest.mark.parametrize(("activity", "working"), [([0, 0, 70, 0], False), ([0, 0, 70, 70], True), ([70], True)])
def test_one_busy_sample_of_a_gpu_is_not_work(activity, working):
    stack = [Frame("synchronize", "/venv/site-packages/torch/cuda/__init__.py", 1)]
    spinning = Thread(tid=1, state="R", usage=Usage(cpu_seconds=10), still_for=9, stack=stack)
    process = Process(pid=1, parent=0, name="train.py", started_at=0, python=True, uses_gpu=True, threads=[spinning])
    samples = [GpuSample(index=0, time=99, utilisation=100, memory_utilisation=share) for share in activity]
    assert analyse(look_at([process], gpu_samples=samples)).working == working


@pytest.mark.parametrize(
    ("oom_kills", "symptom", "cause", "confidence"),
    [
        (1, "out_of_memory", "resource.host_memory", "likely"),
        (0, "killed", "scheduler.stopped", "possible"),
        (None, "killed", "resource.host_memory", "possible"),
    ],
)
def test_a_kill_is_read_beside_the_cgroups_counter(oom_kills, symptom, cause, confidence):
    killed = Process(pid=1, parent=0, name="train.py", started_at=0, ending=Ending(time=99, status=-signal.SIGKILL))
    job = JobEvidence(host="node", occasion="failure", failed=True, look=look_at([killed]), oom_kills=oom_kills)
    diagnosis = diagnose(Evidence(job=job))
    assert (diagnosis.symptom, diagnosis.causes[0].id, diagnosis.causes[0].confidence) == (symptom, cause, confidence)


@pytest.mark.parametrize(
    ("error", "context", "culprit"),
    [
        ("DataLoader worker (pid 7) is killed by signal: Killed.", "ConnectionResetError: [Errno 104] reset", 1),
        ("DataLoader worker (pid(s) 7) exited unexpectedly", "_queue.Empty: ", 1),
        ("DataLoader worker (pid(s) 7) exited unexpectedly", "RuntimeError: Connection closed by peer [::1]:9", None),
        ("the log could not be closed", "ConnectionResetError: [Errno 104] reset", None),
    ],
)
def test_a_rank_whose_pipe_closed_because_it_lost_its_own_worker_is_no_victim(error, context, culprit):
    kind, message = context.split(": ", 1)
    chain = [Raised(type="RuntimeError", message=error), Raised(type=kind, message=message)]
    rank = rank_in(None, 1, 2)
    rank.errors, rank.ending = [Error(time=99, fate="fatal", chain=chain)], Ending(time=99, status=1)
    diagnosis = diagnose(Evidence(job=JobEvidence(host="node", occasion="failure", failed=True, look=look_at([rank]))))
    assert (diagnosis.culprit and diagnosis.culprit.rank) == culprit


@pytest.mark.parametrize(
    ("membership", "file", "expected"),
    [
        ("0::/job/step", "job/step/memory.events", 2),
        ("0::/of/the/host", "memory.events", 2),
        ("4:cpu,memory:/job\n0::/", "memory/job/memory.oom_control", 2),
        ("0::/job", "other/memory.events", None),
    ],
)
def test_the_oom_counter_is_found_under_either_version(tmp_path, membership, file, expected):
    for path, text in (("proc/self/cgroup", membership), (f"sys/fs/cgroup/{file}", "oom 9\noom_kill 2\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert cgroup.oom_kills(tmp_path) == expected
