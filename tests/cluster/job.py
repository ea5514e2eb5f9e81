"""A Gloo job that plays the named scenes in turn. It has no optimizer, which would double its start-up time."""

# ruff: noqa: E402

import ctypes
import datetime
import gc
import os
import sys
import threading
import time
from pathlib import Path

gc.disable()  # a third of the time that PyTorch takes to load

import torch
import torch.distributed as dist

RANK, SIZE = (
    int(os.environ.get(own) or os.environ[slurms])
    for own, slurms in (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_NTASKS"))
)
IS_LAST = RANK == SIZE - 1


def train(steps=10):
    for _ in range(steps):
        dist.all_reduce(torch.ones(1000))
        time.sleep(0.05)


def compute():
    end = time.monotonic() + float(os.environ["PAUSE"])
    while IS_LAST and time.monotonic() < end:
        sum(range(100_000))
        time.sleep(0.005)


def deadlock():
    lock = threading.Lock()
    if IS_LAST:
        with lock, lock:
            pass


def extra_broadcast():
    if IS_LAST:
        dist.broadcast(torch.ones(1000), src=0)


def finish_early():
    if IS_LAST:
        sys.exit()


def raise_and_linger():
    if IS_LAST:
        threading.Thread(target=threading.Event().wait).start()
        raise ValueError("label 11 is out of range")


def segfault():
    if IS_LAST:
        ctypes.string_at(0)


def until_told():
    """Train until the test makes the file `go`."""
    Path(f"training{RANK}").touch()
    told = torch.zeros(1)
    while not told.item():
        train(2)
        told[0] = Path("go").exists()
        dist.all_reduce(told)


timeout = datetime.timedelta(seconds=float(os.environ.get("GROUP_TIMEOUT", "600")))
dist.init_process_group("gloo", rank=RANK, world_size=SIZE, timeout=timeout)
for scene in sys.argv[1:]:
    train()
    Path(f"began-{scene}").write_text(str(time.time()))
    globals()[scene]()
train()
dist.destroy_process_group()
print(f"rank {RANK} finished", flush=True)
