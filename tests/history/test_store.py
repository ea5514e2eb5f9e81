"""The store with real processes: concurrent writers, kills, and runs on a bad file system."""

import os
import random
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing

import pytest

from stallwart.history import store
from tests.history.fixtures import fill, query

WRITER = """
import errno, fcntl, os, sys
from stallwart.history import store
from stallwart.history.records import RunRecord

def no_locks(*_):
    raise OSError(errno.ENOSYS, "as on Lustre without flock")

if sys.argv[1] == "without locks":
    fcntl.lockf = no_locks
for line in sys.stdin:
    name, count = line.split()
    if not os.fork():
        print("pid", os.getpid(), flush=True)
        for number in range(int(count)):
            store.save(RunRecord(id=f"{name}-{number}", kind="run", began_at=2e9), patience=0.01)
            os.write(1, f"saved {name}-{number}\\n".encode())
        os._exit(0)
"""


def writers(locks):
    command = [sys.executable, "-c", WRITER, locks]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


@pytest.mark.parametrize("locks", ["with locks", "without locks"])
def test_concurrent_writers_lose_nothing(locks):
    writers(locks).communicate("".join(f"writer{number} 8\n" for number in range(6)))
    assert sorted(each.number for each in store.list_runs()) == list(range(1, 49))
    assert query("PRAGMA integrity_check") == [("ok",)]
    assert query("PRAGMA journal_mode") == [("delete",)]


def test_a_kill_in_mid_write_loses_nothing_that_was_saved():
    generator, lines = random.Random(0), []
    with writers("with locks") as process:
        for number in range(12):
            process.stdin.write(f"writer{number} 100000\n")
            while not (line := process.stdout.readline()).startswith("pid"):
                lines.append(line)
            while not lines or f"writer{number}-" not in lines[-1]:  # on a busy host, it may start late
                lines.append(process.stdout.readline())
            time.sleep(generator.uniform(0.005, 0.03))
            os.kill(int(line.split()[1]), signal.SIGKILL)
        lines += process.communicate()[0].splitlines()
    lock = store.database_path().with_suffix(".lock")
    if lock.exists():  # one that was killed before it could sign is waited for
        os.utime(lock, (0, 0))
    records = store.list_runs()
    assert {line.split()[1] for line in lines} <= {each.id for each in records if each.number}
    assert query("PRAGMA integrity_check") == [("ok",)]


def test_a_run_is_diagnosed_and_recorded_although_the_database_is_locked(bench):
    fill(1)
    with closing(sqlite3.connect(store.database_path())) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        outcome = bench.run(bench.script("1 / 0"))
    assert (outcome.status, outcome.verdict[1]) == (1, "code.exception")
    assert "database is locked" in outcome.incident["notes"][-1]
    assert (store.find_run(None).number, store.find_run(None).exit_status) == (2, 1)


def test_a_stalled_store_holds_up_neither_the_diagnosis_nor_the_end(bench):
    (inbox := store.database_path().with_name("inbox")).mkdir(parents=True)
    os.mkfifo(inbox / "never-answers.json")  # opening it blocks, as a file on a dead NFS server does
    outcome = bench.run(bench.script("1 / 0"))
    assert (outcome.status, outcome.verdict[1], outcome.leftovers) == (1, "code.exception", [])
    assert "did not answer" in outcome.incident["notes"][-1]


def test_a_healthy_job_gets_no_message_about_an_unwritable_store(bench, state_home):
    (state_home / "history").write_text("in the way")
    outcome = bench.run(["sleep", "0.7"])
    assert (outcome.status, outcome.stderr) == (0, "")


def test_it_is_private_and_holds_no_secrets(bench, state_home):
    secrets = ["hunter2hunter2", "Zq81LmPw0xkd", "hf_" + "a1B2" * 8, "pa55word"]
    job = bench.script("import os, sys; raise ValueError(f'{sys.argv[2:]} refused {os.environ[\"MY_API_KEY\"]}')")
    job += ["--password", secrets[0], secrets[2], f"https://me:{secrets[3]}@example.invalid/data", "\udcff"]
    outcome = bench.run(job, env={"MY_API_KEY": secrets[1]}, umask=0)
    assert all(secret in outcome.stderr for secret in secrets)
    files = [file for file in state_home.rglob("*") if file.is_file()]
    assert {"history.sqlite", "evidence.json", "output.log"} <= {file.name for file in files}
    assert [(file.name, secret) for file in files for secret in secrets if secret.encode() in file.read_bytes()] == []
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store.database_path(), state_home / "history")] == [
        0o600,
        0o700,
    ]
    assert "refused ***" in store.find_run(None).summary


def test_trials_and_verdicts_of_bisect(bench):
    bench.run(["true"])
    bench.run(["false"], env={"STALLWART_BISECT": "somewhere"})
    store.record_bisection(["true"], time.time(), "Nothing was shown to help", {"verdict": None})
    verdict, run = store.list_runs()
    assert (verdict.bisection, verdict.directory) == ({"verdict": None}, os.getcwd())
    assert (store.find_run(None), run.outcome, run.fingerprint["kernel"]) == (run, "worked", os.uname().release)
    assert (store.find_run("2").kind, store.find_run(run.id[:-1])) == ("trial", run)
