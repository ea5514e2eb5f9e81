"""The host-memory test beside memtester and stressapptest (Debian's packages), in bytes verified a second.

python -m benchmarks.stress_host [--megabytes 1024] [--memtester-megabytes 256] [--seconds 10] [--quick]

A byte counts as verified each time that it is read back and compared. No figure includes the first
touch of the memory, which measures the kernel or the hypervisor.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys

from stallwart.stress.session import StressSession
from stallwart.stress.settings import StressSettings

MIB = 1 << 20
TARGET = 5
# In a loop, memtester 4 reads its whole buffer this often: 16 times against addresses, and 1,292 times one half
# against the other. Both halves count as verified.
MEMTESTER_PASSES = 16 + 8 + 64 + 256 + 64 + 128 + 512 + 128 + 128 + 2 + 2
QUICK_MASK, QUICK_PASSES = "0x100", 16 + 64  # its address and solid-bits tests


def stallwart(megabytes, seconds):
    settings = StressSettings(
        python=sys.executable, seconds=seconds, tests=("host-memory",), host_bytes=megabytes * MIB
    )
    results = [run.tests["host-memory"] for run in StressSession(settings).run().runs]
    workers = [result for result in results if result.buffer_bytes]
    if not workers or any(result.wrong_words for result in results):
        sys.exit("the host-memory test did not pass")
    longest = max(sum(work.seconds for work in result.work.values() if work.bytes_verified) for result in workers)
    return sum(result.bytes_verified for result in workers) / longest, sum(result.buffer_bytes for result in workers)


def memtester(megabytes, quick):
    command, started = [_tool("memtester"), f"{megabytes}M", "1"], os.times().children_user
    mask = {"MEMTESTER_TEST_MASK": QUICK_MASK} if quick else {}
    output = subprocess.run(command, env=mask, capture_output=True, text=True, check=True).stdout
    size = int(re.findall(r"got +\d+MB \((\d+) bytes", output)[-1])  # it takes less where it may not lock more
    return (QUICK_PASSES if quick else MEMTESTER_PASSES) * size / (os.times().children_user - started), size


def stressapptest(megabytes, seconds):
    command = [_tool("stressapptest"), "-M", str(megabytes), "-s", str(round(seconds))]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # It reports bytes read plus bytes written, and checksums those that it reads.
    return float(re.search(r"Memory Copy: \S+ at ([\d.]+)MB/s", output)[1]) * MIB / 2, megabytes * MIB


def _tool(name):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or sys.exit(f"{name} is not installed")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--memtester-megabytes", type=int, default=256, help="its one loop takes minutes a gigabyte")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--quick", action="store_true", help="run two of memtester's tests, not its whole loop")
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; memtester uses one")
    rates = {}
    for tool, *arguments in (
        (stallwart, options.megabytes, options.seconds),
        (memtester, options.memtester_megabytes, options.quick),
        (stressapptest, options.megabytes, options.seconds),
    ):
        rates[tool], size = tool(*arguments)
        print(f"{tool.__name__:14}{rates[tool] / 1e9:7.1f} GB/s over {size // MIB} MiB", flush=True)
    is_met = rates[stallwart] >= TARGET * rates[memtester]
    print(f"{rates[stallwart] / rates[stressapptest]:.1f}x stressapptest")
    print(f"{rates[stallwart] / rates[memtester]:.1f}x memtester; target {TARGET}x: {'met' if is_met else 'MISSED'}")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
