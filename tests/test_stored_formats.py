"""`explain` on the evidence that earlier releases saved. None of those files may be changed."""

import json
import subprocess
import sys

import pytest

from tests.support.stored import STORED


@pytest.mark.parametrize(
    ("name", "cause", "rank"),
    [
        ("device-assert", "code.device_assert", 1),
        ("mismatched-collective", "code.collective_mismatch", 1),
        ("gpu-does-not-answer", "code.kernel_bug", 0),
        ("lost-node", "platform.node_lost", 1),
        ("flipped-bit", "hardware.host", None),
    ],
)
def test_stored_evidence_is_diagnosed_again(name, cause, rank):
    command = [sys.executable, "-m", "stallwart", "explain", "--json", STORED / f"{name}.evidence.json"]
    diagnosis = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (diagnosis["causes"][0]["id"], (diagnosis["culprit"] or {}).get("rank")) == (cause, rank)
