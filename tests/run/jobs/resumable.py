"""A job that saves every 5 steps and resumes. Usage: resumable.py FAULT STEP...; the fault strikes once at each."""

# ruff: noqa: E402

import gc
import os
import signal
import sys
import threading
import time
from pathlib import Path

gc.disable()  # a third of the time that PyTorch takes to load

import torch
import torch.distributed as dist

fault, *strikes = sys.argv[1:]
rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
net = model = torch.nn.Linear(4, 1)
if size > 1:
    dist.init_process_group("gloo", init_method=os.environ.get("INIT_METHOD"), rank=rank, world_size=size)
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer, first = torch.optim.SGD(net.parameters(), lr=0.01), 0
if os.path.exists("state.pt") and fault != "forgetful_bug":
    first, weights = torch.load("state.pt")
    net.load_state_dict(weights)

for step in range(first, 30):
    struck = Path(f"struck{step}")
    if str(step) in strikes and rank == size - 1 and (fault.endswith("bug") or not struck.exists()):
        struck.touch()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            threading.Event().wait()
        raise OSError("the bucket did not answer")
    optimizer.zero_grad()
    model(torch.full((4,), step / 30)).sub(1).square().backward()
    optimizer.step()
    time.sleep(0.02)
    if rank == 0 and step % 5 == 4:
        torch.save((step + 1, net.state_dict()), "draft.pt")
        os.replace("draft.pt", "state.pt")
if rank == 0:
    print("trained from step", first)
