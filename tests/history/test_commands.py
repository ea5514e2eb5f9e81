"""The history without Linux, and the records of `attach` and `stress`."""

import json
import subprocess
import sys
from pathlib import Path

import msgspec

from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.evidence.bundle import Evidence
from stallwart.history import store
from stallwart.stress.display import conclude
from tests.history.made_up import record
from tests.support.supervised import wait_until

STORED = Path(__file__).parents[1] / "stored"


def test_both_commands_work_without_linux(two_machines):
    store.save(record(0, failure={"steps": 3}))
    code = """if True:
        import sys, typer, rich.console, sqlite3, platformdirs, subprocess, zoneinfo
        from stallwart.cli.main import main
        sys.platform = "win32"
        sys.modules |= dict.fromkeys(["fcntl", "pwd", "resource", "termios", "psutil"])
        for sys.argv[1:] in (["history"], ["history", "1"], ["diff", *sys.argv[1:]], ["diff", sys.argv[1]]):
            try:
                main()
            except SystemExit as ended:
                print("status", ended.code)
    """
    done = subprocess.run([sys.executable, "-c", code, *two_machines], capture_output=True, text=True, check=True)
    assert [line[7:] for line in done.stdout.splitlines() if line.startswith("status")] == ["0", "0", "0", "2"]
    assert "only on Linux" in done.stderr


def test_attach_knows_when_the_command_last_worked(bench, stallwart, machine):
    job = bench.script(
        "import os, threading\nprint('up', flush=True)\nos.path.exists('stuck') and threading.Event().wait()"
    )
    machine(driver="535.113")
    bench.run(job)
    machine(driver="545.23")
    (bench.folder / "stuck").touch()
    process = bench.start(job)
    wait_until(lambda: bench.read("stdout").count("up") == 2)
    notes = json.loads(stallwart("attach", process.pid, "--seconds", "0.5", "--json").stdout)["notes"]
    assert "the driver went from 535.113 to 545.23" in notes[-1]
    attached = store.find_run(None)
    assert (attached.kind, attached.outcome, attached.command) == ("attach", "failed", job)


def test_a_stress_result_is_recorded_and_recalled(machine, ask):
    machine(bios="0403")
    stress = msgspec.json.decode((STORED / "flipped-bit.evidence.json").read_bytes(), type=Evidence).stress
    stress.self_test, stress.stopped, stress.started_at = False, None, record(0).began_at
    failed = conclude(stress, sys.executable, built_in_knowledge())
    stress.started_at += 1000
    for tally in (tally for run in stress.runs for tally in run.tests.values()):
        tally.wrong = []
        for work in tally.work.values():
            work.wrong_words = 0
    passed = conclude(stress, sys.executable, built_in_knowledge())
    assert "so this pass does not clear it" in passed.diagnosis.notes[-1]
    second, first = store.list_runs()
    assert (first.outcome, first.incident_folders, second.outcome) == ("failed", [failed.evidence_file], "worked")
    assert second.fingerprint["bios"] == "0403"
    assert msgspec.json.encode(second.findings) == msgspec.json.encode(passed.findings)
    ask("history", "--forget", "1")
    assert not Path(failed.evidence_file).exists()
