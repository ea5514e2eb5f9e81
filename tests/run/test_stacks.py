"""What is read from outside is kept between looks, but never shown for a process that has moved on."""

import shutil
import subprocess

import psutil
import pytest

from stallwart.collect import procfs, pyspy
from stallwart.collect.gpus import Telemetry
from stallwart.collect.observer import Observer
from stallwart.collect.threads import ThreadMeter
from stallwart.collect.tree import ProcessTree
from tests.support.supervised import build_library, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")

JOB = """
    import ctypes, os
    def first(): os.write(1, b"first "), os.read(0, 1)
    def second(): ctypes.CDLL("./libcuda.so.1"), os.write(1, b"second"), os.read(0, 1)
    first(), second()
"""


def wait_for_rest(bench, job, word):
    wait_until(lambda: word in bench.read("stdout") and psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING)


def place(look):
    return look.processes[0].threads[0].stack[-2].function


@pytest.fixture
def observer(bench):
    """Of a job that was seen in `first`, and has since gone on to `second` at next to no cost."""
    build_library("int cuInit;", bench.folder / "libcuda.so.1")
    with bench.start(bench.script(JOB), stdin=subprocess.PIPE) as job:
        wait_for_rest(bench, job, "first")
        observer = Observer(ProcessTree(job.pid), Telemetry(), None, None)
        observer.set_baseline()
        wait_until(lambda: place(observer.snapshot()) == "first" and observer.meter.window > 0.3)
        job.stdin.write(b"x")
        job.stdin.flush()
        wait_for_rest(bench, job, "second")
        yield observer


def test_a_close_look_shows_where_everyone_is_now_and_who_has_loaded_the_driver(observer):
    look = observer.snapshot(thorough=set())
    assert (place(look), look.processes[0].uses_gpu) == ("second", True)


def test_a_thread_that_has_come_to_rest_is_read_once_more_and_then_left_alone(observer, monkeypatch):
    observer.snapshot()
    observer.meter.restart()
    assert place(observer.snapshot()) == "second"
    monkeypatch.setattr(pyspy, "dump", None)
    assert place(observer.snapshot()) == place(observer.snapshot(thorough=set())) == "second"


def test_spinning_during_a_slow_stack_dump_is_not_taken_for_ended_threads(bench):
    pid, meter = bench.start(bench.script("while True: pass")).pid, ThreadMeter()
    meter.measure([pid], set(), None)
    wait_until(lambda: procfs.stat(pid).cpu_seconds > 0.7)
    meter.discount(pid)
    assert meter.measure([pid], set(), None)[pid].other_cpu_seconds < 0.2
