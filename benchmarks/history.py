"""Measures what the history costs a run, and how often its statistics call a useless change a cure.

python -m benchmarks.history [cost] [statistics]
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

from stallwart.diagnose.engine import diagnose
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.bundle import Evidence
from stallwart.history import database, store
from stallwart.history.recall import recall_in_time
from stallwart.logs.scan import scan_bytes
from tests.history.made_up import false_cures, false_cures_at_start, record

TRIALS, PAIRS = 10_000, 30
STALLWART = """
import sys, types
if {without}:
    sys.modules["stallwart.history.callback"] = types.SimpleNamespace(HistoryCallback=lambda run: None)
from stallwart.cli.main import main
main()
"""


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run(job, *, without):
    command = [sys.executable, "-c", STALLWART.format(without=without), "run", "--", *job]
    return seconds(lambda: subprocess.run(command, check=True))


def fill():
    generator = random.Random(0)
    fingerprint = {f"package.number-{number}": "1.2.3" for number in range(30)}
    with database.opened(store.database_path(), 1) as opened:
        for number in range(database.KEPT_RECORDS):
            failure = {"steps": generator.randrange(10**6)} if generator.random() < 0.2 else None
            changed = fingerprint | {"driver": f"5{number // 300}0"}
            made = record(number / 100, f"{number % 7}.py", fingerprint=changed, failure=failure, hours=0.2)
            opened.put(made)
    return made


def cost():
    run(["true"], without=False)
    last = fill()
    print(f"With {database.KEPT_RECORDS} records, {store.database_path().stat().st_size / 2**20:.1f} MiB:")
    for job in (["true"], ["sleep", "1"]):
        pairs = [(run(job, without=False), run(job, without=True)) for _ in range(PAIRS)]
        recorded, bare = (statistics.median(each) for each in zip(*pairs, strict=True))
        print(f"  {' '.join(job)}: {recorded:.3f} s, and {bare:.3f} s without history; {recorded / bare:.2f} times")
    present, knowledge = record(31, "0.py", fingerprint=last.fingerprint, failure={"steps": 5}), built_in_knowledge()
    logs = [scan_bytes("output", b"RuntimeError: CUDA error: unspecified launch failure", knowledge)]

    def recall_and_diagnose():
        diagnose(Evidence(logs=logs, history=recall_in_time(present, lambda: present)), knowledge)

    print(f"  recalling and diagnosing: {statistics.median(seconds(recall_and_diagnose) for _ in range(9)):.3f} s")
    listing = [sys.executable, "-m", "stallwart", "history"]
    times = (seconds(lambda: subprocess.run(listing, stdout=subprocess.DEVNULL, check=True)) for _ in range(5))
    print(f"  stallwart history: {statistics.median(times):.2f} s")


def error_rates():
    print(f"Useless changes called cures, of {TRIALS} each:")
    for failures in (1, 2, 3, 5, 10):
        plain, amid_others = (false_cures(TRIALS, failures, idle_changes=share) for share in (0, 0.5))
        naive = (1 + 3 / failures) ** -failures  # exact, for one who waits three times the mean time between failures
        print(f"  after {failures} failures: {plain:.1%}; amid others {amid_others:.1%}; rule of three {naive:.1%}")
    for probability in (0.1, 0.3, 0.7):
        print(f"  hangs at {probability:.0%} of starts: {false_cures_at_start(TRIALS, probability):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["STALLWART_HOME"] = home
        for part in sys.argv[1:] or ("cost", "statistics"):
            {"cost": cost, "statistics": error_rates}[part]()
