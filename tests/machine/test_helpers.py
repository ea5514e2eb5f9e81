"""No helper outlives the command that has asked it something."""

import subprocess
import sys
import threading

import psutil
import pytest

from stallwart.collect.gpus import Telemetry
from stallwart.collect.machine_check import _answer
from stallwart.util.process import end_groups, end_helper, run_helper, start_helper
from tests.support.supervised import wait_until


def test_a_machine_check_that_is_under_way_ends_with_the_program(bench):
    program = bench.script("""
        import threading, time, psutil
        from stallwart.collect.machine_check import CheckRequest, check_machine
        needs = {"uses_gpu": False, "several_gpus": False, "nvml_deadline": 600}
        request = CheckRequest(environment={}, command=[], own_pids=set(), **needs)
        threading.Thread(target=check_machine, args=(request,), daemon=True).start()
        while not (helpers := [each for each in psutil.Process().children() if "-c" in each.cmdline()]):
            time.sleep(0.001)
        helpers[0].suspend()  # so that it cannot end by itself
    """)
    outcome = bench.finish(bench.start(program))
    assert (outcome.status, outcome.stderr, outcome.leftovers) == (0, "", [])


def test_a_machine_check_gets_more_time_while_it_works_and_none_while_it_is_blocked():
    def answer(code):
        helper = start_helper([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            return _answer(helper, b"", deadline=1.1)
        finally:
            end_helper(helper)

    assert answer("import time\nend = time.time() + 1.5\nwhile time.time() < end: pass\nprint(1)") == b"1\n"
    with pytest.raises(subprocess.TimeoutExpired):
        answer("import time; time.sleep(7); print(1)")


def test_none_is_started_once_the_program_is_leaving(bench):
    program = bench.script("""
        import atexit, os
        atexit.register(lambda: print(dump(os.getpid(), native=False).problem))  # the first to register runs last
        from stallwart.collect.pyspy import dump
    """)
    assert bench.finish(bench.start(program)).stdout == "py-spy did not start: Operation canceled\n"


def test_a_helper_takes_its_own_children_along(bench):
    helper = start_helper(["sh", "-c", "setsid sleep 600 & wait"], env=bench.environment())
    wait_until(psutil.Process(helper.pid).children)
    end_helper(helper)
    assert bench.leftovers() == []


def test_telemetry_that_is_closed_before_its_first_sample_asks_nothing(fake_nvml):
    fake_nvml(gpus=[{"GetUUID": "GPU-aaaa"}])
    telemetry = Telemetry()
    telemetry.close()
    telemetry.follow(delay=60)
    assert (telemetry.gpus, telemetry.failure) == ([], None)


def test_a_group_is_ended_also_after_its_leader_has_exited(bench):
    helper = start_helper(["sh", "-c", "sleep 600 &"], env=bench.environment(), stdout=subprocess.PIPE)
    wait_until(lambda: psutil.Process(helper.pid).status() == psutil.STATUS_ZOMBIE)
    assert end_groups([helper], 60)
    assert (helper.stdout.closed, bench.leftovers()) == (True, [])


def test_a_start_that_hangs_blocks_no_other(monkeypatch):
    def popen(command, real=subprocess.Popen, **options):
        if command == ["true"]:
            entered.set()
            released.wait()
        return real(command, **options)

    entered, released = threading.Event(), threading.Event()
    monkeypatch.setattr(subprocess, "Popen", popen)
    stalled = threading.Thread(target=run_helper, args=(["true"], 60))
    stalled.start()
    try:
        assert entered.wait(60)
        assert run_helper(["echo", "started"], 60).stdout == b"started\n"
    finally:
        released.set()
        stalled.join()
