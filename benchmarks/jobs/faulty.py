"""A three-rank job in which rank 1 goes wrong at step 20. Arguments: the fault, a file for its time, a timeout."""

import datetime
import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

fault, marker, timeout = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout) if timeout else None)
monitor = None
if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:  # ft_launcher sees only a job that sends it heartbeats
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()

for step in range(40):
    if step == 20 and dist.get_rank() == 1:
        marker.write_text(str(time.time()))
        if fault == "mismatch":
            dist.broadcast(torch.zeros(4), src=0)
        elif fault == "deadlock":
            lock = threading.Lock()
            with lock, lock:
                pass
        else:
            threading.Thread(target=threading.Event().wait).start()
            raise ValueError("bad sample")
    if monitor:
        monitor.send_heartbeat()
    dist.all_reduce(torch.ones(8))
    time.sleep(0.02)
