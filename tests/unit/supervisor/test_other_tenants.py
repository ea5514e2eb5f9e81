"""The kernel's log covers the whole host, and only some of it concerns the job."""

import pytest

from stallwart.collect import evidence
from stallwart.collect.gpus import visible_gpus
from stallwart.evidence.gpu import GpuIdentity, XidEvent
from stallwart.evidence.job import JobEvidence
from tests.support.snapshots import process, snapshot, spinning


def card(index, **fields):
    return GpuIdentity(index=index, uuid=f"GPU-{index}", pci_address=f"0000:1{index}:00.0", **fields)


@pytest.mark.parametrize(
    ("gpu", "line", "counts"),
    [
        (card(0), "(PCI:0000:10:00): 48, pid=77, DBE", True),
        (card(0), "(PCI:0000:99:00): 48, pid=77, DBE", False),
        (card(0, mig_uuids=["MIG-a"]), "(PCI:0000:10:00 GPU-I:05 GPU-CI:00): 94, pid=10, Contained", True),
        (card(0, mig_uuids=["MIG-a"]), "(PCI:0000:10:00 GPU-I:06 GPU-CI:00): 94, pid=77, Contained", False),
        (card(0, mig_uuids=["MIG-a"]), "(PCI:0000:10:00): 79, GPU has fallen off the bus.", True),
    ],
)
def test_an_xid_counts_only_on_what_the_job_uses(monkeypatch, gpu, line, counts):
    monkeypatch.setattr(evidence, "read_kernel_log", lambda since: f"[ 9.000000] NVRM: Xid {line}")
    look = snapshot(process(spinning(), gpus=[0], uses_gpu=True))
    job = JobEvidence(host="a", occasion="failure", failed=True, look=look, gpus=[gpu])
    output = b"RuntimeError: CUDA error: an illegal memory access was encountered\n"
    _, diagnosis = evidence.complete(job, output, lambda symptom: None)
    assert diagnosis.causes[0].id.startswith("hardware.") == counts


@pytest.mark.parametrize(
    ("line", "has_the_kernels_pids", "counts"),
    [
        ("43, pid=10, name=python3, channel 0x00000082", True, True),
        ("43, pid=77, name=python3, channel 0x00000082", True, False),
        ("31, pid=77, name=python3, Ch 00000008, MMU Fault", True, False),
        ("43, pid=77, name=python3, channel 0x00000082", False, True),
        ("13, pid='<unknown>', name=<unknown>, Graphics Exception", True, True),
        ("48, pid=77, name=python3, DBE", True, True),
    ],
)
def test_another_programs_bug_on_the_same_gpu_is_no_evidence(monkeypatch, line, has_the_kernels_pids, counts):
    monkeypatch.setattr(evidence, "read_kernel_log", lambda since: f"[ 9.0] NVRM: Xid (PCI:0000:10:00): {line}")
    monkeypatch.setattr(evidence.procfs, "has_the_kernels_pids", lambda: has_the_kernels_pids)
    look = snapshot(process(spinning(), gpus=[0], uses_gpu=True))
    also_from_nvml = [XidEvent(index=0, time=look.time, xid=int(line[:2]))]
    job = JobEvidence(host="a", occasion="failure", failed=True, look=look, gpus=[card(0)], xids=also_from_nvml)
    gathered, _ = evidence.complete(job, b"", lambda symptom: None)
    assert [log.source for log in gathered.logs] == ["kernel log"] * counts


def test_a_mig_instance_belongs_to_its_card():
    cards = [card(0, mig_uuids=["MIG-a"]), card(1, mig_uuids=["MIG-b", "MIG-c"])]
    assert visible_gpus({"CUDA_VISIBLE_DEVICES": "MIG-c"}, cards) == [1]
