"""Snapshots of the live machine, which start processes and have deadlines."""

import os

import msgspec

from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.machine import blank_machine
from stallwart.machine import kernel_log
from stallwart.machine.snapshot import _collect, take_snapshot
from tests.doctor.described import causes, judge, only


def test_names_that_are_not_utf8_can_be_saved():
    environment = {"HOME": "/home/\udcff", "NCCL_DEBUG_FILE": "\udcfe"}
    assert b"/home/?/.nccl.conf" in msgspec.json.encode(take_snapshot(environment=environment))


def test_a_collector_that_stalls_costs_only_its_own_part():
    reading, writing = os.pipe()
    collectors = {"stalled": lambda _: os.read(reading, 1), "quick": lambda part: setattr(part, "host", "box")}
    machine = _collect(blank_machine("live"), collectors, 2)
    os.close(writing)
    assert (machine.host, list(machine.unfinished)) == ("box", ["stalled"])


def test_the_live_log_includes_the_previous_boot(tmp_path, monkeypatch):
    lost = "NVRM: Xid (PCI:0000:21:00): 79, pid=4100, name=python3, "
    killed = "Out of memory: Killed process 811 (python3) total-vm:91000kB, anon-rss:64000kB"
    (tmp_path / "journalctl").write_text(f"""#!/bin/sh
case "$*" in *--boot=-1) printf '1736071200.5 box kernel: %s\\n' '{lost}' '{killed}';; esac
""")
    (tmp_path / "journalctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(kernel_log, "read_kernel_log", lambda: "[90.000000] Linux version 6.8.0-51-generic\n")
    kernel_log.read_live_log(machine := blank_machine("live"), built_in_knowledge())
    findings = judge(machine)
    assert causes(findings) == {"hardware.gpu_lost"}
    assert "before the last boot" in only(findings, "kernel_log.gpu").why
