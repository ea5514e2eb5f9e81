"""Files that earlier releases wrote. None may be changed, and each must open with nothing lost."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from stallwart.diagnosis import Incident
from stallwart.evidence.bundle import Evidence

STORED = Path(__file__).with_name("stored")


def losses(stored, read, path=""):
    if isinstance(stored, dict) and isinstance(read, dict):
        return [loss for key, value in stored.items() for loss in losses(value, read.get(key), f"{path}.{key}")]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [loss for pair in zip(stored, read, strict=True) for loss in losses(*pair, path)]
    return [] if stored == read else [path]


@pytest.mark.parametrize(
    "file", sorted([*STORED.glob("*.evidence.json"), *STORED.glob("*.diagnosis.json")]), ids=lambda file: file.name
)
def test_every_stored_value_is_read(file):
    data = file.read_bytes()
    value = msgspec.json.decode(data, type=Incident if "diagnosis" in file.name else Evidence)
    assert losses(json.loads(data), json.loads(msgspec.json.encode(value))) == []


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
