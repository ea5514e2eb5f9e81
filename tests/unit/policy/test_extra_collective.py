"""An extra collective that pairs up with a framework's own, such as the broadcast that Lightning makes in each step."""

import pytest

from stallwart.analysis.calls import first_difference
from stallwart.analysis.frames import location
from stallwart.diagnose.engine import diagnose
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.job import Branch, Collective, Frame, Group, JobEvidence, Process, SourceLine
from tests.support.snapshots import process, snapshot, spinning

FLAG = ("broadcast", 1, "Long", Frame("<module>", "/work/train.py", 31))
GRADIENTS = ("all_reduce", 1000, "Float", Frame("<module>", "/work/train.py", 31))
CALLBACK = Frame("on_batch_end", "/work/train.py", 12)


def difference(*endings):
    def history(calls):
        return [
            Collective(
                group="0", backend="nccl", sequence=number, operation=name, done=True, elements=size, dtype=dtype,
                stack=[frame],
            )
            for number, (name, size, dtype, frame) in enumerate([FLAG, GRADIENTS] * 5 + calls)
        ]  # fmt: skip

    return first_difference(
        [
            Process(pid=rank + 2, parent=1, name="train.py", started_at=0, rank=rank, collectives=history(calls))
            for rank, calls in enumerate(endings)
        ]
    )


@pytest.mark.parametrize(
    "ending",
    [[("broadcast", 4, "Float", CALLBACK)], [("broadcast", 1, "Long", CALLBACK), FLAG]],
    ids=["of another type and size", "alike, so that only the next calls clash"],
)
def test_the_extra_call_is_blamed(ending):
    found = difference([FLAG, GRADIENTS], ending)
    assert [(call.process.rank, location(call.stack)) for call in found.odd] == [(1, "train.py:12 in on_batch_end")]
    assert not found.sizes_differ


def test_the_same_bytes_from_another_line_are_no_mismatch():
    assert difference([FLAG, GRADIENTS], [("broadcast", 2, "Float", CALLBACK), GRADIENTS]) is None


def behind_a_backward_pass(waits_at, clash):
    """Each rank has queued DDP's all_reduce, which has no frames. `clash` replaces that of some ranks."""

    def entry(sequence, name="all_reduce", size=1000, stack=()):
        fields = {"operation": name, "elements": size, "dtype": "Float", "stack": list(stack)}
        return Collective(group="0", backend="nccl", sequence=sequence, done=sequence < 9, synchronous=True, **fields)

    ranks = [
        process(
            spinning(tid=10 + rank, stack=[Frame("main", "/work/train.py", line, code="print(loss.item())")]),
            rank=rank, world_size=3, uses_gpu=True, probed=True, steps=9,
            groups=[Group(name="0", backend="nccl", ranks=[0, 1, 2], sequence=9)],
            collectives=[*map(entry, range(9)), entry(9, *clash.get(rank, ()))],
        )
        for rank, line in enumerate(waits_at)
    ]  # fmt: skip
    source = [
        SourceLine(file="/work/train.py", line=48, code="print(loss.item())", branches=[Branch(47, "`if rank == 0`")]),
        SourceLine(file="/work/train.py", line=42, code="x = x.cuda()"),
        SourceLine(file="/work/train.py", line=12, code="dist.broadcast(flag, 1)"),
    ]
    return diagnose(Evidence(job=JobEvidence(host="a", occasion="hang", look=snapshot(*ranks), source=source)))


def test_a_rank_that_only_waits_in_its_own_branch_is_not_said_to_have_made_the_call_there():
    found = behind_a_backward_pass([48, 42, 42], {1: ("broadcast", 4, [CALLBACK])})
    assert (found.culprit.rank, found.culprit.location) == (1, "train.py:12 in on_batch_end")
    assert "train.py:48" not in found.causes[0].summary + found.causes[0].remedy


def test_nor_if_its_backward_pass_is_the_odd_call():
    found = behind_a_backward_pass([48, 42, 42], {0: ("reduce_scatter", 4)})
    assert found.culprit.rank == 0
    assert "comes from a backward pass" in found.causes[0].remedy
    assert "branch" not in found.causes[0].summary
