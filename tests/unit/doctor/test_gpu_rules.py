import pytest

from stallwart.diagnose.machine import busy_reason
from stallwart.evidence.machine import Gpu, GpuPair, GpuUser, blank_machine
from tests.doctor.described import RTX_3090, causes, judge


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({"claims_p2p": True}, {"platform.p2p"}),
        ({"claims_p2p": False}, set()),
        ({"claims_p2p": True, "nvlink": True}, set()),
    ],
)
def test_the_drivers_own_claim_of_p2p_counts(claim, expected):
    machine = blank_machine("live")
    machine.driver, machine.gpus = "545.23.08", [Gpu(index=index, name=RTX_3090) for index in (0, 1)]
    machine.pairs = [GpuPair(first=0, second=1, **claim)]
    assert causes(judge(machine)) == expected


@pytest.mark.parametrize(
    ("state", "busy"),
    [
        ({"users": [], "utilisation": 12, "memory_used": 600 << 20}, False),
        ({"users": [GpuUser(pid=7)], "utilisation": 0}, True),
        ({"users": [], "utilisation": 95}, True),
        ({"memory_used": 20 << 30, "memory_total": 24 << 30}, True),
        ({}, True),
    ],
)
def test_when_a_gpu_is_busy(state, busy):
    assert bool(busy_reason(Gpu(index=0, **state))) == busy
