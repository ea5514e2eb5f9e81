"""Time to a verdict, and file traffic, for simulated jobs of up to 16,384 ranks on 2,048 nodes.

python -m benchmarks.nodes [--nodes 128 512 2048] [--directory DIR]

The supervisors' clients, files, coordinator and diagnosis are real, and the snapshots of their ranks are made up. They
take turns in one process, so a round counts for as long as its slowest node took. The peer is the least that any
coordinator must do: reading and parsing each summary with the standard library.
"""

import argparse
import collections
import gc
import json
import sys
import tempfile
import time
from pathlib import Path

from stallwart.util import files
from tests.support.simulated_cluster import PER_NODE, SimulatedJob

TRAFFIC = collections.Counter()


def count_traffic():
    def counting(function, size):
        def call(*arguments, **keywords):
            result = function(*arguments, **keywords)
            TRAFFIC.update(calls=1, bytes=size(arguments, result))
            return result

        return call

    files.read = counting(files.read, lambda _, data: len(data or b""))
    files.names_in = counting(files.names_in, lambda _, names: sum(map(len, names)))
    files.create_file = counting(files.create_file, lambda arguments, _: len(arguments[1]))


def measure(directory, count, fault):
    job = SimulatedJob(directory, count)
    TRAFFIC.clear()
    job.round()
    healthy = TRAFFIC.copy()
    culprit = count * PER_NODE * 2 // 3
    for node in job.nodes:
        node.stall(fault, culprit)
        node.look = node.look if culprit in node.ranks else None
    gc.freeze()  # the other nodes' memory is not the coordinator's
    TRAFFIC.clear()
    job.rounds.clear()
    verdicts = job.verdicts()
    assert len(verdicts) == count
    assert {(each.culprit.rank, each.culprit.host) for each in verdicts} == {(culprit, f"node{culprit // PER_NODE:04}")}
    began = time.perf_counter()
    for file in directory.glob(".board/nodes/*"):
        json.loads(file.read_bytes())
    parsing, seconds = time.perf_counter() - began, sum(job.rounds)
    print(
        f"{count:5} nodes, {fault:8}: verdict in {seconds:.2f} s over {len(job.rounds)} heartbeats, "
        f"{seconds / parsing:.1f}x one plain parse; each node's traffic: {TRAFFIC['calls'] / count:.1f} calls "
        f"and {TRAFFIC['bytes'] / count / 1024:.0f} KiB, and {healthy['calls'] / count:.1f} calls and "
        f"{healthy['bytes'] / count:.0f} B for a healthy heartbeat",
        flush=True,
    )
    return seconds, TRAFFIC["bytes"] / count, TRAFFIC["calls"] / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--directory", help="on the file system to measure; by default a temporary one")
    options = parser.parse_args()
    count_traffic()
    met = True
    for fault in ("mismatch", "deadlock"):
        results = []
        for count in options.nodes:
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                results.append(measure(Path(directory), count, fault))
            gc.unfreeze()
        growth = max(results[-1][column] / results[0][column] for column in (1, 2))
        is_met = results[-1][0] < 5 and growth < 1.25
        print(f"  a node's share grew {growth:.2f}x; targets 5 s and no growth: {'met' if is_met else 'MISSED'}")
        met &= is_met
    return not met


if __name__ == "__main__":
    sys.exit(main())
