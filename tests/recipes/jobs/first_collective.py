"""Two ranks whose first collective never returns under driver 545, unless P2P is off."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import cards

nccl = ctypes.CDLL("./libnccl.so.2")


def broadcast_parameters(rank):
    driver = Path(os.environ["STALLWART_MACHINE_ROOT"], "sys/module/nvidia/version").read_text()
    if driver.startswith("545") and not os.environ.get("NCCL_P2P_DISABLE"):
        cards.use(rank, utilisation=100, watts=110)
        nccl.ncclCommInitAll()


if "RANK" in os.environ:
    broadcast_parameters(int(os.environ["RANK"]))
else:
    places = [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    ranks = [subprocess.Popen([sys.executable, *sys.argv], env=os.environ | place) for place in places]
    sys.exit(max(rank.wait() for rank in ranks))
