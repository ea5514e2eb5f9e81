import http.server
import json
import sys
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stallwart.alerts import notifier
from stallwart.alerts.message import Alert, Receivers, compose
from stallwart.callbacks import Run
from stallwart.diagnosis import Cause, Incident, RunReport
from stallwart.evidence.bundle import Evidence
from stallwart.evidence.status import IncidentReported, JobStatus
from stallwart.run import alert_callback
from stallwart.settings import RunSettings
from tests.support.supervised import free_port, wait_until

TOKEN = "Zq7Xw9Lk2Mv4Tb8R"
FAILS = [sys.executable, "-c", "import os; raise ValueError('bad ' + os.environ['LAB_TOKEN'] + ' $(touch hacked)')"]


@pytest.fixture
def server():
    """Answers /slow only once `release` is set, and /broken with an error."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            served.received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            if self.path.startswith("/slow"):
                served.release.wait(100)
            self.send_response(500 if self.path.startswith("/broken") else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    served = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    served.received, served.release, served.url = [], threading.Event(), f"json://127.0.0.1:{served.server_port}"
    threading.Thread(target=served.serve_forever, args=(0.05,), daemon=True).start()
    yield served
    served.release.set()
    served.shutdown()
    served.server_close()


def run(bench, options, job, **env):
    command = [sys.executable, "-m", "stallwart", "run", *options, "--", *job]
    return bench.finish(bench.start(command, {"LAB_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1", **env}))


def metrics(text):
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(each.name.removeprefix("stallwart_"), *sorted(each.labels.values())): each.value for each in samples}


def an_alert(headline="Hang", **fields):
    cause = Cause(id="code.deadlock", confidence="likely", summary=headline, evidence=[], remedy=headline)
    incident = Incident(symptom="hang", headline=headline, causes=[cause], detected_at=1)
    return Alert(run_id="a", host="node07", command=["python", headline], incident=incident, **fields)


def test_an_incident_reaches_every_receiver_without_its_secrets(bench, server):
    hook = (
        'grep SigBlk /proc/self/status > mask; echo "$STALLWART_INCIDENT_DIR" > directory; cat > a; mv a told; echo x'
    )
    outcome = run(bench, ["--notify", server.url, "--on-incident", hook, "--prometheus", 'a"b.prom'], FAILS)
    assert (outcome.status, outcome.stdout) == (1, "")
    ((_, message),) = wait_until(lambda: server.received)
    assert "ValueError: bad *** $(touch hacked)" in message["title"]
    assert all(words in message["message"] for words in ("Fix: ", "Command: ", "stallwart report "))
    told = json.loads(wait_until(lambda: bench.read("told")))
    assert told == json.loads(bench.read(bench.read("directory").strip() + "/diagnosis.json"))
    assert TOKEN not in json.dumps([message, told])
    assert not (bench.folder / "hacked").exists()
    assert int(bench.read("mask").split()[1], 16) == 0
    values = metrics(bench.read('a"b.prom'))
    assert [values[name, 'a"b'] for name in ("running", "exit_status", "incidents_total")] == [0, 1, 1]
    assert values["incidents_by_cause_total", 'a"b', told["causes"][0]["id"], "exception"] == 1
    wait_until(lambda: not bench.processes())


def test_receivers_that_hang_delay_neither_the_restart_nor_the_end(bench, server):
    job = ["sh", "-c", '[ "$STALLWART_ATTEMPT" = 2 ] || kill -9 $$; until [ -e go ]; do sleep 0.1; done']
    hook = "touch began; until [ -e release ]; do sleep 0.2; done; cat > a; mv a told"
    options = ["--max-restarts", "1", "--notify", f"{server.url}/slow?rto=90", "--on-incident", hook]
    supervisor = bench.start([sys.executable, "-m", "stallwart", "run", *options, "--prometheus", "a.prom", "--", *job])
    wait_until(lambda: server.received and (bench.folder / "began").exists())
    wait_until(lambda: metrics(bench.read("a.prom"))["restarts_total", "a"] == 1)
    assert metrics(bench.read("a.prom"))["running", "a"] == 1
    (bench.folder / "go").touch()
    assert supervisor.wait(60) == 0
    assert "an alert is still on its way" in bench.read("stderr")
    (bench.folder / "release").touch()
    server.release.set()
    assert json.loads(wait_until(lambda: bench.read("told")))["symptom"] == "killed"
    wait_until(lambda: not bench.processes())


def test_a_wrong_url_and_a_missing_extra_are_told_while_the_job_runs(bench):
    job = ["sh", "-c", "until grep -q 'cannot be used' stderr; do sleep 0.1; done"]
    wrong = run(bench, ["--notify", f"slak://{TOKEN}x/b"], job)
    assert wrong.status == 0
    assert "--notify slak://... cannot be used: Apprise does not know" in wrong.stderr
    assert TOKEN not in wrong.stderr
    (bench.folder / "stderr").unlink()
    (bench.folder / "hidden").mkdir()
    (bench.folder / "hidden" / "apprise.py").write_text("raise ImportError")
    assert "the extra `alerts`" in run(bench, ["--notify", "json://127.0.0.1"], job, PYTHONPATH="hidden").stderr


def test_a_bare_exit_status_is_told_and_a_bisection_or_a_healthy_job_is_not(bench):
    options = ["--on-incident", "cat >> told; exit 7"]
    assert run(bench, options, ["sh", "-c", "exit 3"], STALLWART_BISECT="somewhere").status == 3
    assert run(bench, options, ["true"]).status == 0
    assert not bench.read("told")
    assert run(bench, options, ["sh", "-c", "exit 3"]).status == 3
    assert "status 3" in json.loads(wait_until(lambda: bench.read("told")))["headline"]


def test_a_job_that_is_given_up_sends_a_last_message(bench, server):
    assert run(bench, ["--max-restarts", "1", "--notify", server.url], ["sh", "-c", "kill -9 $$"]).status == 137
    wait_until(lambda: len(server.received) == 3)
    assert sum("ended with status 137 after 2 attempts" in told["message"] for _, told in server.received) == 1


def test_only_the_supervisor_that_speaks_for_the_job_sends(tmp_path):
    for reported_here in (False, True):
        settings = RunSettings(on_incident=f"cat > {tmp_path}/{reported_here}", max_restarts=1)
        alerter = alert_callback(Run(command=["a"], settings=settings, environment={}, shared_folder=tmp_path))
        event = IncidentReported(incident=an_alert().incident, evidence=Evidence(), reported_here=reported_here)
        alerter.incident_reported(JobStatus(began_at=0, last_progress=0), event)
        alerter.run_ended(RunReport(exit_status=1, incidents=[event.incident]))
    wait_until((tmp_path / "True").exists)
    assert not (tmp_path / "False").exists()


def test_failures_are_named_without_the_url_and_tried_again(server, monkeypatch, capfd):
    monkeypatch.setattr(notifier, "RETRY_PAUSES", (0,))
    monkeypatch.setattr(notifier, "COMMAND_DEADLINE", 0.2)
    urls = (f"{server.url}/broken/{TOKEN}", f"json://me:{TOKEN}@127.0.0.1:{free_port()}")
    deliverer = notifier.Notifier(Receivers(urls=urls, command="sleep 100"))
    deliverer.deliver(an_alert())
    wait_until(lambda: len(server.received) == 2)
    deliverer.finish()
    said = capfd.readouterr().out
    assert "--notify json://... (number 1) could not be told: Failed to send" in said
    assert "--notify json://... (number 2) could not be told" in said
    assert "--on-incident failed: it was stopped after 0.2 s" in said
    assert TOKEN not in said


def test_a_flood_of_one_incident_is_cut_short_for_people_but_not_for_the_command(monkeypatch):
    fed = []
    monkeypatch.setattr(notifier, "feed", lambda command, *_: (fed.append(command[0]), (0, ""))[1])
    deliverer = notifier.Notifier(Receivers(urls=("json://127.0.0.1",), command="true"))
    for alert in [*(an_alert() for _ in range(10)), Alert(run_id="a", host="a", command=[], exit_status=1)]:
        deliverer.deliver(alert)
    deliverer.finish()
    assert (fed.count("/bin/sh"), fed.count(sys.executable)) == (10, notifier.MOST_ALIKE + 1)


def test_a_message_is_short_and_mentions_nobody():
    title, body = compose(an_alert("<!channel> @everyone [a](b) \x1b[2J" * 500, exit_status=1, gave_up="x" * 900))
    assert len(title) + len(body) <= 2000
    assert not any(markup in title + body for markup in ("<!", "@everyone", "](", "\x1b"))
