import json
import os
import sys

import msgspec
import pytest

from stallwart.evidence.machine import Machine
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import A100, BOTH_OFF, RTX_3090, lay_out


def test_a_root_is_judged_without_the_live_machine(stallwart, tmp_path, fake_nvml, monkeypatch):
    fake_nvml(nvmlInit={"error": 18})
    monkeypatch.setenv("NCCL_CONF_FILE", "/absent")
    result = stallwart("doctor", "--json", "--root", tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["schema"]) == (3, 1)
    assert {finding["status"] for finding in report["findings"]} == {"unknown"}


def test_a_failure_exits_1(stallwart, fake_nvml):
    fake_nvml(nvmlInit={"error": 18})
    result = stallwart("doctor")
    assert result.returncode == 1
    assert "Fix: Reboot" in result.stdout


def test_a_warning_is_shown_last_as_plain_text_and_exits_0(stallwart, tmp_path):
    lay_out(tmp_path, files={"etc/nccl.conf": BOTH_OFF + "NCCL_X=[red]\x1b]0;title\x07"})
    result = stallwart("doctor", "--root", tmp_path)
    assert result.returncode == 0
    assert "[red]\\x1b]0" in result.stdout
    assert "/etc/nccl.conf:1: NCCL_SHM_DISABLE=1" in result.stdout.split("\n\n")[-2]
    assert result.stdout.splitlines()[-1].startswith("1 warning.")


def test_the_live_snapshot_knows_the_jobs_pytorch_and_can_be_read_back(stallwart, tmp_path):
    stallwart("doctor", "--python", sys.executable, "--save", tmp_path / "machine.json")
    machine = msgspec.json.decode((tmp_path / "machine.json").read_bytes(), type=Machine)
    assert (machine.kernel, machine.unfinished) == (os.uname().release, {})
    assert machine.pythons[0].torch.startswith("2.")


def test_explain_accepts_a_saved_snapshot(stallwart, tmp_path):
    root = lay_out(tmp_path / "root", gpus=[RTX_3090] * 2, driver="545.23.08")
    stallwart("doctor", "--root", root, "--save", tmp_path / "machine.json")
    (tmp_path / "job.log").write_text("All distributed processes registered. Starting with 2 processes\n")
    result = stallwart("explain", "--json", "--hung", tmp_path / "job.log", tmp_path / "machine.json")
    assert "545.23.08" in json.loads(result.stdout)["causes"][0]["summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--root /absent", "/absent is not a directory"),
        ("--root / --active", "cannot go with --active"),
        ("--python absent-python", "no such program"),
        ("--python true", "not a working Python"),
        ("--gpus 0", "need --active"),
        ("--active --gpus first", "numbers such as 0,1"),
        ("--timeout nan", "more than 0"),
        ("--save /absent/machine.json", "there is no directory /absent"),
        ("--save .", "it is a directory"),
        ("--expect 3", "need --nodes"),
        ("machine.json", "go together"),
        ("--save -", "takes a file's name"),
    ],
)
def test_a_wrong_call_is_told_why(stallwart, arguments, message):
    result = stallwart("doctor", *arguments.split())
    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_saved_snapshots_are_compared(stallwart, tmp_path):
    (saved := tmp_path / "saved").mkdir()
    for host, driver in {"a": "570.86.15", "b": "550.54.15", "c": "570.86.15"}.items():
        machine = take_snapshot(root=lay_out(tmp_path / host, gpus=[A100] * 2, driver=driver))
        (saved / f"{host}.json").write_bytes(msgspec.json.encode(machine))
    result = stallwart("doctor", "--compare", saved)
    assert result.returncode == 0
    assert "nodes.driver: b differs from the rest" in result.stdout
