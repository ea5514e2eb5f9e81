"""The benchmarks reach into the package, so a change there can break one unseen. No speed is checked here."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_benchmark_of_many_nodes_counts_their_traffic():
    command = [sys.executable, "-m", "benchmarks.nodes", "--nodes", "3"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert not result.stderr
    assert result.stdout.count("verdict in") == 2
    assert " 0.0 calls" not in result.stdout
