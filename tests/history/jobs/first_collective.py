"""Two ranks whose first collective on the GPU never returns under driver 545, unless P2P is off."""

import ctypes
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def broadcast_parameters(parameters):
    dist.broadcast(parameters, 0)
    driver = Path(os.environ["STALLWART_MACHINE_ROOT"], "sys/module/nvidia/version").read_text()
    if driver.startswith("545") and not os.environ.get("NCCL_P2P_DISABLE"):
        ctypes.CDLL("./libcuda.so.1").cuStreamSynchronize()


def main(rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": sys.argv[2]}
    Path(f"rank{rank}.pid").write_text(str(os.getpid()))
    dist.init_process_group("gloo")
    broadcast_parameters(torch.ones(4))
    dist.destroy_process_group()


torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
