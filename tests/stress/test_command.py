"""The whole command, with real workers. GPUs are stand-ins."""

import contextlib
import json
import os
import pty
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.supervised import wait_until

HOST = ("--only", "host-memory", "--host-memory", "32M")
COMMAND = (sys.executable, "-m", "stallwart", "stress")


def findings_of(output, check):
    return [finding for finding in json.loads(output)["findings"] if finding["check"] == check]


@contextlib.contextmanager
def running(*options):
    """Yield the command once its first test is under way, and its workers."""
    command = [*COMMAND, "--json", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "%" in process.stderr.readline()
            children = psutil.Process(process.pid).children()
            yield process, [child for child in children if "import workers" in " ".join(child.cmdline())]
        finally:
            process.kill()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_without_a_gpu_or_pytorch_the_host_is_tested_and_the_rest_unknown(stallwart, tmp_path, fake_nvml, monkeypatch):
    fake_nvml(nvmlInit={"error": 9})
    for name in ("torch", "workers", "numpy"):  # what lies in the working directory is never imported
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    result = stallwart("stress", "--json", "--seconds", 0.3, "--host-memory", "32M", cwd=tmp_path)
    report = json.loads(result.stdout)
    *gpu_tests, host = report["findings"]
    assert (result.returncode, report["schema"], report["diagnosis"]["symptom"]) == (0, 1, "none")
    assert [finding["status"] for finding in gpu_tests] == ["unknown"] * 3
    assert host["details"]["bytes_verified"] >= 13 * host["details"]["buffer_bytes"] > 0
    assert host["details"]["operations"] > 0
    assert "Does not rule out" in host["why"]


def test_a_limit_on_address_space_shrinks_the_buffer(stallwart):
    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    result = stallwart("stress", "--json", "--only", "host-memory", "--seconds", 0.1, preexec_fn=limit)
    assert 0 < findings_of(result.stdout, "host-memory")[0]["details"]["buffer_bytes"] < 1 << 30
    assert result.returncode == 0


def test_nothing_tested_is_status_3(stallwart, fake_nvml, tmp_path, monkeypatch):
    fake_nvml(gpus=[{"GetUUID": "GPU-0", "GetTemperature": 40}])
    (tmp_path / "torch.py").write_text("raise ImportError('no PyTorch here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = stallwart("stress", "--only", "compute")
    assert result.returncode == 3
    assert "no PyTorch here" in result.stdout
    assert "--python" in result.stdout


@pytest.mark.parametrize(
    "options",
    [
        ("--seconds", "0"),
        ("--seconds", "nan"),
        ("--hours", "inf"),
        ("--seconds", "5", "--hours", "1"),
        ("--only", "disk"),
        ("--host-memory", "8"),
        ("--python", "/no/such/python"),
        ("--gpus", "7"),
    ],
)
def test_a_wrong_call_names_its_option(options, stallwart, fake_nvml):
    fake_nvml(gpus=[{"GetName": "Stand-in"}])
    result = stallwart("stress", *options)
    assert (result.returncode, result.stdout) == (2, "")
    assert options[0] in result.stderr
    assert "Traceback" not in result.stderr


def test_a_bit_flipped_from_outside_is_located_and_blamed_on_the_host(stallwart):
    with running("--only", "host-memory", "--host-memory", "8M", "--seconds", 100) as (process, (worker,)):
        with open(f"/proc/{worker.pid}/maps") as maps:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if len(line.split()) == 5]
        flipped = set()
        with open(f"/proc/{worker.pid}/mem", "r+b", buffering=0) as memory:
            start = next(start for start, end in spans if 10 << 20 <= end - start <= 13 << 20)
            # A flip between a block's check and its next write is overwritten, so there are several.
            for address in range(start + (5 << 20), start + (7 << 20), (256 << 10) + 8):
                worker.suspend()
                wait_until(lambda: all(state_of(worker, thread) == "T" for thread in worker.threads()))
                os.pwrite(memory.fileno(), bytes([os.pread(memory.fileno(), 1, address)[0] ^ 8]), address)
                flipped.add(address)
            worker.resume()
        used = worker.cpu_times().user
        wait_until(lambda: worker.cpu_times().user > used + 0.1)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    (finding,) = findings_of(output, "host-memory")
    errors = finding["details"]["errors"]
    assert (process.returncode, finding["status"], finding["cause"]) == (1, "fail", "hardware.host")
    assert {error["address"] for error in errors} <= flipped
    assert [error["bits"] for error in errors] == [[3]] * len(errors)
    assert len(errors) >= len(flipped) - 1
    report = json.loads(output)
    assert (report["diagnosis"]["symptom"], report["diagnosis"]["causes"][0]["confidence"]) == (
        "wrong_result",
        "confirmed",
    )
    again = json.loads(stallwart("explain", "--json", report["evidence_file"]).stdout)
    assert again["causes"][0] == report["diagnosis"]["causes"][0]


def state_of(process, thread):
    with open(f"/proc/{process.pid}/task/{thread.id}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0]


@pytest.mark.parametrize(
    ("number", "statuses", "text"),
    [
        (signal.SIGSEGV, "fail", "crashed: SIGSEGV"),
        (signal.SIGSTOP, "fail", "hung"),
        (signal.SIGKILL, "warn unknown", "SIGKILL"),
    ],
)
def test_a_worker_that_crashes_or_hangs_is_a_finding_and_one_that_is_killed_is_no_fault(number, statuses, text):
    timeout = 2 if number == signal.SIGSTOP else 60
    options = ("--only", "host-memory", "--host-memory", "8M", "--seconds", 4, "--hang-timeout", timeout)
    with running(*options) as (process, (worker,)):
        worker.send_signal(number)
        output, _ = process.communicate()
    (finding,) = findings_of(output, "host-memory")
    assert finding["status"] in statuses.split()
    assert text in json.dumps(finding)
    assert is_gone(worker)


def test_workers_end_with_a_killed_supervisor_and_a_restart_meanwhile_is_reported(stallwart, state_home):
    with running(*HOST, "--seconds", 200) as (process, workers):
        assert workers
        process.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    (journal,) = (state_home / "stress").iterdir()
    entry = json.loads(journal.read_text())
    assert not findings_of(stallwart("stress", "--json", *HOST, "--seconds", 0.1).stdout, "earlier run")
    assert not journal.exists()
    journal.write_text(json.dumps({**entry, "boot": "another"}))
    (finding,) = findings_of(stallwart("stress", "--json", *HOST, "--seconds", 0.1).stdout, "earlier run")
    assert "host-memory" in finding["summary"]


def test_the_self_test_finds_its_bits_in_every_phase_and_blames_nothing(stallwart, stand_in_gpus):
    result = stallwart(
        "stress", "--json", "--self-test", "--seconds", 0.5, "--host-memory", "16M", *stand_in_gpus(None)
    )
    report = json.loads(result.stdout)
    tests = [finding for finding in report["findings"] if "planted" in finding["details"]]
    assert [f["check"] for f in tests] == ["gpu-memory", "compute", "transfer", "host-memory", "together", "together"]
    assert all(f["status"] == "ok" and f["details"]["wrong_words"] == len(f["details"]["planted"]) for f in tests)
    assert (result.returncode, report["diagnosis"]["causes"]) == (0, [])


def test_one_gpu_unlike_its_sibling_is_the_culprit(stallwart, stand_in_gpus):
    result = stallwart("stress", "--json", "--only", "gpu-memory", "--seconds", 0.2, *stand_in_gpus("stuck bit", None))
    bad, good = findings_of(result.stdout, "gpu-memory")
    diagnosis = json.loads(result.stdout)["diagnosis"]
    assert (result.returncode, bad["status"], good["status"]) == (1, "fail", "ok")
    assert "bit 41 flipped at offset 0x1238" in bad["evidence"][0]["text"]
    assert (diagnosis["culprit"]["gpu"], diagnosis["causes"][0]["id"]) == ("GPU-0", "hardware.gpu_memory")


def test_a_gpu_that_hangs_is_not_tested_further_and_a_crash_is_quoted(stallwart, stand_in_gpus):
    options = stand_in_gpus("hang", "launch failure")
    result = stallwart(
        "stress", "--json", "--only", "gpu-memory,transfer", "--seconds", 0.2, "--hang-timeout", 3, *options
    )
    hung, crashed = findings_of(result.stdout, "gpu-memory")
    assert "no progress for 3 s" in hung["evidence"][0]["text"]
    assert crashed["evidence"][0]["text"] == "crashed: CUDA error: unspecified launch failure"
    assert [finding["status"] for finding in findings_of(result.stdout, "transfer")] == ["unknown", "fail"]


def test_a_busy_gpu_is_refused_unless_forced(stallwart, stand_in_gpus):
    options = stand_in_gpus(
        None, GetComputeRunningProcesses=[{"pid": 4101, "usedGpuMemory": 1}], GetPcieReplayCounter=7
    )
    options = ("stress", "--only", "transfer", "--seconds", 0.1, *options)
    refused = stallwart(*options)
    assert (refused.returncode, "4101" in refused.stdout, "--force" in refused.stdout) == (3, True, True)
    forced = stallwart(*options, "--force")
    assert (forced.returncode, "with 0 PCIe replays" in " ".join(forced.stdout.split())) == (0, True)


def test_overheating_stops_the_run_with_the_results_so_far(stand_in_gpus):
    with running("--seconds", 500, *stand_in_gpus(None)) as (process, workers):
        stand_in_gpus(None, GetTemperature=97)
        output, _ = process.communicate()
    statuses = {finding["check"]: finding["status"] for finding in json.loads(output)["findings"]}
    assert (
        statuses.items() >= {"gpu-memory": "ok", "compute": "unknown", "host-memory": "unknown", "run": "warn"}.items()
    )
    assert (process.returncode, statuses["temperature"]) == (1, "fail")
    assert json.loads(output)["diagnosis"]["causes"][0]["id"] == "hardware.thermal_power"
    assert all(map(is_gone, workers))


def test_a_gpu_is_left_to_a_job_that_starts_meanwhile(stand_in_gpus):
    with running("--only", "gpu-memory,transfer", "--seconds", 3, *stand_in_gpus(None)) as (process, (worker,)):
        worker.suspend()
        stand_in_gpus(None, GetComputeRunningProcesses=[{"pid": 4101, "usedGpuMemory": 1}])
        worker.resume()
        output, _ = process.communicate()
    (finding,) = findings_of(output, "transfer")
    assert (finding["status"], "another process" in finding["summary"]) == ("unknown", True)


def test_a_driver_that_hangs_is_a_failure(stallwart, fake_nvml):
    fake_nvml(gpus=[{"GetTemperature": {"hang": True}}])
    result = stallwart("stress", "--json", "--only", "compute", "--hang-timeout", 1)
    assert [finding["status"] for finding in findings_of(result.stdout, "driver")] == ["fail"]
    assert (result.returncode, json.loads(result.stdout)["diagnosis"]["symptom"]) == (1, "hang")


def test_a_terminal_gets_a_bar_with_temperature_and_power(stand_in_gpus):
    screen, terminal = pty.openpty()
    command = [*COMMAND, "--only", "transfer", "--seconds", "0.5", *map(str, stand_in_gpus(None))]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert process.returncode == 0
    assert all(part in shown for part in (b"s left", b"60 C  250 W", b"no errors", b"\x1b[?25h"))
