"""Counts false stops among generated programs that cannot deadlock (tests/run/jobs/programs.py).

python -m benchmarks.healthy_jobs simulated [--count N]
python -m benchmarks.healthy_jobs real [--cuda] [--count N] [--parallel N] [--pauses KIND...] [--record DIR]
python -m benchmarks.healthy_jobs record FILE -- COMMAND...

`record` supervises any command and keeps what was seen in each pause, as a fixture for tests/unit/policy/recorded.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

TESTS = Path(__file__).parent.parent / "tests" / "run"


def simulated(options):
    from stallwart.settings import RunSettings
    from tests.run.jobs.programs import generate
    from tests.support.simulated_job import SimulatedJob

    shapes = (
        (None, {}),
        (None, {"idle": (320, 400), "busy": (320, 400), "pauses": 2, "kinds": ("sleep", "poll", "compute", "child")}),
        (RunSettings(hang_timeout=5), {"idle": None, "busy": (8, 14)}),
    )
    stopped, seconds = [], 0
    for seed in range(options.first, options.first + options.count):
        backend, (settings, shape) = ("gloo", "nccl")[seed % 2], shapes[max(0, seed // 2 % 8 - 5)]
        job = SimulatedJob(generate(seed, backend, **shape), backend, has_nvml=bool(settings or seed % 3))
        stopped += [seed] * (job.supervise(settings) != "finished")
        seconds += job.now
    print(f"{len(stopped)} of {options.count} stopped, in {seconds / 3600:.0f} simulated hours", *stopped)
    return bool(stopped)


def real(options):
    def run(seed):
        with tempfile.TemporaryDirectory() as folder:
            job = [sys.executable, TESTS / "jobs" / "generated.py", str(seed), *["--cuda"] * options.cuda]
            job += ["--pauses", *options.pauses] if options.pauses else []
            supervisor = ["-m", "stallwart", "run"]
            if options.record:
                supervisor = ["-m", __spec__.name, "record", options.record / f"generated-{seed}.json.gz"]
            environment = os.environ | {
                "STALLWART_HOME": folder, "STALLWART_REPORT": f"{folder}/report", "STALLWART_HARD_TIMEOUT": "100",
                "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(8000 + seed % 2000),
            }  # fmt: skip
            began = time.monotonic()
            done = subprocess.run([sys.executable, *supervisor, "--", *job], env=environment, capture_output=True)
            incidents = json.loads(Path(folder, "report").read_text())["incidents"]
        is_harmed = done.returncode != 0 or bool(incidents)
        errors = done.stderr.decode()[-3000:] * is_harmed
        print(f"{seed}: status {done.returncode} after {time.monotonic() - began:.0f} s {errors}", flush=True)
        return is_harmed, time.monotonic() - began

    with ThreadPoolExecutor(options.parallel) as pool:
        harmed, seconds = zip(*pool.map(run, range(options.first, options.first + options.count)), strict=True)
    print(f"{sum(harmed)} of {options.count} harmed, in {sum(seconds) / 3600:.2f} hours")
    return any(harmed)


def record(options):
    from stallwart.cli.configuration import configure
    from stallwart.run import supervise
    from stallwart.supervisor.sampler import PauseSampler

    pauses, take = {}, PauseSampler.snapshot

    def take_and_keep(sampler, **how):
        take(sampler, **how)
        pauses.setdefault(sampler.began, []).append((sampler.length, sampler.graph.snapshot))

    PauseSampler.snapshot = take_and_keep
    status = supervise(options.command, configure({}))
    text = msgspec.json.encode(list(pauses.values())).decode()
    text = re.sub(r"(?<=[\"' ])/[^\"' ]*?/(lib/python3\.\d+/|bin/)", r"/venv/\1", text)  # no path of the machine
    text = re.sub(r'"/(?!venv/|dev/)[^"]*/([^"/]+)"', r'"/work/\1"', text)
    options.file.write_bytes(gzip.compress(text.encode(), mtime=0))
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for function, count in ((simulated, 10_000), (real, 36)):
        part = parts.add_parser(function.__name__)
        part.add_argument("--count", type=int, default=count)
        part.add_argument("--first", type=int, default=10_000, help="the first seed")
        part.set_defaults(function=function)
    part.add_argument("--cuda", action="store_true")
    part.add_argument("--parallel", type=int, default=4)
    part.add_argument("--pauses", nargs="+", help="the kinds that may occur")
    part.add_argument("--record", type=Path, help="keep what was seen of each job in this directory")
    part = parts.add_parser("record")
    part.add_argument("file", type=Path)
    part.add_argument("command", nargs="+")
    part.set_defaults(function=record)
    options = parser.parse_args()
    return options.function(options)


if __name__ == "__main__":
    sys.exit(main())
