"""Seconds from a fault in rank 1 until the job has ended with a verdict, and the rank that the verdict blames.

Compares Stallwart with torchrun and with NVIDIA's ft_launcher (pip install nvidia-resiliency-ext), each with its
defaults and with a timeout of 15 s. A launcher that shows nothing by --limit is ended there.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.run_cost import ENVIRONMENT, free_port

FAULTY = str(Path(__file__).parent / "jobs" / "faulty.py")
FAULTS = ("mismatch", "deadlock", "exception-then-hang")
TIMEOUT = 15
BLAME = (r"Root Cause.*?rank\s+: (\d+)", r"failed \(exitcode: \S+ local_rank: (\d+)")  # torchrun's, ft_launcher's


def contenders(report, ft_launcher):
    """Return, by name, the launcher's command and the process group's timeout (0 for its default)."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node", "3"]
    stallwart = [sys.executable, "-m", "stallwart", "run", "--report", str(report)]
    found = {
        "stallwart": ([*stallwart, "--", *torchrun], 0),
        "stallwart, 15 s": ([*stallwart, "--hang-timeout", str(TIMEOUT), "--", *torchrun], 0),
        "torchrun": (torchrun, 0),
        "torchrun, 15 s": (torchrun, TIMEOUT),
    }
    if ft_launcher:
        rendezvous = [
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            f"127.0.0.1:{free_port()}",
            "--local-addr",
            "127.0.0.1",
        ]
        launcher = [ft_launcher, *rendezvous, "--nproc-per-node", "3", "--max-restarts", "0", "--ft-log-level", "INFO"]
        found["ft_launcher"] = (launcher, 0)
        found["ft_launcher, 15 s"] = ([*launcher, "--ft-rank-heartbeat-timeout", str(TIMEOUT)], 0)
    return found


def end_tree(child):
    processes = [psutil.Process(child.pid), *psutil.Process(child.pid).children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    child.wait()


def trial(name, fault, options):
    with tempfile.TemporaryDirectory() as folder:
        report, marker, log = (Path(folder, file) for file in ("report.json", "marker", "log"))
        launcher, timeout = contenders(report, options.ft_launcher)[name]
        with log.open("w") as sink:
            command = [*launcher, FAULTY, fault, str(marker), str(timeout)]
            environment = ENVIRONMENT | {"STALLWART_HOME": folder}
            child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
        while child.poll() is None and not (marker.exists() and time.time() > marker.stat().st_mtime + options.limit):
            time.sleep(0.05)
        if not marker.exists():
            return f"did not reach the fault: {log.read_text()[-300:]!r}"
        seconds, output = time.time() - float(marker.read_text()), log.read_text()
        if child.poll() is None:
            end_tree(child)
            notice = re.search(r"stallwart: no progress for (\d+) s.*? for rank (\d+)", output)
            return f"still hangs at {options.limit:g} s" + (
                f"; named rank {notice[2]} at {notice[1]} s" if notice else ""
            )
        if report.exists():
            rank = json.loads(report.read_text())["incidents"][0]["culprit"]["rank"]
        else:
            named = (re.search(pattern, output, re.DOTALL) for pattern in BLAME)
            rank = next((match[1] for match in named if match), "none")
        return f"{seconds:.1f} s, blames rank {rank}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--limit", type=float, default=60)
    parser.add_argument("--ft-launcher", default=shutil.which("ft_launcher"))
    options = parser.parse_args()
    if not options.ft_launcher:
        print("ft_launcher was not found and is left out")
    print(f"| | {' | '.join(FAULTS)} |\n|---|{'---|' * len(FAULTS)}")
    with ThreadPoolExecutor(len(FAULTS)) as pool:  # the three mostly wait, so they can share the cores
        for name in contenders("", options.ft_launcher):
            cells = pool.map(lambda fault, name=name: trial(name, fault, options), FAULTS)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
