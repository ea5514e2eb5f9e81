"""A real PyTorch job that fails in the way that its argument names."""

import ctypes
import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader


class Samples:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 20 and sys.argv[1] == "loader_raises":
            raise KeyError("label")
        if index == 20:
            print("stuck", flush=True)
            time.sleep(600)
        return torch.ones(2)


def raises():
    raise ValueError("could not parse sample 4711")


def segfaults():
    ctypes.string_at(0)


def broadcasts():
    dist.broadcast(torch.ones(1), 0, async_op=True).wait(datetime.timedelta(seconds=2))


def train(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=3)
    timeout = datetime.timedelta(seconds=2 if sys.argv[1] == "broadcasts" else 200)
    try:
        for step in range(10):
            if step == 5:
                dist.barrier()
            if (rank, step) == (1, 5):
                globals()[sys.argv[1]]()
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait(timeout) if step == 5 else work.wait()
            print(f"step {step} loss 0.5", flush=True)
    finally:
        if sys.argv[1] == "broadcasts":
            (draft := Path(f"draft_{rank}")).write_bytes(torch._C._distributed_c10d._dump_fr_trace())
            draft.rename(f"trace_{rank}")
            while len(list(Path().glob("trace_*"))) < 3:
                time.sleep(0.1)
            os._exit(0)


if __name__ == "__main__":
    if sys.argv[1].startswith("loader"):
        list(DataLoader(Samples(), batch_size=4, num_workers=2))
    elif "RANK" in os.environ:
        train(int(os.environ["RANK"]), Path("store").absolute())
    else:
        torch.multiprocessing.start_processes(train, (Path("store").absolute(),), 3, start_method="fork")
