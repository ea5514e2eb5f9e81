"""What training on other people's frameworks has shown. benchmarks/frameworks.py runs the frameworks themselves."""

import re
import sys

import msgspec
import pytest

from stallwart.history import store
from stallwart.history.records import RunRecord
from stallwart.report.charts import make_grid
from stallwart.report.timeline import Slot, Stretch, Timeline
from stallwart.report.writing import make_report

COMPLAINS = """
import os, sys, traceback

def show(action):
    try:
        action()
    except BaseException:
        traceback.print_exc()

os.makedirs("broken", exist_ok=True)
with open("broken/torch.py", "w") as file:
    file.write("raise OSError('libcudart.so.12: cannot open shared object file')")
sys.path.insert(0, "broken")
show(lambda: __import__("torch"))
del sys.path[0]

import torch

list(torch.utils.data.DataLoader(range(4), pin_memory=True, pin_memory_device="cpu"))
show(lambda: sys.exit(3))
show(torch.distributed.destroy_process_group)
show(lambda: torch.save(sys, "module.pt"))
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a wrapper cannot take itself out of a traceback")
def test_warnings_and_tracebacks_read_as_without_us(bench):
    job = bench.script(COMPLAINS)
    assert bench.start(job).wait(180) == 0
    bare = bench.read("stderr")
    assert re.search(r"dataloader.py:\d+: UserWarning: .*pin_memory", bare)
    assert bare.count("Traceback") == 4
    assert bench.run(job, "--max-restarts 1").stderr == bare * 2


def still_seconds(phases, *, ended_well):
    """Each phase is its seconds, whether the ranks step in it, and whether the job makes any progress."""
    slots, since_step, since_progress = [], 0, 0
    for seconds, steps, progresses in phases:
        for _ in range(seconds):
            since_step, since_progress = (since_step + 1) * (not steps), (since_progress + 1) * (not progresses)
            slots.append(Slot(len(slots) + 1, since_progress, dict.fromkeys((0, 1), (steps, since_step))))
    whole = Stretch(start=0, end=len(slots), slots=msgspec.Raw(msgspec.json.encode(slots)))
    timeline = Timeline(run_id="run", host="vm", began_at=0, ranks=[0, 1], whole=whole)
    grid = make_grid([(timeline, whole)], ended_well=ended_well)
    return (grid.lanes[1].stall > 0).sum() * grid.column_seconds


def test_evaluation_and_a_good_ending_are_not_drawn_as_standing_still():
    training, evaluation, silence = (20, 5, True), (15, 0, True), (10, 0, False)
    assert still_seconds([training, evaluation, training, silence], ended_well=True) == 0
    assert still_seconds([training, silence, training], ended_well=True) == 10
    assert still_seconds([training, evaluation, silence], ended_well=False) == pytest.approx(10, abs=1)


def test_a_packages_version_is_not_taken_for_an_address():
    fingerprint = {"package.opencv-python-headless": "5.0.0.93"}
    store.save(
        RunRecord(id="a", kind="run", began_at=1e9, host="vm", command=["a", "10.1.2.3"], fingerprint=fingerprint)
    )
    text = make_report(None, "report.md", keep_names=False)[0].decode()
    assert "| opencv-python-headless | 5.0.0.93 |" in text
    assert "10.1.2.3" not in text
