"""Reports of real runs and of very large ones, and the command line."""

import json
import re
import sys
import time
import zipfile

import pytest

from stallwart.diagnose.knowledge import load_knowledge
from stallwart.diagnosis import Party
from stallwart.errors import UserError
from stallwart.logs.scan import scan_bytes
from stallwart.report import markdown
from tests.report.invented import STORED, save_incident, stored_evidence
from tests.report.reports import explained, members, record, report


def test_no_form_shows_a_real_jobs_secrets_or_names(stallwart, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "print('/home/mcurie/data', 'dgx-17:1:2 [0] NCCL INFO Using eth0:10.7.8.9<0>', *sys.argv, file=sys.stderr)\n"
        "raise PermissionError('refused ' + os.environ['LAB_SECRET'] + ' of mcurie at 10.7.8.9 on dgx-17')\n"
    )
    with monkeypatch.context() as shell:  # the report is made in another one
        shell.setenv("LAB_SECRET", "Ra-226-Po-210")
        ran = stallwart("run", "--", sys.executable, "job.py", "--api-key", "k3y-of-the-lab", cwd=tmp_path)
    assert "Ra-226-Po-210" in ran.stderr  # the job's own output is never changed
    files = members(report(None, "a.tar.gz"))
    assert {name.rpartition("/")[2] for name in files} >= {"report.md", "report.html", "evidence.json", "output.log"}
    for name, text in files.items():
        assert re.findall(r"Ra-226|k3y-of|mcurie|dgx-17|10\.7\.8\.9", text) == [], name
    user, host, address = re.search(r"/home/(\S+)/data (\S+):1:2 .*eth0:(\S+)<", report(None)).groups()
    assert f"PermissionError: refused *** of {user} at {address} on {host}" in report(None)
    kept = report(None, keep_names=True)
    assert "refused *** of mcurie at 10.7.8.9 on dgx-17" in kept
    assert "k3y-of" not in kept


def test_the_stored_archive_opens_and_a_newer_or_damaged_one_is_refused(stallwart, tmp_path):
    diagnosis = json.loads(stallwart("explain", "--json", STORED / "report-1.tar.gz").stdout)
    assert (diagnosis["causes"][0]["id"], diagnosis["culprit"]["rank"]) == ("code.collective_mismatch", 1)
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as zipped:
        zipped.writestr("stallwart-report/manifest.json", '{"schema": 2}')
    (tmp_path / "cut.zip").write_bytes((tmp_path / "newer.zip").read_bytes()[:90])
    (tmp_path / "cut.tgz").write_bytes((STORED / "report-1.tar.gz").read_bytes()[:900])
    for name, reason in (("newer.zip", "format 2; this version reads 1"), ("cut.zip", "cut"), ("cut.tgz", "cut short")):
        with pytest.raises(UserError, match=reason):
            explained(tmp_path / name)


def test_a_healthy_run_gives_every_form(stallwart, tmp_path):
    assert stallwart("run", "--", "true").returncode == 0
    assert stallwart("report").stdout.startswith("## The job finished, with no incident\n")
    assert "verdict good" in report(None, "a.html")
    (tmp_path / "a.zip").write_bytes(report(None, "a.zip"))
    assert explained(tmp_path / "a.zip").culprit is None


def test_a_wrong_call_is_explained_and_leaves_the_file_alone(stallwart, tmp_path):
    (file := tmp_path / "a.md").write_text("mine")
    refused = stallwart("report", "--output", file)
    assert (refused.returncode, file.read_text()) == (2, "mine")
    assert "no run has been recorded yet" in refused.stderr
    assert "does not exist" in stallwart("report", "--output", tmp_path / "no" / "a.md").stderr
    record("run", "run", began_at=time.time())
    calls = [(None, "a.pdf", "shows no format"), ("7", "a.md", "no run 7"), (tmp_path / "no", "a.md", "no such file")]
    for run, name, reason in [*calls, (tmp_path, "a.md", "holds no incident"), (file, "a.md", "no saved evidence")]:
        with pytest.raises(UserError, match=reason):
            report(run, name)


def test_the_markdown_fits_a_bug_tracker_whatever_the_job_printed(tmp_path):
    evidence, long = stored_evidence("device-assert"), "\U0001f525" * 3000
    kernel = "\n".join(f"NVRM: Xid (PCI:0000:00:06): {number}, {long}" for number in range(120))
    evidence.machine.kernel_logs = [scan_bytes("kernel log", kernel.encode(), load_knowledge())]
    parties = [Party(role="waiting", ranks=[rank], state=long, stack=[long] * 100) for rank in range(20)]
    save_incident(tmp_path / "incident-1", evidence, f"{long}\n" * 100, parties=parties, notes=[long] * 50)
    text = report(tmp_path)
    assert len(text.encode()) <= markdown.LIMIT
    assert "code.device_assert" in text
    assert text.count("<details>") == text.count("</details>") > 0
