"""Real commands with secrets in the environment, the command line and the output. None may be in what they leave."""

import hashlib
import json
import os
import signal
import stat
import subprocess
import sys
import tarfile
import time

import pytest

from stallwart.bisect.journal import read_contents
from stallwart.cluster import messages
from stallwart.diagnosis import Incident, Workaround
from stallwart.evidence.nodes import NodeSnapshot
from stallwart.policy.restart import RestartDecision, RestartVote

SECRETS = VARIABLE, ARGUMENT, PRINTED = [hashlib.sha1(name.encode()).hexdigest() for name in ("one", "two", "three")]
JOB = """
import os, sys
printed = open("printed").read()
print(f"│ wandb_api_key │ {printed} │\\n", end="", flush=True)
# The third secret lies across the place where a headline is cut.
raise RuntimeError(f"401 for {os.environ['HF_TOKEN']} and {sys.argv[2]} {'by the hub ' * 7}{printed} " + "so " * 99)
"""


def leaks(texts):
    """Blanks and rules are left out, to find a secret that was wrapped."""
    joined = {name: "".join(filter(str.isalnum, text)) for name, text in texts.items()}
    pieces = [secret[start : start + 8] for secret in SECRETS for start in (0, 16, 32)]
    return sorted({name for name, text in joined.items() for piece in pieces if piece in text})


def contents(*directories):
    files = [
        file for directory in directories for file in directory.rglob("*") if file.is_file() and file.name != "printed"
    ]
    return {str(file): file.read_bytes().decode(errors="replace") for file in files}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "printed").write_text(PRINTED)
    (tmp_path / "job.py").write_text(JOB)
    before = os.umask(0o022)
    yield [sys.executable, "job.py", "--password", ARGUMENT]
    os.umask(before)


def with_variable():
    return {**os.environ, "HF_TOKEN": VARIABLE}


@pytest.mark.parametrize("place", [[], ["--job-dir", "shared"]])
def test_run_and_all_that_reads_its_records(place, job, stallwart, tmp_path, state_home):
    options = ["--report", "run.json", "--prometheus", "run.prom", "--on-incident", "cat > alert.json", *place]
    run = stallwart("run", *options, "--", *job, env=with_variable())
    of_the_job, _, ours = run.stderr.partition("--- stallwart")
    assert (run.returncode, run.stdout) == (1, f"│ wandb_api_key │ {PRINTED} │\n")
    assert all(secret in of_the_job for secret in SECRETS)
    assert "401 for *** and ***" in json.loads((tmp_path / "run.json").read_text())["incidents"][0]["headline"]
    assert "401 for ***" in (tmp_path / "alert.json").read_text()

    printed = {"run": ours}
    calls = ["history", "history 1", "history 1 --json", "diff 1 1", "report -o a.html", "report -o a.tar.gz", "report"]
    for call in [] if place else calls:
        answer = stallwart(*call.split())
        assert answer.returncode == 0, answer.stderr
        printed[call] = answer.stdout + answer.stderr
    if not place:
        with tarfile.open("a.tar.gz") as archive:
            printed |= {each.name: archive.extractfile(each).read().decode() for each in archive}
    assert leaks(printed | contents(tmp_path, state_home)) == []

    made = [path for path in contents(tmp_path, state_home) if not path.endswith(("job.py", "alert.json"))]
    assert [os.path.basename(path) for path in made if os.stat(path).st_mode & 0o077] == ["run.prom"]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_explain(options, stallwart, tmp_path):
    (log := tmp_path / "job.log").write_text(
        f'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    wandb.login(key="{ARGUMENT}")\n'
        f"RuntimeError: {VARIABLE} {'was refused ' * 8}{PRINTED} although ('api_key', '{PRINTED}')\n"
    )
    answer = stallwart("explain", *options, log, env=with_variable())
    assert "*** was refused" in answer.stdout
    assert leaks({"explain": answer.stdout + answer.stderr}) == []


def test_attach_knows_the_secrets_of_another_process(stallwart, tmp_path, state_home):
    os.mkfifo(pipe := tmp_path / f"{VARIABLE}-{ARGUMENT}")
    script = "import os, sys; print(flush=True); os.read(os.open(sys.argv[3], os.O_RDWR), 1)"
    command = [sys.executable, "-c", script, "--token", ARGUMENT, pipe]
    with subprocess.Popen(command, env=with_variable(), stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            answer = stallwart("attach", "--json", "--seconds", "0.5", process.pid)
        finally:
            process.kill()
    assert answer.returncode == 0
    assert "***-***" in stallwart("history", "1", "--json").stdout
    assert leaks({"attach": answer.stdout + answer.stderr} | contents(state_home)) == []


def test_doctor(stallwart, tmp_path):
    environment = with_variable() | {"NCCL_DEBUG_FILE": f"/logs/{VARIABLE}", "NCCL_TUNER": f"token: {ARGUMENT}"}
    answer = stallwart("doctor", "--json", "--save", tmp_path / "machine.json", env=environment)
    assert "/logs/***" in (tmp_path / "machine.json").read_text()
    assert leaks({"doctor": answer.stdout + answer.stderr} | contents(tmp_path)) == []


def test_bisect_keeps_none_and_still_goes_on_where_it_stopped(job, tmp_path, state_home):
    call = ["bisect", "--report", "found.json", "--reset", "echo $HF_TOKEN", "--", *job]
    printed = {}
    for trials in (1, 2):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([sys.executable, "-m", "stallwart", *call], env=with_variable(), **pipes) as search:
            while search.poll() is None and not any(
                len(read_contents(file).trials) >= trials for file in state_home.glob("bisect/*/journal.json")
            ):
                time.sleep(0.05)
            search.send_signal(signal.SIGTERM)
            printed[f"search {trials}"] = search.communicate()[0]
    assert "Going on after trial" in printed["search 2"]
    written = contents(tmp_path, state_home)
    assert {"output.log", "reset.log", "found.json"} <= set(map(os.path.basename, written))
    assert leaks(printed | written) == []
    assert {mode(file) for file in state_home.glob("bisect/**/*.log")} == {0o600}


@pytest.mark.parametrize("call", [["history", "1", f"token={ARGUMENT}"], ["report", f"token={ARGUMENT}"]])
def test_a_complaint_about_an_argument(call, stallwart):
    answer = stallwart(*call)
    assert ("token=***" in answer.stderr, leaks({"stderr": answer.stderr})) == (True, [])


def test_what_nodes_tell_each_other():
    text, workaround = f"token={ARGUMENT}", Workaround(cause="a", change={"A_KEY": "b"}, cost="")
    incident = Incident(symptom="exception", headline=text, detected_at=0)
    vote = RestartVote(veto=text, hopeless=text, proposal=workaround)
    status = messages.Status(progress_at=0, worked_at=0, hang_timeout=0, incident=incident, vote=vote)
    summary = messages.NodeReport(schema=1, name="a", host="a", beat=1, interval=1, now=0, clock=0, status=status)
    sent = [
        summary,
        messages.SharedDiagnosis(host="a", incident=incident),
        RestartDecision(reason=text),
        NodeSnapshot(excuse=text),
    ]
    assert leaks({type(each).__name__: messages.encode(each).decode() for each in sent}) == []
    assert messages.decode(messages.encode(summary), messages.NodeReport).status.vote.proposal == workaround


def test_nothing_of_the_search_is_loaded_before_the_job_starts():
    script = "import sys, stallwart.cli.main, stallwart.supervisor.attempts; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert [name for name in loaded if name.startswith("stallwart.privacy.")] == ["stallwart.privacy.gate"]
