"""Diagnoses what real PyTorch jobs print and dump."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.explain.texts import verdict

JOB = str(Path(__file__).with_name("failing_job.py"))
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "100"}


def output_of(directory, *arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=directory, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    ).stdout


def test_torchrun(explain, tmp_path):
    options = ["--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1", "--tee=3", "--log-dir=logs"]
    output = output_of(tmp_path, "-m", "torch.distributed.run", *options, JOB, "raises")
    per_rank = {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("stderr.log")}
    for diagnosis in (explain(output), explain(per_rank)):
        assert verdict(diagnosis) == ("exception", "code.exception", 1)
        assert diagnosis.culprit.location.endswith("in raises")


@pytest.mark.parametrize(("fault", "symptom"), [("raises", "exception"), ("segfaults", "native_crash")])
def test_spawned_processes(explain, tmp_path, fault, symptom):
    output = output_of(tmp_path, JOB, fault)
    diagnosis = explain(output)
    # The parent reports only the first child that it sees end, and now and then that is a victim.
    expected = (symptom, 1) if b"rocess 1 terminated" in output else ("comm_error", None)
    assert verdict(diagnosis)[::2] in (expected, (symptom, 1))


def test_an_error_in_a_loader_worker(explain, tmp_path):
    diagnosis = explain(output_of(tmp_path, JOB, "loader_raises"))
    assert diagnosis.headline == "Exception: KeyError: 'label'"
    assert diagnosis.culprit.location.endswith("in __getitem__")


def test_flight_records_of_mismatched_collectives(explain, tmp_path):
    output_of(tmp_path, JOB, "broadcasts")
    diagnosis = explain({path.name: path.read_bytes() for path in tmp_path.glob("trace_*")})
    assert verdict(diagnosis) == ("hang", "code.collective_mismatch", 1)
    assert diagnosis.culprit.location.endswith("in broadcasts")


def test_py_spy_on_a_stuck_loader(explain):
    py_spy = shutil.which("py-spy", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    with subprocess.Popen(
        [sys.executable, JOB, "loader_sticks"], stdout=subprocess.PIPE, start_new_session=True
    ) as job:
        try:
            assert job.stdout.readline() == b"stuck\n"
            dump = subprocess.run(
                [py_spy, "dump", "--subprocesses", f"--pid={job.pid}"], capture_output=True, check=False
            )
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    if b"ermission" in dump.stderr:
        pytest.skip("py-spy may not trace processes here")
    diagnosis = explain(dump.stdout, hung=True)
    assert verdict(diagnosis)[:2] == ("hang", "code.dataloader")
    assert diagnosis.culprit.location.endswith("__getitem__")
