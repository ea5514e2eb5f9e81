"""`doctor --nodes` on hosts in network namespaces, with real PyTorch and a real Slurm."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster.namespaces import Hosts, ip
from tests.cluster.slurm_cluster import Slurm
from tests.doctor.described import A100, lay_out

DOCTOR = [sys.executable, "-m", "stallwart", "doctor", "--nodes", "--json"]


def run_on(hosts, options, environment=lambda _: {}):
    """Return the findings, which one host alone must print, and the exit status, which all must share."""
    command = [*DOCTOR, "--python", sys.executable, "--expect", len(hosts.names), *options]
    with contextlib.ExitStack() as stack:
        tasks = []
        for index in range(len(hosts.names)):
            task = subprocess.Popen(
                hosts.on(index, command), env=os.environ | environment(index), stdout=subprocess.PIPE
            )
            stack.enter_context(task)
            stack.callback(task.terminate)
            tasks.append(task)
        with ThreadPoolExecutor(len(tasks)) as pool:
            (report,) = filter(None, pool.map(lambda task: task.communicate(timeout=200)[0], tasks))
    (status,) = {task.returncode for task in tasks}
    for index in range(len(hosts.names)):
        assert subprocess.check_output(["ip", "netns", "exec", hosts.namespace(index), "ss", "-Hltn"]) == b""
    return json.loads(report)["findings"], status


def found(findings, check):
    return [finding for finding in findings if finding["check"] == check and finding["status"] != "ok"]


def limit_rates(hosts, index, slow_partner=None):
    """Every link gets a rate that a loaded machine still reaches, so that only one is slow."""
    lines = ["qdisc add dev eth0 root handle 1: htb default 1"]
    lines += [
        f"class add dev eth0 parent 1: classid 1:{n} htb rate {rate} quantum 1514"
        for n, rate in ((1, "60mbit"), (2, "4mbit"))
    ]
    if slow_partner is not None:
        lines.append(
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {hosts.address(slow_partner)} flowid 1:2"
        )
    done = subprocess.run(
        ["tc", "-n", hosts.namespace(index), "-batch", "-"], input="\n".join(lines).encode(), check=False
    )
    if done.returncode:
        pytest.skip("needs tc with the kernel's htb and u32")


def test_a_bad_node_a_broken_link_and_a_slow_one_are_told_apart(tmp_path):
    with contextlib.closing(Hosts(5)) as hosts:
        hosts.isolate(4)
        ip("-n", hosts.namespace(0), "route", "add", "blackhole", hosts.address(1))
        ip("-n", hosts.namespace(4), "link", "set", "eth0", "mtu", "1400")
        for index in range(4):
            limit_rates(hosts, index, 3 if index == 2 else None)
        findings, status = run_on(hosts, ["--job-dir", tmp_path, "--active", "--timeout", "8"])
    assert status == 1
    assert [finding["details"]["hosts"] for finding in found(findings, "active.bad_node")] == [["node4"]]
    assert [finding["details"]["hosts"] for finding in found(findings, "nodes.mtu")] == [["node4"]]
    links = [
        (finding["details"]["fault"], finding["details"]["links"]) for finding in found(findings, "active.bad_link")
    ]
    assert links == [("broken", [["node0", "node1"]]), ("slow", [["node2", "node3"]])]
    assert found(findings, "active.untested")[0]["details"]["untested"] == 1


def test_every_idle_gpu_is_a_rank_and_wrong_sums_are_found(tmp_path, fake_nvml):
    """Gloo stands in for NCCL. On node1, one GPU is busy and the other loses its data."""
    for index, users in enumerate([[], [{"pid": os.getpid(), "usedGpuMemory": 1 << 30}]]):
        gpus = [{"GetUUID": f"GPU-card{n}", "GetComputeRunningProcesses": users * n} for n in (0, 1)]
        fake_nvml(gpus=gpus, nvmlSystemGetDriverVersion="570.86.15").rename(tmp_path / f"nvml{index}")
    path = os.pathsep.join([str(Path(__file__).parents[1] / "doctor" / "fake_cuda"), os.environ["PYTHONPATH"]])
    with contextlib.closing(Hosts(2)) as hosts:
        findings, status = run_on(
            hosts,
            ["--job-dir", tmp_path, "--active", "--timeout", "25", "--save", tmp_path / "saved.json"],
            lambda n: {"PYTHONPATH": path, "FAKE_NVML": str(tmp_path / f"nvml{n}"), "FAKE_CUDA": "zeros" * n},
        )
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert (saved["backend"], [node["readiness"]["gpus"] for node in saved["nodes"]]) == ("nccl", [2, 1])
    assert "GPUs of node1: GPU 1 is in use" in found(findings, "active.nodes")[0]["summary"]
    (finding,) = found(findings, "active.undecided")
    assert (status, "gives wrong data" in finding["summary"]) == (1, True)
    assert "on node1, sum of 4 bytes" in finding["evidence"][0]["text"]


def test_srun_gives_one_report_with_the_node_that_differs(tmp_path):
    for host in ("node0", "node1", "node2"):
        lay_out(tmp_path / host, gpus=[A100], driver="550.54.15" if host == "node1" else "570.86.15")
    task = f"STALLWART_MACHINE_ROOT={tmp_path}/$SLURMD_NODENAME exec {' '.join(DOCTOR)} --python {sys.executable}"
    with Slurm() as slurm:
        job = slurm.submit(f"srun sh -c '{task}'", "--nodes=3", "--ntasks=4")
        slurm.wait(job, "COMPLETED")
        findings = json.loads(slurm.output(job))["findings"]
    assert found(findings, "nodes.driver")[0]["details"]["hosts"] == ["node1"]
    assert findings[-1]["summary"] == "Every node answered: node[0-2]."
