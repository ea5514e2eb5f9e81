"""Measures reports, the recorder, the removal of secrets and the cost of alerts, each beside a peer in one run.

python -m benchmarks.report [large|recorder|secrets|alerts]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from stallwart.privacy.names import Anonymiser
from stallwart.privacy.secrets import scrub_text
from stallwart.report.timeline import Slot, Track
from tests.report.invented import large_job

STALLWART = [sys.executable, "-m", "stallwart"]
AWKWARD = [
    "a", "a.", "a-", "token=", "token=\"", "--token ", "eyJa", "eyJaaaaaaaaa.", "http://a:", "a://", "1.", "a:",
    "a@", " ", "-----BEGIN PRIVATE KEY-----", "curl ", "ssh ", "?sig=", "a[1", "/home/", "hf_", "host: ",
    "a1.b.", "&token=", "|token", "token:\n ", "key='", "login ", "token=a,", "│ token = aaaaaaaa │\n",
]  # fmt: skip


def cpu_seconds(work):
    before = sum(os.times()[2:4]) + time.process_time()
    work()
    return sum(os.times()[2:4]) + time.process_time() - before


def large(directory):
    large_job(directory / "job", hosts=125, samples=600)
    peer = cpu_seconds(lambda: [len(json.loads(file.read_bytes())) for file in directory.glob("job/timelines/*")])
    for name in ("a.html", "a.md", "a.tar.gz"):
        command = [*STALLWART, "report", directory / "job", "--output", directory / name]
        seconds = cpu_seconds(lambda command=command: subprocess.run(command, check=True, capture_output=True))
        size = (directory / name).stat().st_size >> 10
        print(f"{name}: {size} KiB in {seconds:.1f} s, {seconds / peer:.1f} times json.loads of the timelines")


def recorder(_directory):
    def record(seconds):
        track = Track()
        for now in range(1, seconds):
            gpus = {gpu: [(n, n, n, 1) for n in (97, 650, 71000, 65)] for gpu in range(8 * (now % 5 == 0))}
            track.add(Slot(now, 0, dict.fromkeys(range(8), (2, 0)), gpus))
        return track

    week = 7 * 86400
    print(f"a week of 8 ranks and 8 GPUs: {1e6 * cpu_seconds(lambda: record(week)) / week:.0f} microseconds a sample")
    for seconds in (600, 36_000):
        tracemalloc.start()
        stored = len(record(seconds).stretch().slots)
        print(
            f"after {seconds} s: {stored >> 10} KiB stored, at most {tracemalloc.get_traced_memory()[1] >> 10} KiB held"
        )
        tracemalloc.stop()


def secrets(_directory):
    def conceal(text):
        return cpu_seconds(lambda: Anonymiser([("output", scrub_text(text))]).text(text))

    log = "".join(f"[rank{n % 8}]: step {n} loss=0.{n} lr: 3e-4 /home/ann/run dgx7:1:2 [0]\n" for n in range(30_000))
    scrubbing = cpu_seconds(lambda: scrub_text(log))
    print(f"a log: secrets at {len(log) / scrubbing / 1e6:.0f} MB/s, names too at {len(log) / conceal(log) / 1e6:.1f}")
    times = {part: [conceal(part * (size // len(part))) for size in (100_000, 400_000)] for part in AWKWARD}
    worst, slowest = max(times, key=lambda part: times[part][1] / times[part][0]), max(times, key=times.get)
    print(f"four times the text takes at most {times[worst][1] / times[worst][0]:.1f} times as long ({worst!r})")
    print(f"the slowest text: {0.4 / times[slowest][1]:.2f} MB/s ({slowest!r})")


def alerts(directory):
    job = ["sh", "-c", '[ "$STALLWART_ATTEMPT" = 2 ] || { sleep 2; date +%s.%N; kill -9 $$; }; date +%s.%N']

    def once(options):
        command = [*STALLWART, "run", "--max-restarts", "1", *options, "--", *job]
        killed, restarted = map(float, subprocess.run(command, capture_output=True, cwd=directory).stdout.split())
        return restarted - killed, time.time() - restarted

    with socket.create_server(("127.0.0.1", 0)) as silent:
        hanging = ["--notify", f"json://127.0.0.1:{silent.getsockname()[1]}", "--on-incident", "sleep 8"]
        for name, options in (("no receiver", []), ("hanging receivers", hanging)):
            restart, end = map(statistics.median, zip(*(once(options) for _ in range(5)), strict=True))
            print(f"{name}: a restart takes {restart:.3f} s, the end {end:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, recorder, secrets, alerts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=list(parts))
    chosen = parser.parse_args().part
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"STALLWART_HOME": scratch, "STALLWART_CONFIG": ""}
        for part in [parts[chosen]] if chosen else parts.values():
            part(Path(scratch))
