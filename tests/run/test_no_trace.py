"""Looking at a job leaves no trace: its calls, its signals and its faulthandler are as they would be alone."""

import signal
import sys

import pytest

from tests.support.supervised import STALLWART, wait_until

# Each of these calls is cut short, or fails, if its thread is stopped or gets a signal.
FRAGILE = """
    import ctypes, os, select, socket, sys, threading, time
    libc, results, SIZE = ctypes.CDLL(None), {}, 1 << 22
    reader, writer = os.pipe()
    left, right = socket.socketpair()
    quiet, alarm = os.pipe()
    poller = select.epoll()
    poller.register(quiet)
    calls = {
        "write": lambda: os.write(writer, bytes(SIZE)) == SIZE,
        "send": lambda: left.send(bytes(SIZE)) == SIZE,
        "epoll": lambda: libc.epoll_wait(poller.fileno(), ctypes.create_string_buffer(16), 1, -1) == 1,
    }
    def release():
        open("gate").read()
        os.write(alarm, b"x")
        for descriptor in (reader, right.fileno()):
            threading.Thread(target=os.fdopen(descriptor, "rb", closefd=False).read, args=(SIZE,), daemon=True).start()
    def call(name):
        results[name] = calls[name]()
    os.mkfifo("gate")
    threads = [threading.Thread(target=call, args=(name,)) for name in ("send", "epoll")]
    for thread in (*threads, threading.Thread(target=release)):
        thread.start()
    print("started", flush=True)
    call("write")
    for thread in threads:
        thread.join()
    print(sorted(results.items()))
"""
WHOLE = "started\n[('epoll', True), ('send', True), ('write', True)]\n"


def both_ways(bench, job):
    """Return the status and the output alone, and supervised."""
    alone = bench.start(job).wait(60), bench.read("stdout")
    (bench.folder / "stdout").unlink()
    outcome = bench.run(job)
    return alone, (outcome.status, outcome.stdout)


@pytest.mark.parametrize(
    ("options", "sign"),
    [
        ("--hang-timeout 9", "no progress"),
        ("--hang-timeout 2 --warn-only", "left running"),
        ("--hang-timeout 2 --warn-only --no-probe", "left running"),
    ],
)
def test_neither_a_notice_nor_a_diagnosis_cuts_a_blocked_call_short(bench, options, sign):
    process = bench.start(bench.command(bench.script(FRAGILE), options))
    wait_until(lambda: sign in bench.read("stderr"))
    (bench.folder / "gate").write_text("")
    outcome = bench.finish(process)
    assert (outcome.status, outcome.stdout) == (0, WHOLE)
    assert "job.py:" in outcome.stderr


@pytest.mark.parametrize(("options", "is_whole"), [([], True), (["--native"], False)])
def test_nor_does_attach_unless_native_frames_are_asked_for(bench, stallwart, options, is_whole):
    job = bench.start(bench.script(FRAGILE))
    wait_until(lambda: bench.read("stdout"))
    assert "job.py:" in stallwart("attach", job.pid, "--seconds", 1, *options).stdout
    (bench.folder / "gate").write_text("")
    job.wait(60)
    assert (bench.read("stdout") == WHOLE) == is_whole


def test_faulthandler_is_the_jobs_to_use(bench):
    job = bench.script("""
        import ctypes, faulthandler, os, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print(faulthandler.is_enabled(), faulthandler.disable())
        faulthandler.enable(log := open("crash.log", "w"))
        print(faulthandler.is_enabled(), flush=True)
        os.wait() if os.fork() else ctypes.string_at(0)
        print("string_at" in open("crash.log").read(), faulthandler.disable(), faulthandler.is_enabled())
    """)
    alone, supervised = both_ways(bench, job)
    assert supervised == alone == (0, "False False\nTrue\nTrue True False\n")


def test_the_jobs_handlers_outlast_a_fork_and_sigurg_is_not_ours(bench):
    job = bench.script("""
        import os, signal
        caught = next(int(line.split()[1], 16) for line in open("/proc/self/status") if line.startswith("SigCgt"))
        print(caught >> signal.SIGURG - 1 & 1, flush=True)
        numbers = (signal.SIGURG, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE)
        for number in numbers:
            signal.signal(number, lambda number, _: print(number, flush=True))
        if os.fork():
            print(os.wait()[1])
        else:
            for number in numbers:
                signal.raise_signal(number)
    """)
    alone, supervised = both_ways(bench, job)
    assert supervised == alone == (0, "0\n23\n6\n7\n8\n0\n")


@pytest.mark.parametrize("number", [signal.SIGURG, signal.SIGPWR, signal.SIGRTMIN + 3])
def test_a_rare_signal_is_passed_on_too(bench, number):
    job = bench.script(f"""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [{number:d}])
        print("started", flush=True)
        print(signal.sigwaitinfo([{number:d}]).si_signo)
    """)
    process = bench.start(bench.command(job))
    wait_until(lambda: bench.read("stdout"))
    process.send_signal(number)
    outcome = bench.finish(process)
    assert (outcome.status, outcome.stdout) == (0, f"started\n{number:d}\n")


def test_without_the_probe_the_environment_is_untouched_even_under_another_run(bench):
    job = [sys.executable, "-c", "import os, sys; print(sorted(os.environ.items()), sorted(sys.modules))"]
    assert bench.start(job).wait(60) == 0
    assert bench.run(["sh", "-c", 'exec "$@"', "-", *STALLWART, "run", "--no-probe", "--", *job]).status == 0
    assert bench.run(job, "--no-probe").status == 0
    alone, nested, plain = (
        line.replace(f", ('PWD', '{bench.folder}')", "") for line in bench.read("stdout").splitlines()
    )
    assert plain == alone
    assert "STALLWART_PROBE" not in nested
    assert "_stallwart_probe" not in nested


def test_a_process_gets_our_thread_only_with_a_gpu_library(bench):
    (bench.folder / "cupy.py").write_text("")
    job = bench.script("""
        import ctypes, os
        print(len(os.listdir("/proc/self/task")))
        import cupy
        print(len(os.listdir("/proc/self/task")))
    """)
    assert bench.run(job).stdout == "1\n2\n"


def test_the_probe_names_the_stack_of_a_thread_that_threading_does_not_know(bench):
    job = bench.script("""
        import _thread, time
        from _stallwart_probe.stacks import describe_threads
        tids = []
        def unknown():
            tids.append(_thread.get_native_id()), time.sleep(60)
        def look():
            found = [each for each in describe_threads(main) if each["foreign"]]
            print([(each["tid"] == tids[0], each["stack"][0]["function"]) for each in found], flush=True)
        main = _thread.get_ident()
        _thread.start_new_thread(unknown, ())
        while not tids:
            time.sleep(0.01)
        _thread.start_new_thread(look, ())
        time.sleep(60)
    """)
    bench.start(bench.command(job))
    assert wait_until(lambda: bench.read("stdout").endswith("\n") and bench.read("stdout")) == "[(True, 'unknown')]\n"
