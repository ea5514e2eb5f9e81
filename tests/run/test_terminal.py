"""At a terminal, the job behaves as if Stallwart were not there."""

import signal
import time

import psutil
import pytest

from tests.run.terminal import Terminal
from tests.support.supervised import LOGGED, wait_until


@pytest.fixture
def terminal(bench):
    terminal = Terminal(bench)
    yield terminal
    terminal.close()


def test_colours_and_progress_bars_arrive_as_without_us(bench, terminal):
    job = bench.script(r"""
        import os, sys, tqdm
        print("<", [os.isatty(n) for n in range(3)], os.get_terminal_size(), sys.stdout.line_buffering)
        print("\x1b[31mred\x1b[0m\ttab\r\nnext")
        for _ in tqdm.trange(3, mininterval=0, bar_format="{bar} {n}"):
            pass
        print(">")
    """)
    shown = []
    for command in (job, bench.command(job)):
        terminal.enter(command)
        shown.append(terminal.expect("ready> "))
    assert shown[0] == shown[1]
    assert "[True, True, True] os.terminal_size(columns=100, lines=24)" in shown[1]


def test_the_job_hears_of_a_new_window_size(bench, terminal):
    job = bench.script("""
        import os, signal, time
        signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"now %d wide" % os.get_terminal_size().columns))
        print("started")
        time.sleep(60)
    """)
    terminal.enter(bench.command(job))
    terminal.expect("started")
    terminal.resize(30, 77)
    assert terminal.expect("now 77 wide")


@pytest.mark.parametrize(
    ("question", "prompt", "answer"),
    [
        ("breakpoint()", r"\(Pdb\) ", "p 6 * 7\nc\n"),
        ("print(6 * int(input('factor? ')))", r"factor\? ", "7\n"),
        ("import getpass; print(6 * int(getpass.getpass('token: ')))", "token: ", "7\n"),
    ],
)
def test_a_person_at_a_prompt_may_take_their_time(bench, terminal, question, prompt, answer):
    variables = [f"{name}={value}" for name, value in LOGGED.items()]
    terminal.enter(["env", *variables, *bench.command(bench.script(question + "\npass"), "--hang-timeout 1")])
    terminal.expect(prompt)
    bench.wait_for_pause(4)
    terminal.type(answer)
    assert "stallwart" not in terminal.expect("42")
    assert terminal.status() == 0


def test_ctrl_c_interrupts_once_and_the_job_tidies_up(bench, terminal):
    job = bench.script("""
        import time
        try:
            print("started")
            time.sleep(60)
        except KeyboardInterrupt:
            time.sleep(0.5)  # a second one would strike here
            print("tidied up")
            raise SystemExit(3)
    """)
    terminal.enter(bench.command(job))
    terminal.expect("started")
    terminal.type("\x03")
    assert "Traceback" not in terminal.expect("tidied up")
    assert terminal.status() == 3
    assert '"cancelled_by": "SIGINT"' in bench.read("report.json")
    assert '"incidents": []' in bench.read("report.json")


@pytest.mark.parametrize("supervised", [False, True])
def test_ctrl_c_also_ends_a_shell_loop_around_the_job(bench, terminal, supervised):
    job = bench.script("import time\nprint('started')\ntime.sleep(3)")
    terminal.enter(
        ["bash", "-c", 'for i in 1 2; do "$@"; done; echo went on', "-", *[job, bench.command(job)][supervised]]
    )
    terminal.expect("started")
    terminal.type("\x03")
    assert terminal.status() == 128 + signal.SIGINT


def test_ctrl_z_suspends_the_job_and_the_pause_is_no_hang(bench, terminal):
    job = bench.script("""
        import pathlib, time
        while not pathlib.Path("enough").exists():
            print("step")
            time.sleep(0.1)
    """)
    terminal.enter(bench.command(job, "--hang-timeout 2"))
    terminal.expect("(step\r\n){10}")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    script = next(process for process in bench.processes() if process.cmdline()[1:] == ["job.py"])
    wait_until(lambda: script.status() == psutil.STATUS_STOPPED)
    time.sleep(4)
    terminal.expect("ready> ")
    terminal.type("fg\n")
    terminal.expect("(step\r\n){10}")
    (bench.folder / "enough").touch()
    assert terminal.status() == 0
    assert '"incidents": []' in bench.read("report.json")
