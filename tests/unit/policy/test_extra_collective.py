"""An extra collective that pairs up with a framework's own, such as the broadcast that Lightning makes in each step."""

import pytest

from stallwart.analysis.calls import first_difference
from stallwart.analysis.frames import location
from stallwart.evidence.job import Collective, Frame, Process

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
