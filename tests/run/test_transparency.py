"""While all is well, and whatever becomes of Stallwart, the job runs as it would without it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.supervised import LOGGED, STALLWART, wait_until

DEADLOCK = "import threading; threading.Event().wait()"
COUNTS_SIGNALS = """
    import os, signal, sys, time
    seen = []
    signal.signal(int(sys.argv[1]), lambda *_: seen.append(1))
    print("started", flush=True)
    while not seen:
        time.sleep(0.01)
    time.sleep(0.5)
    print("seen", len(seen))
"""


def both_ways(bench, job, **options):
    """Return status, output and errors without Stallwart, and with it."""
    options = {"cwd": bench.folder, "env": bench.environment(**options.pop("env", {})), "input": b"", **options}
    results = [subprocess.run(each, capture_output=True, check=False, **options) for each in (job, bench.command(job))]
    return [(result.returncode, result.stdout, result.stderr) for result in results]


def test_every_byte_passes_and_the_streams_stay_apart(bench):
    data = random.Random(1).randbytes(5 << 20)
    job = bench.script("""
        import sys
        data = sys.stdin.buffer.read()
        for start in range(0, len(data), 70_001):
            sys.stdout.buffer.write(data[start : start + 70_001])
            sys.stderr.buffer.write(data[start : start + 99])
        sys.exit(0)
    """)
    bare, supervised = both_ways(bench, job, input=data)
    assert supervised == bare
    assert supervised[1] == data


def test_streams_that_go_to_one_file_keep_their_order(bench):
    job = ["sh", "-c", "for i in $(seq 500); do echo $i; echo $i >&2; done"]
    outcome = bench.run(job, stderr=subprocess.STDOUT)
    assert outcome.stdout.split() == [str(number) for number in range(1, 501) for _ in range(2)]


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("exit 255", 255), ("kill -9 $$", 137)])
def test_the_exit_status_is_the_jobs(bench, script, status):
    outcome = bench.run(["sh", "-c", script])
    assert (outcome.status, outcome.report["exit_status"]) == (status, status)
    assert (outcome.stderr == "") == (status != 137)


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 127, "command not found"),
        ("./job.py", 126, "python ./job.py"),
        ("A=1", 127, "env A=1"),
        ("python job.py", 127, "without quotes"),
        ("", 127, "empty"),
    ],
)
def test_a_command_that_cannot_start_fails_as_in_a_shell(bench, program, status, message):
    bench.script("pass")
    outcome = bench.run([program])
    assert (outcome.status, outcome.report["exit_status"]) == (status, status)
    assert message in outcome.stderr
    assert "Traceback" not in outcome.stderr


@pytest.mark.parametrize(
    "arguments",
    [[], ["--hang-timeout", "0", "--", "true"], ["--hang-timeout", "nan", "true"], ["--report", ".", "true"]],
)
def test_a_wrong_call_exits_with_2(stallwart, arguments):
    result = stallwart("run", *arguments)
    assert result.returncode == 2
    assert "Traceback" not in result.stderr


def test_the_job_finds_python_and_its_process_as_without_us(bench):
    job = bench.script("""
        import os, pickle, signal, sys, threading, torch
        print(sys.argv, sys.path, os.open(os.devnull, os.O_RDONLY), threading.enumerate()[0].name)
        print(threading.active_count(), sys.excepthook is sys.__excepthook__)
        print(pickle.loads(pickle.dumps(sys.exit)).__name__)
        print(signal.pthread_sigmask(signal.SIG_BLOCK, []), [signal.getsignal(n) for n in range(1, 32)])
        print(sorted(name for name in os.environ if not name.startswith(("STALLWART_", "PYTHONPATH"))))
        raise SystemExit(0)
    """)
    bare, supervised = both_ways(bench, [*job, "--help", "--", "a b", ""])
    assert supervised == bare
    assert bare[0] == 0


def test_a_traceback_is_printed_as_without_us(bench):
    job = bench.script("""
        import multiprocessing, sys
        def fail():
            raise ValueError("in a child")
        child = multiprocessing.get_context("fork").Process(target=fail)
        child.start()
        child.join()
        raise KeyError("in the parent")
    """)
    bare, supervised = both_ways(bench, job)
    assert supervised[2].startswith(bare[2])


def test_a_program_that_is_not_python_inherits_no_signal_settings(bench):
    results = both_ways(bench, ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"])
    own = 0b11 << 31  # the C library's two, which no program can use
    bare, supervised = ([int(mask, 16) & ~own for mask in output.split()[1::2]] for _, output, _ in results)
    assert supervised == bare


@pytest.mark.parametrize("text", ["print('mine')", "import no_such_module", "raise ValueError('mine')"])
def test_the_users_own_sitecustomize_still_runs(bench, text):
    (bench.folder / "site").mkdir()
    (bench.folder / "site/sitecustomize.py").write_text(f"import sys\nmark = 1\nif sys.argv == ['job.py']: {text}")
    job = bench.script("import sys\nprint(getattr(sys.modules.get('sitecustomize'), 'mark', None), sys.path[1])")
    bare, supervised = both_ways(bench, job, env={"PYTHONPATH": "site"})
    assert supervised == bare


def _other_pythons():
    found = [
        *Path.home().glob(".pyenv/versions/*/bin/python"),
        *filter(None, [shutil.which("python3", path="/usr/bin")]),
    ]
    return found or [pytest.param("", marks=pytest.mark.skip(reason="no other Python is installed"))]


@pytest.mark.parametrize("python", _other_pythons(), ids=str)
def test_any_python_runs_and_those_from_3_8_are_probed(bench, python):
    code = "import sys; print('%d %d' % (sys.version_info >= (3, 8), '_stallwart_probe.start' in sys.modules))"
    outcome = bench.run([python, "-c", code])
    assert (outcome.status, outcome.stderr) == (0, "")
    assert outcome.stdout in ("1 1\n", "0 0\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whether_sent_to_us_or_to_everybody(bench, number, send):
    process = bench.start(bench.command([*bench.script(COUNTS_SIGNALS), int(number)]))
    wait_until(lambda: "started" in bench.read("stdout"))
    send(process.pid, number)
    outcome = bench.finish(process)
    assert (outcome.status, outcome.stdout, outcome.stderr) == (0, "started\nseen 1\n", "")


def test_a_terminated_job_is_cancelled_and_has_not_failed(bench):
    process = bench.start(bench.command(["sh", "-c", "echo started; exec sleep 60"]))
    wait_until(lambda: "started" in bench.read("stdout"))
    process.terminate()
    outcome = bench.finish(process)
    assert (outcome.report["exit_status"], outcome.report["cancelled_by"]) == (143, "SIGTERM")
    assert (outcome.report["incidents"], outcome.stderr, outcome.leftovers) == ([], "", [])


def test_the_job_notices_when_its_reader_has_gone(bench):
    process = bench.start(bench.command(["yes"]), stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"y\n"
    process.stdout.close()
    outcome = bench.finish(process)
    assert (outcome.status, outcome.stderr) == (128 + signal.SIGPIPE, "")


def test_a_job_whose_reader_pauses_is_not_hung(bench):
    job = ["head", "-c", "3000000", "/dev/zero"]
    process = bench.start(bench.command(job, "--hang-timeout 1"), LOGGED, stdout=subprocess.PIPE)
    bench.wait_for_pause(4)
    with process.stdout:
        assert len(process.stdout.read()) == 3_000_000
    assert bench.finish(process).status == 0


def test_closed_standard_streams_stay_closed(bench):
    job = ["sh", "-c", "for n in 0 1 2; do [ -e /proc/$$/fd/$n ] && exit 9; done; exit 5"]
    assert bench.finish(bench.start(["sh", "-c", '"$@" <&- >&- 2>&-', "-", *bench.command(job)])).status == 5


def test_with_stderr_closed_no_diagnosis_gets_into_the_output_of_the_job(bench):
    job = bench.command([sys.executable, "-c", "print('result'); 1 / 0"])
    outcome = bench.finish(bench.start(["sh", "-c", '"$@" 2>&-', "-", *job]))
    assert (outcome.status, outcome.stdout) == (1, "result\n")


def test_the_job_outlives_a_killed_supervisor_with_its_output(bench):
    job = bench.script("""
        import os, time
        parent = os.getppid()
        print("started", flush=True)
        while os.getppid() == parent:
            time.sleep(0.05)
        for line in range(20_000):
            print(line)
    """)
    process = bench.start(bench.command(job))
    wait_until(lambda: "started" in bench.read("stdout"))
    process.kill()
    process.wait()
    wait_until(lambda: not bench.processes())
    assert bench.read("stdout").split() == ["started", *map(str, range(20_000))]


def test_what_a_successful_job_leaves_running_stays_and_can_still_print(bench):
    process = bench.start(bench.command(["sh", "-c", "(while [ ! -e go ]; do sleep 0.1; done; echo late) &"]))
    assert process.wait(60) == 0
    (bench.folder / "go").touch()
    assert wait_until(lambda: bench.read("stdout")) == "late\n"


def test_an_error_of_ours_costs_only_the_watching(bench):
    broken = "import stallwart.supervisor.sampler as s; s.analyse = None; from stallwart.cli.main import main; main()"
    command = [sys.executable, "-c", broken, *bench.command(["sh", "-c", "sleep 5; echo done"], "--hang-timeout 1")[3:]]
    outcome = bench.finish(bench.start(command))
    assert (outcome.status, outcome.stdout) == (0, "done\n")
    assert "internal error" in outcome.stderr
    assert "Traceback" not in outcome.stderr


def test_an_unwritable_state_folder_and_a_full_disk_cost_only_the_saving(bench):
    job = bench.script("raise ValueError('bad sample')")
    command = [*STALLWART, "run", "--report", "/dev/full", "--", *job]
    outcome = bench.finish(bench.start(command, {"STALLWART_HOME": "/dev/null/state"}))
    assert outcome.status == 1
    for text in ("job.py:1", "the incident could not be saved", "No space left on device"):
        assert text in outcome.stderr


def test_the_job_learns_of_a_full_disk_under_its_output(bench):
    with open("/dev/full", "wb") as full:
        outcome = bench.run(["sh", "-c", "seq 100000 2> /dev/null || echo refused >&2"], stdout=full)
    assert (outcome.status, outcome.stderr) == (0, "refused\n")


def test_the_saved_output_is_bounded_and_keeps_both_ends(bench):
    job = bench.script("""
        print("first words")
        print("chatter\\n" * 5_000_000, flush=True)
        raise ValueError("last words")
    """)
    outcome = bench.run(job, "--job-dir kept", stderr=subprocess.STDOUT)
    saved = bench.read("kept/incident-1/output.log")
    assert saved.startswith("first words\n")
    assert saved.endswith("ValueError: last words\n")
    assert len(saved) < 3 << 20
    assert json.loads(bench.read("kept/incident-1/diagnosis.json")) == outcome.incident


def test_pruning_spares_a_run_that_goes_on_and_an_old_one_with_a_new_incident(bench, state_home):
    bench.start([*STALLWART, "run", "--warn-only", "--hang-timeout", "1", "--", *bench.script(DEADLOCK)])
    (running,) = wait_until(lambda: [file.parents[1] for file in state_home.glob("runs/*/incident-1/output.log")])
    os.utime(running, (0, 0))
    ended = [state_home / "runs" / f"20200101-000000-{os.getpid()}-{number:04x}" for number in range(110)]
    for number, folder in enumerate(ended):
        folder.mkdir()
        os.utime(folder, (1000 - number, 1000 - number))
    assert bench.run([sys.executable, "-c", "raise ValueError"]).status == 1
    assert running.exists()
    assert [folder for folder in ended if folder.exists()] == ended[:99]


def test_a_signal_from_slurm_that_reaches_the_job_first_is_no_incident(bench):
    job = bench.script("""
        import os, signal, time
        supervisor = os.getppid()
        time.sleep(1.5)
        if os.fork():
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
        os.kill(supervisor, signal.SIGTERM)
    """)
    outcome = bench.run(job, env={"SLURM_JOB_ID": "7", "PATH": str(bench.folder)})
    assert (outcome.report["cancelled_by"], outcome.report["incidents"]) == ("SIGTERM", [])


def test_the_jobs_text_stays_text_in_the_summary(bench):
    job = bench.script(r"""
        import sys
        sys.excepthook = lambda *_: None
        raise ValueError("[bold]x[/oops] \x1b]0;title\x07 \udc80")
    """)
    outcome = bench.run(job)
    assert r"[bold]x[/oops] \x1b]0;title\x07" in outcome.stderr
    assert "\x1b" not in outcome.stderr
