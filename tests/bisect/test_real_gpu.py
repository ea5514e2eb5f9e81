import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu
JOBS = Path(__file__).with_name("jobs")


def test_blocking_launches_give_the_true_line_of_a_device_side_assert(bench):
    outcome = bench.run([sys.executable, JOBS / "bad_index.py"], "--only blocking")
    assert outcome.report["trials"][0]["failure"]["location"].endswith("bad_index.py:11 in report")
    assert outcome.report["true_location"].endswith("bad_index.py:7 in look_up")
    assert "bad_index.py:7" in outcome.stdout
    assert (outcome.status, outcome.report["verdict"], outcome.leftovers) == (0, None, [])


@pytest.mark.parametrize("switch", ["", "no-cudnn", "no-pinning", "no-workers"])
def test_each_switch_changes_what_the_gpu_does_and_nothing_else(bench, switch):
    seen, _ = bench.under_switch([sys.executable, JOBS / "switched.py"], switch)
    assert seen["cudnn_ran"] == (switch != "no-cudnn")
    assert seen["pinned"] == [switch != "no-pinning"] * 2
    assert seen["worker"] == (switch != "no-workers")
