"""What training on other people's frameworks has shown. benchmarks/frameworks.py runs the frameworks themselves."""

import re
import sys

import pytest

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
