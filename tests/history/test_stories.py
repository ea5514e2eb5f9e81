"""Real jobs under `stallwart run`, one after another, on a machine whose files and NVML are stand-ins."""

import json
import shutil
import sys
import time
from pathlib import Path

import pytest

from stallwart.history import store
from tests.support.supervised import build_library, free_port, wait_until

DRIVER = "#include <unistd.h>\nint cuStreamSynchronize(void) { for (;;) usleep(100000); }"
TRAINS = """
    import ctypes, sys, time
    for step in range(1, int(sys.argv[1]) + 1):
        print(f"step {step} loss {1 / step:.3f}", flush=True)
        time.sleep(0.01)
    if sys.argv[2:] == ["cuda"]:
        raise RuntimeError("CUDA error: unspecified launch failure")
    if sys.argv[2:] == ["segfault"]:
        ctypes.string_at(0)
    if sys.argv[2:] == ["typo"]:
        print(los)
"""


def card(index, pids=()):
    return {
        "GetName": "NVIDIA GeForce RTX 3090",
        "GetUUID": f"GPU-{index}{index}",
        "GetPciInfo": {"domain": 0, "bus": index + 1, "device": 0},
        "GetUtilizationRates": {"gpu": 100, "memory": 0},
        "GetComputeRunningProcesses": [{"pid": pid, "usedGpuMemory": 1 << 30} for pid in pids],
    }


def notes(outcome):
    return " ".join(outcome.incident["notes"])


def first_cause(outcome):
    cause = outcome.incident["causes"][0]
    return cause["id"], cause["confidence"]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
def test_ddp_hangs_after_a_driver_upgrade(bench, machine, fake_nvml, ask, stallwart, tmp_path, monkeypatch):
    build_library(DRIVER, bench.folder / "libcuda.so.1")
    shutil.copy(Path(__file__).with_name("jobs") / "first_collective.py", bench.folder / "train.py")

    def train(token):
        return [sys.executable, "train.py", "--master-port", free_port(), "--token", token]

    cards = {f"gpu{n}": f"Model: NVIDIA GeForce RTX 3090\nGPU UUID: GPU-{n}{n}" for n in (0, 1)}
    machine(driver="535.113.01", kernel="6.5.0-14-generic", **cards)
    fake_nvml(gpus=[card(0), card(1)])
    assert bench.run(train("s3cret-one")).status == 0
    assert ask("doctor", "--save", tmp_path / "other-pc.json").status == 0

    machine(driver="545.23.08")
    for file in bench.folder.glob("*.pid"):
        file.unlink()
    process = bench.start(bench.command(train("s3cret-two"), "--hang-timeout 3"))
    pids = [int(wait_until(lambda name=f"rank{rank}.pid": bench.read(name))) for rank in (0, 1)]
    fake_nvml(gpus=[card(0, pids[:1]), card(1, pids[1:])])
    hung = bench.finish(process)
    assert (hung.status, first_cause(hung)) == (124, ("platform.p2p", "likely"))
    assert "This command last worked on " in notes(hung)
    assert "; since then the driver went from 535.113.01 to 545.23.08." in notes(hung)
    assert "history" in [citation["source"] for citation in hung.incident["causes"][0]["evidence"]]
    assert sorted(store.find_run(None).gpus) == ["GPU-00", "GPU-11"]
    assert "NCCL_P2P_DISABLE=1" in hung.incident["causes"][0]["workaround"]

    assert "changed the driver went from 535.113.01 to 545.23.08" in ask("history").text
    (folder,) = store.find_run(None).incident_folders
    for compared in ([], ["1", "last"], [tmp_path / "other-pc.json"], [tmp_path / "other-pc.json", folder]):
        first = ask("diff", "--json", *compared).json["differences"][0]
        assert (first["name"], first["first"], first["second"]) == ("driver", "535.113.01", "545.23.08")

    # Another machine, in another time zone and with no history, comes to the same.
    monkeypatch.setenv("STALLWART_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("TZ", "Pacific/Kiritimati")
    again = json.loads(stallwart("explain", "--json", Path(folder, "evidence.json")).stdout)
    assert again["causes"] == hung.incident["causes"]
    assert hung.incident["notes"][: len(again["notes"])] == again["notes"]
    assert "last worked" in " ".join(again["notes"])


def test_launch_failures_at_random_end_with_a_bios_update(bench, machine, ask):
    machine(driver="550.54.14", bios="0403")
    resnet, gpt, unet = (bench.script(TRAINS, name) for name in ("resnet.py", "gpt.py", "unet.py"))
    assert first_cause(bench.run([*resnet, 31, "cuda"])) == ("hardware.gpu", "possible")
    assert "too few to conclude from" in notes(bench.run([*gpt, 12, "segfault"]))
    assert "machine" not in notes(bench.run([*gpt, 5, "typo"]))
    third = bench.run([*unet, 47, "cuda"])
    assert first_cause(third) == ("hardware.host", "likely")
    assert "3 failures" in notes(third)
    assert "at different steps in 3 programs (resnet.py, gpt.py and unet.py)" in notes(third)

    machine(bios="2801")
    assert bench.run([*unet, 20]).status == 0
    (trend,) = ask("history", "--json").json["trends"]
    assert (trend["before"]["failures"], trend["since"]["failures"], trend["unit"]) == (3, 0, "hours")
    before, since = trend["before"]["exposure"], trend["since"]["exposure"]
    assert trend["confidence"] == pytest.approx(1 - (before / (before + since)) ** 3)
    assert (before / (before + since + trend["needed"])) ** 3 == pytest.approx(0.05)
    text = ask("history").text
    assert "Change: the BIOS went from 0403 to 2801" in text
    assert "Too early to tell" in text

    # A long job counts while it runs, and still does once its supervisor has been killed.
    process = bench.start(bench.command([*unet, 100_000]))
    while ask("history", "--json").json["trends"][0]["needed"]:
        assert process.poll() is None
        time.sleep(0.5)
    assert store.find_run(None).outcome == "running"
    process.kill()
    process.wait()
    assert store.find_run(None).outcome == "lost"
    text = ask("history").text
    assert "% sure that this is fixed." in text
    assert "Too early" not in text


def test_the_same_step_and_line_point_to_code(bench):
    job = [*bench.script(TRAINS), 17, "cuda"]
    first, second = bench.run(job, "--max-restarts 1").report["incidents"]
    assert (first["causes"][0]["id"], second["causes"][0]["id"]) == ("hardware.gpu", "code.kernel_bug")
    assert "failed twice in a row after printing step 17 at job.py:7 in <module>" in " ".join(second["notes"])
    record = store.find_run(None)
    assert (record.attempts, len(record.failures), len(record.incident_folders)) == (2, 2, 2)


def test_steps_are_counted_where_none_is_printed(bench):
    job = """
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
        for step in range(100):
            if step == 17:
                raise RuntimeError("CUDA error: unspecified launch failure")
            optimizer.step()
    """
    bench.run(bench.script(job))
    record = store.find_run(None)
    (failure,) = record.failures
    assert (failure.steps, failure.uncounted_steps, failure.printed, record.steps) == (17, 0, None, 17)
    assert record.fingerprint["torch"].startswith("2.")


def test_a_job_of_two_nodes_is_one_failure_of_the_culprits_host(bench, ask):
    job = """
        import os, time
        while not os.path.exists("go"):
            print("waiting", flush=True)
            time.sleep(0.1)
        time.sleep(600 * (os.environ["RANK"] == "0"))
        raise RuntimeError("CUDA error: unspecified launch failure")
    """
    command = bench.command(bench.script(job), "--job-dir shared --hang-timeout 3")
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    nodes = [bench.start(command, place | {"RANK": str(n), "SLURMD_NODENAME": f"node{n}"}) for n in (0, 1)]
    wait_until(lambda: sum(bool(record.shared_folder) for record in store.list_runs()) == 2)
    (bench.folder / "go").touch()
    assert all(node.wait(120) for node in nodes)
    listing = ask("history", "--json").json
    blamed = {run["host"]: [failure["host"] for failure in run["failures"]] for run in listing["runs"]}
    assert blamed == {"node0": ["node1"], "node1": ["node1"]}
    assert [(trend["host"], trend["before"]["failures"]) for trend in listing["trends"]] == [("node1", 1)]
    assert "node1 +1" in ask("history").text
