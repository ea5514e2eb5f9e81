"""Starts the processes of a trial, and sees to it that none outlives it."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from stallwart.probe.switches import FOLDER_VARIABLE
from stallwart.recover.teardown import end_processes
from stallwart.watch import launch
from stallwart.watch.tree import Tree


@contextlib.contextmanager
def started(
    call: list[str], environment: dict[str, str], output: Path, survivors: list[int]
) -> Iterator["subprocess.Popen[bytes]"]:
    """In a session of its own, so that Ctrl-C reaches only us. All that it starts is ended with it."""
    launch.adopt_orphans()
    elders = {member.pid for member in _descendants().alive()}
    with open(output, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        process = subprocess.Popen(
            call, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield process
    finally:
        tree = _descendants(but=elders)
        survivors += [member.pid for member in end_processes(tree, tree.alive)]
        process.poll()
        for pid in tree.dead_children():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)


def _descendants(but: set[int] | None = None) -> Tree:
    tree = Tree(0, adopts=lambda pid: pid not in (but or ()))
    tree.refresh()
    return tree


def has_ended(process: "subprocess.Popen[bytes]", patience: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    return process.returncode is not None


def end_leftovers(search_folder: Path) -> list[int]:
    """End what still runs of a trial whose supervisor was killed too. Return the pids of those that will not die."""
    survivors = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if Path(process.environ().get(FOLDER_VARIABLE, "")).parent == search_folder and process.pid != os.getpid():
                tree = Tree(process.pid)
                tree.refresh()
                survivors += [member.pid for member in end_processes(tree, tree.alive)]
    return sorted(set(survivors))
