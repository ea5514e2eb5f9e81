"""What `stallwart run` costs a healthy job, beside the same job without it.

python -m benchmarks.run_cost [--cuda] [start-up] [restart] [step] [footprint]
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STALLWART = [sys.executable, "-m", "stallwart", "run", "--"]
STEADY = str(Path(__file__).parent / "jobs" / "steady.py")
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
MIB = 1 << 20
KILLED = """
import os, time
step = 1 + sum(name.startswith("attempt") for name in os.listdir())
print("step", step, time.time(), flush=True)
open(f"attempt{step}", "w").close()
time.sleep(1)
print("step", step, time.time(), flush=True)
if step < 21:
    os.kill(os.getpid(), 9)
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def verdict(met):
    return "met" if met else "MISSED"


def start_up(_options):
    def timed(prefix):
        began = time.time()
        command = [*prefix, sys.executable, "-c", "import time; print(time.time()); time.sleep(0.5)"]
        first_line = float(subprocess.run(command, capture_output=True, check=True).stdout)
        return first_line - began, time.time() - began

    pairs = [(timed([]), timed(STALLWART)) for _ in range(11)]
    first, whole = (statistics.median(watched[part] - bare[part] for bare, watched in pairs) for part in (0, 1))
    print(f"start-up: {first:.3f} s added before the job's first line, {whole:.3f} s to the whole run")
    print(f"  target 0.4 s: {verdict(whole <= 0.4)}")
    return whole <= 0.4


def restart(_options):
    """The time from a kill to the next attempt's first line, beside that under a shell's loop."""
    job = [sys.executable, "-c", KILLED]

    def gaps(command):
        with tempfile.TemporaryDirectory() as folder:
            environment = ENVIRONMENT | {"STALLWART_HOME": folder}
            output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
        moments = [float(line.split()[-1]) for line in output.splitlines()]
        return [start - kill for kill, start in zip(moments[1::2], moments[2::2], strict=False)]

    bare = statistics.median(gaps(["sh", "-c", 'until "$@"; do :; done', "sh", *job]))
    added = [gap - bare for gap in gaps([*STALLWART[:-1], "--max-restarts", "20", "--", *job])]
    print(
        f"restart: {len(added)} of 20; added {statistics.median(added):.3f} s at the median, {max(added):.3f} s at most"
    )
    met = len(added) == 20 and max(added) <= 0.5
    print(f"  target 0.5 s: {verdict(met)}")
    return met


def step(options):
    size = ["--cuda", "--width", "4096", "--batch", "6144"] if options.cuda else ["--width", "256", "--batch", "256"]

    def step_seconds(prefix):
        rank = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = [*prefix, sys.executable, STEADY, "--seconds", str(options.step_seconds), *size]
        output = subprocess.run(command, env=ENVIRONMENT | rank, capture_output=True, check=True).stdout
        return float(output.split()[-1])

    bare, watched = [], []
    for pair in range(options.pairs):
        sides = [(bare, []), (watched, STALLWART)]
        for times, prefix in sides[:: -1 if pair % 2 else 1]:  # the order alternates, so that drift cancels
            times.append(step_seconds(prefix))
        print(f"step: {bare[-1] * 1000:.3f} ms bare, {watched[-1] * 1000:.3f} ms supervised", flush=True)
    ratio = statistics.median(watched) / statistics.median(bare)
    print(f"  ratio of medians {ratio:.4f}, target 1.005: {verdict(ratio <= 1.005)}")
    return ratio <= 1.005


def own_processes(supervisor):
    """The supervisor and its helpers: every child but the job."""
    found = [supervisor]
    for child in supervisor.children():
        with contextlib.suppress(psutil.Error):
            found += [child] if "STALLWART_HELPER" in child.environ() else []
    return found


def usage(supervisor):
    """Return the time, the supervisor's resident memory, that of all our processes, and their CPU seconds."""
    together = cpu = 0
    for process in own_processes(supervisor):
        with contextlib.suppress(psutil.Error):
            together += process.memory_full_info().pss
            cpu += sum(process.cpu_times()[:4])
    return time.monotonic(), supervisor.memory_info().rss / MIB, together / MIB, cpu


def footprint(options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node", "8"]
    job = [STEADY, "--seconds", str(options.footprint_seconds), "--pause", "0.05", "--lines", "10"]
    child = subprocess.Popen([*STALLWART, *launcher, *job], env=ENVIRONMENT, stdout=subprocess.PIPE)
    supervisor, samples, lines = psutil.Process(child.pid), [], 0
    child.stdout.readline()
    due = time.monotonic() + 12  # the snapshot of the machine is taken once, before this
    for line in child.stdout:
        lines += 1
        if time.monotonic() > due and line.startswith(b"rank"):
            samples.append(usage(supervisor))
            due += 2
    child.wait()
    first, middle, last = samples[0], samples[len(samples) // 2], samples[-1]
    share = (last[3] - first[3]) / (last[0] - first[0])
    peak, together = (max(sample[column] for sample in samples) for column in (1, 2))
    growth = last[1] - middle[1]
    print(f"footprint with 8 ranks, {lines} lines in {options.footprint_seconds:g} s:")
    print(f"  supervisor {peak:.1f} MiB resident, {growth:+.1f} MiB over the second half")
    print(f"  with its helpers {together:.1f} MiB (proportional set size) and {share:.2%} of a core")
    met = max(peak, together) < 60 and share < 0.02 and growth < 2
    print(f"  targets 60 MiB, 2%, flat: {verdict(met)}")
    return met


def main():
    parts = {"start-up": start_up, "restart": restart, "step": step, "footprint": footprint}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--cuda", action="store_true", help="measure the step time on a GPU")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--step-seconds", type=float, default=10)
    parser.add_argument("--footprint-seconds", type=float, default=300)
    options = parser.parse_args()
    results = [parts[name](options) for name in options.parts]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
