"""Each fault beside the healthy machines that look like it."""

import os
import time

import pytest

from stallwart.diagnose.machine.relevance import RELEVANCE
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import (
    A100,
    A6000,
    BOTH_OFF,
    GTX_1080,
    RTX_3090,
    RTX_4090,
    RTX_5090,
    SITE,
    bridge_config,
    causes,
    cpuinfo,
    examine,
    judge,
    lay_out,
    only,
    torch_files,
)

P2P, NCCL, WSL, HOST = "platform.p2p", "config.nccl", "platform.wsl", "hardware.host"
LINK, MISMATCH, CONFLICT = "hardware.gpu_lost", "install.driver_mismatch", "install.library_conflict"
NEW_WSL = "5.15.167.4-microsoft-standard-WSL2"
LIB = "usr/lib/x86_64-linux-gnu"
EDAC = "sys/devices/system/edac/mc/mc0"
I9 = "13th Gen Intel(R) Core(TM) i9-13900K"
ETHERNET = {"sys/class/net/eno1/operstate": "up", "sys/class/net/eno2/operstate": "down"}
RDMA = {"sys/class/infiniband/mlx5_0/node_type": "1: CA"}
OLD_IOMMU = {"sys/class/iommu/dmar0/uevent": "", "proc/cmdline": "ro intel_iommu=on,igfx_off"}
NVSWITCH = {"proc/driver/nvidia-nvswitch/devices/0000:c1:00.0/information": ""}


def pair(name=A6000, **more):
    return {"gpus": [name] * 2, **more}


def one(name=RTX_3090, **more):
    return {"gpus": [name], **more}


def conf(text, **others):
    return pair(files={"etc/nccl.conf": text, **others})


def limit(name, soft):
    return {"proc/self/limits": f"Max {name:22}{soft:<21}unlimited            units\n"}


def package(name, release, status="install ok installed"):
    return {"var/lib/dpkg/status": f"Package: {name}\nStatus: {status}\nVersion: {release}-1\n\n"}


MACHINES = {
    "no GPU": ({}, None),
    "WSL before the fix": ({"kernel": "5.10.43.3-microsoft-standard-WSL2"}, WSL),
    "WSL with an early name": ({"kernel": "4.19.128-microsoft-standard"}, WSL),
    "WSL with a custom kernel": ({"kernel": "5.10.16-WSL2-xanmod1"}, WSL),
    "WSL 1": ({"kernel": "4.4.0-19041-Microsoft"}, WSL),
    "WSL at the fix": ({"kernel": "5.10.60.1-microsoft-standard-WSL2"}, None),
    "WSL where text order misleads": ({"kernel": "5.10.102.1-microsoft-standard-WSL2"}, None),
    "an old kernel outside WSL": ({"kernel": "5.4.0-91-generic"}, None),
    "WSL with a Linux driver": ({"kernel": NEW_WSL, "files": {f"{LIB}/libcuda.so.535.183.01": ""}}, WSL),
    "WSL with a driver package": ({"kernel": NEW_WSL, "files": package("nvidia-driver-535", "535.183.01")}, WSL),
    "WSL with a removed package": (
        {"kernel": NEW_WSL, "files": package("nvidia-driver-535", "535.183.01", "deinstall ok config-files")},
        None,
    ),
    "WSL's library in a container": (
        {"kernel": NEW_WSL, "files": {f"{LIB}/libcuda.so.1": "", f"{LIB}/libcuda.so.1.1": ""}},
        None,
    ),
    "WSL with 2 GB": (
        {"kernel": NEW_WSL, "files": {"proc/meminfo": "MemTotal:  2000000 kB\n"}},
        "resource.host_memory",
    ),
    "both transports off": (conf(BOTH_OFF), NCCL),
    "both off by level and in hex": (conf("NCCL_P2P_LEVEL=LOC\nNCCL_SHM_DISABLE=0x1"), NCCL),
    "both off with Windows line ends": (conf(BOTH_OFF.replace("\n", "\r\n")), NCCL),
    "both off across two files": (conf("NCCL_P2P_DISABLE=1", **{"home/kim/.nccl.conf": "NCCL_SHM_DISABLE=1"}), NCCL),
    "both off for root": (pair(files={"root/.nccl.conf": BOTH_OFF}), NCCL),
    "both off at login": (pair(files={"etc/environment": 'NCCL_P2P_DISABLE="1"\nNCCL_SHM_DISABLE=1'}), NCCL),
    "both off with one GPU": (one(files={"etc/nccl.conf": BOTH_OFF}), None),
    "both off but overridden": (conf(BOTH_OFF, **{"home/kim/.nccl.conf": "NCCL_SHM_DISABLE=0"}), None),
    "both off but hidden by an empty value": (conf(BOTH_OFF, **{"home/kim/.nccl.conf": "NCCL_SHM_DISABLE="}), None),
    "both off for the other user": (
        conf(BOTH_OFF, **{"home/kim/.nccl.conf": "NCCL_SHM_DISABLE=0", "home/lee/x": ""}),
        NCCL,
    ),
    "one off for each user": (
        pair(files={"home/a/.nccl.conf": "NCCL_SHM_DISABLE=1", "home/b/.nccl.conf": "NCCL_P2P_DISABLE=1"}),
        None,
    ),
    "the first assignment wins": (conf("NCCL_SHM_DISABLE=0\n" + BOTH_OFF), None),
    "comments": (conf("#NCCL_SHM_DISABLE=1\n  # NCCL_P2P_DISABLE=1"), None),
    "only P2P off": (conf("NCCL_P2P_DISABLE=1\nNCCL_DEBUG=WARN"), None),
    "comments in other styles": (conf("; NCCL_P2P_DISABLE=1\n// NCCL_IB_DISABLE=1"), None),
    "only shared memory off": (conf("NCCL_SHM_DISABLE=1"), None),
    "shared memory off without P2P": (pair(RTX_4090, files={"etc/nccl.conf": "NCCL_SHM_DISABLE=1"}), NCCL),
    "a misspelt workaround": (conf("NCCL_P2P_DISABLED=1"), NCCL),
    "a misspelt workaround beside the right one": (conf("NCCL_DISABLE_P2P=1\nNCCL_P2P_DISABLE=1"), None),
    "an ignored workaround with one GPU": (one(files={"etc/nccl.conf": "export NCCL_P2P_DISABLE=1"}), None),
    "a quoted interface": (conf('NCCL_SOCKET_IFNAME="eno1"'), NCCL),
    "a file that names a file": (conf("NCCL_CONF_FILE=/srv/nccl.conf"), NCCL),
    "harm that NCCL ignores": (conf("export NCCL_SHM_DISABLE=1\nNCCL_P2P_DISABLE = 1"), None),
    "harm that NCCL reads as 0": (conf('NCCL_SHM_DISABLE="1"\nNCCL_P2P_DISABLE=true'), None),
    "a workaround that NCCL ignores": (conf("export NCCL_P2P_DISABLE=1"), NCCL),
    "a workaround that NCCL reads as 0": (conf("NCCL_IB_DISABLE=true"), NCCL),
    "logging that NCCL ignores": (conf("export NCCL_DEBUG=INFO"), None),
    "IB demanded and disabled": (conf("NCCL_NET=IB\nNCCL_IB_DISABLE=1"), NCCL),
    "an adapter that is not there": (conf("NCCL_IB_HCA=mlx4", **RDMA), NCCL),
    "an adapter with its port": (conf("NCCL_IB_HCA==mlx5_0:1", **RDMA), None),
    "an interface that is down": (conf("NCCL_SOCKET_IFNAME==eno2", **ETHERNET), "config.network_interface"),
    "an interface by prefix": (conf("NCCL_SOCKET_IFNAME=ib,en", **ETHERNET), None),
    "interfaces unknown": (conf("NCCL_SOCKET_IFNAME=eth7"), None),
    "IOMMU translating": (pair(iommu="DMA"), P2P),
    "IOMMU translating despite the option": (
        pair(GTX_1080, iommu="DMA-FQ", files={"proc/cmdline": "ro iommu=pt"}),
        P2P,
    ),
    "IOMMU on an old kernel": (pair(files=OLD_IOMMU), P2P),
    "IOMMU passing through on an old kernel": (
        pair(files=OLD_IOMMU | {"proc/cmdline": "intel_iommu=on iommu=pt"}),
        None,
    ),
    "IOMMU asked for but absent": (pair(files={"proc/cmdline": "intel_iommu=on"}), None),
    "IOMMU in an archive without the cards' links": (
        pair(files={"sys/kernel/iommu_groups/7/type": "DMA", "sys/kernel/iommu_groups/7/devices/0000:21:00.0": ""}),
        P2P,
    ),
    "IOMMU passing through": (pair(iommu="identity"), None),
    "IOMMU with one GPU": (one(A6000, iommu="DMA-FQ"), None),
    "IOMMU in a virtual machine": (pair(iommu="DMA", cpu=cpuinfo(flags="fpu hypervisor")), None),
    "IOMMU with cards that have no P2P": (pair(RTX_4090, iommu="DMA-FQ"), None),
    "ACS on a switch": (pair(bridge={"config": bridge_config(0x1D)}), P2P),
    "ACS without redirection": (pair(bridge={"config": bridge_config(0x01)}), None),
    "ACS on root ports": (pair(bridge={"config": bridge_config(0x1D, port_type=4)}), None),
    "ACS in a virtual machine": (
        pair(bridge={"config": bridge_config(0x1D)}, files={"sys/class/dmi/id/sys_vendor": "QEMU"}),
        None,
    ),
    "3090s on 545": (pair(RTX_3090, driver="545.29.02"), P2P),
    "4090s on 545": (pair(RTX_4090, driver="545.23.08"), P2P),
    "4090s on an early 525": (pair(RTX_4090, driver="525.60.11"), P2P),
    "4090s on a late 525": (pair(RTX_4090, driver="525.147.05"), None),
    "4090s on 530, which is unverified": (pair(RTX_4090, driver="530.41.03"), None),
    "3090s on an early 525": (pair(RTX_3090, driver="525.60.11"), None),
    "one 3090 on 545": (one(driver="545.23.08"), None),
    "A100s on 545": (pair(A100, driver="545.23.08"), None),
    "5090s": (pair(RTX_5090, files=torch_files("12.8", "nvidia_nccl_cu12-2.26.2")), None),
    "5090s on NCCL 2.25.1": (pair(RTX_5090, files=torch_files("12.8", "nvidia_nccl_cu12-2.25.1")), CONFLICT),
    "5090 on CUDA 12.4": (one(RTX_5090, files=torch_files("12.4")), "install.arch_unsupported"),
    "1080 on CUDA 13": (one(GTX_1080, driver="580.65.06", files=torch_files("13.0")), "install.arch_unsupported"),
    "1080 on PyTorch 2.8's default wheel": (
        one(GTX_1080, files=torch_files("12.8", torch="2.8.0+cu128")),
        "install.arch_unsupported",
    ),
    "1080 on its wheel for CUDA 12.6": (one(GTX_1080, files=torch_files("12.6", torch="2.8.0+cu126")), None),
    "V100 on that default wheel": (one("Tesla V100-PCIE-32GB", files=torch_files("12.8", torch="2.8.0+cu128")), None),
    "4090 on CUDA 11.3": (one(RTX_4090, files=torch_files("11.3")), None),
    "CUDA 13 on 570": (one(files=torch_files("13.0")), MISMATCH),
    "CUDA 12.8 on 535": (one(driver="535.54.03", files=torch_files("12.8")), None),
    "a toolkit too new": (
        one(driver="470.82.01", files={"usr/local/cuda/version.json": '{"cuda": {"version" : "12.2.0"}}'}),
        MISMATCH,
    ),
    "a card newer than the driver": (one(RTX_5090, driver="550.54.14"), MISMATCH),
    "an update without a reboot": (one(files={f"{LIB}/libnvidia-ml.so.570.124.04": ""}), MISMATCH),
    "a leftover library": (
        one(
            files={f"{LIB}/libcuda.so.570.86.15": "", f"{LIB}/libcuda.so.535.54.03": ""},
            links={f"{LIB}/libcuda.so.1": "libcuda.so.570.86.15"},
        ),
        None,
    ),
    "two cuDNN wheels": (
        one(files=torch_files("12.4", "nvidia_cudnn_cu11-8.5.0.96", "nvidia_cudnn_cu12-9.1.0.70")),
        CONFLICT,
    ),
    "NCCL older than PyTorch's": (
        one(
            files=torch_files("12.4", "nvidia_nccl_cu12-2.18.1")
            | {f"{SITE}/torch-2.6.0.dist-info/METADATA": "Requires-Dist: nvidia-nccl-cu12==2.21.5; x"}
        ),
        CONFLICT,
    ),
    "Fabric Manager of another driver": (
        pair(A100, files=NVSWITCH | package("nvidia-fabricmanager-570", "570.124.06")),
        "platform.fabric_manager",
    ),
    "Fabric Manager stopped": (pair(A100, files=NVSWITCH | {"proc/2/comm": "kthreadd"}), "platform.fabric_manager"),
    "Fabric Manager running": (
        pair(A100, files=NVSWITCH | {"proc/2/comm": "kthreadd", "proc/9/comm": "nv-fabricmanage"}),
        None,
    ),
    "Fabric Manager out of sight": (pair(A100, files=NVSWITCH), None),
    "13900K before the fix": ({"cpu": cpuinfo(I9, 183, "0x129")}, HOST),
    "13900K at the fix": ({"cpu": cpuinfo(I9, 183, "0x12b")}, None),
    "13900K under WSL": ({"kernel": NEW_WSL, "cpu": cpuinfo(I9, 183, "0xffffffff", flags="hypervisor")}, None),
    "13900K as a guest": ({"cpu": cpuinfo(I9, 183, "0x1", flags="hypervisor")}, None),
    "another numbering": ({"cpu": cpuinfo("13th Gen Intel(R) Core(TM) i5-13500", 191, "0x38", stepping=2)}, None),
    "a laptop of that model": ({"cpu": cpuinfo("Intel(R) Core(TM) i9-14900HX", 183, "0x11d")}, None),
    "a Xeon of that model": ({"cpu": cpuinfo("Intel(R) Xeon(R) E-2488", 183, "0x11d")}, None),
    "an old BIOS": ({"files": {"sys/class/dmi/id/bios_date": "03/14/2017"}}, None),
    "an uncorrected memory error": ({"files": {f"{EDAC}/ue_count": "1", f"{EDAC}/ce_count": "0"}}, HOST),
    "many corrected memory errors": ({"files": {f"{EDAC}/ce_count": "5210"}}, HOST),
    "two corrected memory errors": ({"files": {f"{EDAC}/ce_count": "2"}}, None),
    "a fatal PCIe error": (one(bridge={"aer_dev_fatal": "CmpltTO 1\nTOTAL_ERR_FATAL 1\n"}), LINK),
    "a storm of PCIe retries": (one(card={"aer_dev_correctable": "BadTLP 9000\nTOTAL_ERR_COR 9000\n"}), LINK),
    "few PCIe retries": (one(card={"aer_dev_correctable": "BadTLP 60\nTOTAL_ERR_COR 60\n"}), None),
    "a card that does not answer": (one(card={"config": b"\xff" * 64}), LINK),
    "one lane of sixteen": (one(card={"current_link_width": "1", "max_link_width": "16"}), LINK),
    "eight lanes of sixteen": (one(card={"current_link_width": "8", "max_link_width": "16"}), None),
    "a slot of four lanes": (
        one(card={"current_link_width": "4", "max_link_width": "16"}, bridge={"max_link_width": "4"}),
        None,
    ),
    "Docker's /dev/shm": (
        {"files": {"proc/mounts": "shm /dev/shm tmpfs rw,size=65536k 0 0\n"}},
        "resource.shared_memory",
    ),
    "Docker's /dev/shm in mountinfo": (
        {"files": {"proc/1/mountinfo": "601 598 0:52 / /dev/shm rw,nosuid - tmpfs shm rw,size=65536k\n"}},
        "resource.shared_memory",
    ),
    "an unlimited /dev/shm": ({"files": {"proc/mounts": "tmpfs /dev/shm tmpfs rw,size=0k 0 0\n"}}, None),
    "a large /dev/shm": ({"files": {"proc/mounts": "shm /dev/shm tmpfs rw,size=8g,inode64 0 0\n"}}, None),
    "little locked memory with RDMA": ({"files": RDMA | limit("locked memory", 65536)}, "resource.limits"),
    "little locked memory with RDMA off": (conf("NCCL_IB_DISABLE=1", **RDMA, **limit("locked memory", 65536)), None),
    "little locked memory without": ({"files": limit("locked memory", 65536)}, None),
    "the usual open files": ({"files": limit("open files", 1024)}, None),
    "few open files": ({"files": limit("open files", 256)}, "resource.limits"),
}


@pytest.mark.parametrize("name", MACHINES)
def test_only_the_fault_is_reported(name, tmp_path):
    description, cause = MACHINES[name]
    findings = examine(tmp_path, **description)
    assert causes(findings) == ({cause} if cause else set())
    for finding in findings:
        if finding.status in ("warn", "fail"):
            assert finding.evidence
            assert finding.remedy
            assert finding.check in RELEVANCE


def test_acs_that_the_kernel_withholds_is_unknown_not_off(tmp_path):
    finding = only(examine(tmp_path, **pair(bridge={"config": bridge_config(0x1D)[:64]})), "p2p.acs")
    assert finding.status == "unknown"
    assert "root" in finding.remedy


def test_a_login_setting_is_cited_by_its_line(tmp_path):
    files = {"etc/environment": 'PATH="/bin"\nNCCL_P2P_DISABLE="1"\n'}
    assert "NCCL_P2P_DISABLE=1 from /etc/environment:2" in only(examine(tmp_path, files=files), "nccl.settings").summary


def test_the_acs_remedy_names_only_the_bridges_between_the_gpus(tmp_path):
    shared = {"sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/config": bridge_config(0x1D)}
    remedy = only(examine(tmp_path, **pair(bridge={"config": bridge_config(0x1D)}, files=shared)), "p2p.acs").remedy
    assert "setpci -s 0000:12:00.0" in remedy
    assert "setpci -s 0000:12:01.0" in remedy
    assert "0000:11:00.0" not in remedy


@pytest.mark.parametrize(("release", "expected"), [("9.0.0", {CONFLICT}), ("9.1.0", set()), ("8.9.7", set())])
def test_a_cudnn_on_the_library_path_clashes_when_it_would_be_loaded_and_is_older(tmp_path, release, expected):
    files = torch_files("12.4", "nvidia_cudnn_cu12-9.1.0.70") | {f"srv/cudnn/libcudnn.so.{release}": ""}
    assert causes(examine(tmp_path, {"LD_LIBRARY_PATH": "/srv/cudnn"}, **one(files=files))) == expected


def test_a_build_lock_is_stale_only_once_it_is_old(tmp_path):
    lock = "home/kim's/.cache/torch_extensions/py311_cu121/fused_adam/lock"
    assert causes(examine(tmp_path, files={lock: ""})) == set()
    os.utime(tmp_path / lock, (time.time() - 86400,) * 2)
    finding = only(judge(take_snapshot(root=tmp_path)), "build_locks")
    assert finding.status == "warn"
    assert finding.remedy.startswith("Run `rm '/home/kim'\"'\"'s/.cache/")


def test_a_described_machine_can_stand_in_for_the_live_one(tmp_path, monkeypatch):
    monkeypatch.setenv("STALLWART_MACHINE_ROOT", str(lay_out(tmp_path, **conf("NCCL_P2P_DISABLE=1"))))
    assert causes(judge(take_snapshot(environment={}))) == set()
    assert causes(judge(take_snapshot(environment={"NCCL_SHM_DISABLE": "1"}))) == {NCCL}
