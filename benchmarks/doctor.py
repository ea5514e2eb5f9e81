"""Times the passive checks beside the tools that people run to describe a machine.

python -m benchmarks.doctor
"""

import shutil
import statistics
import subprocess
import sys
import time

ROUNDS = 3
COMMANDS = {
    "stallwart doctor": [sys.executable, "-m", "stallwart", "doctor"],
    "nvidia-smi -q": ["nvidia-smi", "-q"],
    "torch.utils.collect_env": [sys.executable, "-m", "torch.utils.collect_env"],
}


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - started


def main():
    commands = {name: command for name, command in COMMANDS.items() if shutil.which(command[0])}
    rounds = [{name: seconds(command) for name, command in commands.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, median in medians.items():
        print(f"{name:26}{median:6.2f} s   {median / medians['stallwart doctor']:5.1f}x")


if __name__ == "__main__":
    main()
