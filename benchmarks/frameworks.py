"""Supervises training on five frameworks, and fails on any incident or word of Stallwart's in a healthy run.

With --faults it puts faults into the last rank instead, and fails unless the symptom, cause, rank and line are right.
The jobs' Python needs torch, transformers, accelerate and lightning.

    python -m benchmarks.frameworks --seconds 200 --at-once 5 --cuda
    python -m benchmarks.frameworks trainer --pretrained distilbert/distilgpt2 --options="--hang-timeout 15"
    python -m benchmarks.frameworks --faults all --options="--hang-timeout 15"
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.run_cost import ENVIRONMENT, free_port

JOBS = Path(__file__).resolve().parent / "jobs"
FRAMEWORKS = ("trainer", "lightning", "accelerate", "compile", "fsdp2")
FAULTS = {  # the symptom, the cause, and the source of the line that must be named
    "callback": ("exception", "code.exception", "raise KeyError"),
    "collator": ("exception", "code.exception", "torch.stack(rows)"),
    "collective": ("hang", "code.collective_mismatch", "dist.broadcast("),
    "loader": ("hang", "code.dataloader", "near.recv("),
    "kill": ("killed", None, None),  # nothing shows who sent the signal, or where the process was
}
GRACE_SECONDS = 600
OUR_WORDS = re.compile(r"^stallwart: .*|^--- stallwart .*|^.*/probe/\w+\.py.*", re.MULTILINE)


def launcher(framework, options):
    ranks = str(options.ranks)
    if framework == "lightning" and not options.cuda:
        return [options.python]  # it starts the other ranks itself, but not on a GPU that they share
    if framework == "accelerate":
        several = ["--multi_gpu"] * (options.ranks > 1)  # without it, several ranks on the CPU need MPI
        settings = ["--num_processes", ranks, "--main_process_port", free_port()]
        return [options.python, "-m", "accelerate.commands.launch", *several, *settings]
    return [options.python, "-m", "torch.distributed.run", "--master-port", free_port(), "--nproc-per-node", ranks]


def job(framework, fault, options):
    command = [*launcher(framework, options), str(JOBS / f"train_{framework}.py"), *["--cuda"] * options.cuda]
    settings = {name: getattr(options, name) for name in ("seconds", "ranks", "workers", "pretrained")}
    return command + [f"--{name}={value}" for name, value in (settings | {"fault": fault}).items() if value is not None]


def flaws_of_healthy_run(report, output):
    flaws = [f"incident: {incident['headline']}" for incident in report["incidents"]] + OUR_WORDS.findall(output)
    return flaws + [f"exit status {report['exit_status']}"] * bool(report["exit_status"])


def flaws_of_diagnosis(report, fault, options):
    if len(report["incidents"]) != 1:
        return [f"{len(report['incidents'])} incidents"]
    (incident,), (symptom, cause, source) = report["incidents"], FAULTS[fault]
    culprit = incident["culprit"] or {}
    pairs = {"symptom": (incident["symptom"], symptom), "rank": (culprit.get("rank"), options.ranks - 1)}
    if cause:
        lines = (JOBS / "language.py").read_text().splitlines()
        number = next(number for number, line in enumerate(lines, 1) if source in line)
        pairs["cause"] = (next((each["id"] for each in incident["causes"]), None), cause)
        pairs["line"] = ((culprit.get("location") or "").partition(" in ")[0], f"language.py:{number}")
    if report["attempts"] > 1:
        pairs["exit status after the restart"] = (report["exit_status"], 0)
    return [f"{name} is {found}, not {wanted}" for name, (found, wanted) in pairs.items() if found != wanted]


def trial(framework, fault, options):
    """Run one job under a supervisor of its own, print a line on it, and return whether all was right."""
    name = f"{framework}-{fault}" if fault else framework
    log = options.output / f"{name}.log"
    with tempfile.TemporaryDirectory() as folder, log.open("wb") as sink:
        report = Path(folder, "report.json")
        supervisor = [sys.executable, "-m", "stallwart", "run", "--report", str(report), *shlex.split(options.options)]
        limit = ["timeout", str(options.seconds + GRACE_SECONDS)]
        environment = ENVIRONMENT | {"STALLWART_HOME": str(options.output / "home")}
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(
            options.cache.resolve() if options.cache else Path(folder, "cache")
        )
        began = time.monotonic()
        command = [*limit, *supervisor, "--", *job(framework, fault, options)]
        subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
        if not report.exists():
            flaws = ["no report was written"]
        elif fault:
            flaws = flaws_of_diagnosis(json.loads(report.read_text()), fault, options)
        else:
            flaws = flaws_of_healthy_run(json.loads(report.read_text()), log.read_text(errors="replace"))
    verdict = "\n    ".join([f"FAILED, see {log}", *flaws]) if flaws else "ok"
    print(f"{name:22} {time.monotonic() - began:4.0f} s  {verdict}", flush=True)
    return not flaws


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(FRAMEWORKS)}; all by default")
    parser.add_argument("--seconds", type=float, default=200, help="for each job, which then finishes its epoch")
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--at-once", type=int, default=1, help="how many jobs run side by side")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1, help="of each data loader")
    parser.add_argument("--faults", nargs="+", choices=[*FAULTS, "all"], default=[None])
    parser.add_argument("--options", default="", help="for `stallwart run`")
    parser.add_argument("--python", default=sys.executable, help="of the jobs")
    parser.add_argument("--pretrained", help="a causal language model for the Trainer; by default a small new one")
    parser.add_argument("--cache", type=Path, help="for torch.compile; by default each job starts with an empty one")
    parser.add_argument("--output", type=Path, help="a directory for the logs, and for STALLWART_HOME in home/")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - set(FRAMEWORKS):
        parser.error(f"unknown framework: {', '.join(sorted(unknown))}")
    options.output = (options.output or Path(tempfile.mkdtemp(prefix="frameworks-"))).resolve()
    options.output.mkdir(parents=True, exist_ok=True)
    return options


def main():
    options = parse_options()
    faults = list(FAULTS) if "all" in options.faults else options.faults
    trials = [(framework, fault) for framework in options.frameworks or FRAMEWORKS for fault in faults]
    with ThreadPoolExecutor(options.at_once) as pool:
        passed = list(pool.map(lambda each: trial(*each, options), trials))
    print(f"{sum(passed)} of {len(passed)} right; the logs are in {options.output}")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
