"""Counts to 50 under a Checkpointer: python -m tests.checkpoint.counting_job DIRECTORY FAULT STEP"""

import itertools
import os
import signal
import sys
import time

import torch

from stallwart.checkpoint import Checkpointer
from stallwart.checkpoint.connections import SupervisorConnection
from tests.checkpoint.forked_jobs import kill, writers


def die_with_the_writer(directory):
    kill(writers(directory))
    os.kill(os.getpid(), signal.SIGKILL)


def hang(_directory):
    time.sleep(999)


def stall_the_disk(directory):
    """Suspend the writer until the rank has sent 12 heartbeats, which takes three times the tests' hang timeout."""
    (writer,) = writers(directory)
    writer.suspend()
    send, heartbeats = SupervisorConnection.send, itertools.count(1)

    def count(connection, kind, *arguments, **fields):
        send(connection, kind, *arguments, **fields)
        if kind == "waiting" and next(heartbeats) == 12:
            writer.resume()

    SupervisorConnection.send = count


def main(directory, fault, fault_step):
    weights = torch.zeros(1000)
    with Checkpointer(directory, {"weights": weights}, every=10, write_every=3600) as checkpoints:
        first = checkpoints.restore()
        print("resumed at", first, int(weights[0]), flush=True)
        for step in range(first, 50):
            if step == int(fault_step):
                globals()[fault](directory)
            weights += 1
            checkpoints.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
