import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.machine.files import MOST_BYTES, Files
from stallwart.machine.pci import acs_control, is_root_port
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import BOTH_OFF, causes, examine, judge, lay_out


@pytest.mark.parametrize("target", ["{outside}/nccl.conf", "../../outside/nccl.conf", "nccl.conf"])
def test_no_link_leads_out_of_the_root(tmp_path, target):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/nccl.conf").write_text(BOTH_OFF)
    links = {"etc/nccl.conf": target.format(outside=tmp_path / "outside"), "home/kim": tmp_path / "outside"}
    (tmp_path / "outside/.nccl.conf").write_text(BOTH_OFF)
    assert causes(examine(tmp_path / "root", links=links)) == set()


def test_an_absolute_link_is_followed_inside_the_root(tmp_path):
    findings = examine(tmp_path, files={"srv/site.conf": BOTH_OFF}, links={"etc/nccl.conf": "/srv/site.conf"})
    assert causes(findings) == {"config.nccl"}


def test_a_mounted_hosts_proc_self_is_not_read(tmp_path):
    lay_out(tmp_path, files={"proc/77/limits": "Max open files  64  64  files"}, links={"proc/self": "77"})
    assert take_snapshot(root=tmp_path).open_files_limit is None


def test_pipes_and_huge_files_do_not_stall_it(tmp_path):
    lay_out(tmp_path, files={"etc/nccl.conf": BOTH_OFF, "var/log/syslog": ""})
    for path in ("proc/cmdline", "var/log/kern.log"):
        os.mkfifo(tmp_path / path)
    for path in ("etc/nccl.conf", "var/log/syslog"):
        os.truncate(tmp_path / path, 1 << 36)
    machine = take_snapshot(root=tmp_path)
    assert (machine.unfinished, causes(judge(machine))) == ({}, {"config.nccl"})
    assert len(Files(tmp_path).data("/etc/nccl.conf")) == MOST_BYTES


@given(st.binary(max_size=64), st.integers(0, 70))
def test_any_configuration_space_can_be_read(pattern, repeats):
    config = pattern * repeats
    assert is_root_port(config) in (None, True, False)
    assert (acs_control(config) is None) >= (len(config) <= 256)


@given(st.binary(max_size=40) | st.sampled_from([b"-1", b"9" * 5000, b"0x", b"99/99/9999", b"\xb2", b"microsoft"]))
def test_garbage_in_every_file_is_survived(tmp_path_factory, garbage):
    root = tmp_path_factory.getbasetemp() / "garbage"
    if not root.exists():
        names = ("sys/class/dmi/id/bios_date", "sys/devices/system/edac/mc/mc0/ce_count", "proc/uptime", "proc/mounts")
        lay_out(root, gpus=["a", "b"], iommu="", card={"current_link_width": ""}, files=dict.fromkeys(names, ""))
    for path in root.rglob("*"):
        if path.is_file() and path.name not in ("vendor", "class"):
            path.write_bytes(garbage)
    assert not take_snapshot(root=root).unfinished
    assert "fail" not in {finding.status for finding in judge(take_snapshot(root=root))}
