import ctypes

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.diagnose.machine.nccl_settings import integer, matching, resolve
from stallwart.evidence.machine import Interface, NcclFile, PythonInstall, blank_machine
from stallwart.machine.nccl_files import nccl_lines
from stallwart.machine.snapshot import take_snapshot
from tests.doctor.described import BOTH_OFF, causes, examine, judge, lay_out, only, torch_files


@given(st.text(' \t+-0189xXaf"#', max_size=10))
def test_numbers_are_read_as_the_c_library_reads_them(text):
    strtoll = ctypes.CDLL(None).strtoll
    strtoll.restype = ctypes.c_longlong
    assert integer(text) == strtoll(text.encode(), None, 0)


@given(*[st.lists(st.sampled_from(["", "0", "1", "a=b"]), max_size=size) for size in (1, 3, 3)])
def test_the_first_assignment_wins_from_environment_to_user_to_system(environment, user, system):
    machine = blank_machine("live")
    machine.environment = dict(zip(["NCCL_X"], environment, strict=False))
    machine.nccl_files = [
        NcclFile(path=role, role=role, lines=nccl_lines("".join(f"NCCL_X={value}\n" for value in values)))
        for role, values in (("system", system), ("user", user))
    ]
    assert resolve(machine)[0].value("NCCL_X") == next(iter(environment + user + system), None)


@given(
    st.lists(
        st.text("NCL_P2DISABE=1 #\"'\r\x00export", max_size=24).flatmap(
            lambda text: st.sampled_from([text, f"NCCL_{text}", f"{text}NCCL_P2P_DISABLE"])
        )
    )
)
def test_any_file_can_be_judged(lines):
    machine = blank_machine("root")
    machine.nccl_files = [NcclFile(path="nccl.conf", role="system", lines=nccl_lines("\n".join(lines)))]
    assert causes(judge(machine)) <= {"config.nccl"}


def test_an_ignored_line_is_repaired_unless_repairing_it_does_harm(tmp_path):
    def remedy(name, text):
        return only(examine(tmp_path / name, files={"etc/nccl.conf": text}), "nccl.ineffective").remedy

    assert "`NCCL_IB_DISABLE=1`" in remedy("unrelated", f"{BOTH_OFF}export NCCL_IB_DISABLE = true")
    assert remedy("harmful", "NCCL_P2P_DISABLE=1\nexport NCCL_SHM_DISABLE=1").startswith("Delete")


def test_each_setting_is_shown_with_its_origin(tmp_path):
    files = {"etc/nccl.conf": "# site\nNCCL_IB_TIMEOUT=22\nNCCL_DEBUG=WARN", "home/kim/.nccl.conf": "NCCL_DEBUG=INFO"}
    findings = examine(tmp_path, {"NCCL_P2P_LEVEL": "NVL"}, files=files)
    assert only(findings, "nccl.settings").details == {
        "NCCL_P2P_LEVEL": {"value": "NVL", "from": "the environment"},
        "NCCL_DEBUG": {"value": "INFO", "from": "/home/kim/.nccl.conf:1"},
        "NCCL_IB_TIMEOUT": {"value": "22", "from": "/etc/nccl.conf:2"},
    }
    assert "/etc/nccl.conf:3 loses to /home/kim/.nccl.conf:1" in only(findings, "nccl.overridden").summary


@pytest.mark.parametrize(
    ("named", "release", "expected"),
    [
        ("/srv/job.conf", "2.23.4", "named"),
        ("/srv/gone", "2.23.4", None),
        ("/srv/job.conf", "2.21.5", "home"),
        ("", "2.23.4", "home"),
    ],
)
def test_a_named_file_replaces_the_users_even_when_missing(tmp_path, named, release, expected):
    files = {"srv/job.conf": "NCCL_X=named", "home/kim/.nccl.conf": "NCCL_X=home"}
    root = lay_out(tmp_path, files=files | torch_files("12.4", f"nvidia_nccl_cu12-{release}"))
    machine = take_snapshot(root=root, environment={"NCCL_CONF_FILE": named})
    assert resolve(machine)[0].value("NCCL_X") == expected
    assert bool(causes(judge(machine))) == (bool(named) and expected != "named")


@pytest.mark.parametrize(("release", "expected"), [("2.29.7", "passwd"), ("2.30.3", "variable")])
def test_the_home_directory_depends_on_the_release(release, expected):
    machine = blank_machine("live")
    machine.pythons = [PythonInstall(path="python", packages={"nvidia-nccl-cu13": release})]
    machine.nccl_files = [
        NcclFile(path=each, role="user", lines=[(1, f"NCCL_X={each}")]) for each in ("passwd", "variable")
    ]
    assert [settings.value("NCCL_X") for settings in resolve(machine)] == [expected]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("eth", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("^eth,lo", ["docker0"]),
        ("^=eth1,lo", ["eth10", "docker0"]),
        ('"eth1"', []),
    ],
)
def test_interface_lists(choice, expected):
    assert matching(["lo", "eth1", "eth10", "docker0"], choice) == expected


@pytest.mark.parametrize(
    ("names", "chosen", "status"),
    [
        ("lo docker0 eth0 ib0", "ib0", "ok"),
        ("lo docker0 eth0", "eth0", "ok"),
        ("lo docker0", "docker0", "ok"),
        ("lo br-3f eth0", "br-3f", "info"),
    ],
)
def test_the_interface_that_nccl_would_choose(names, chosen, status):
    machine = blank_machine("live")
    machine.nccl_files, machine.interfaces = [], [Interface(name=name, usable=True) for name in names.split()]
    finding = only(judge(machine), "nccl.interface")
    assert finding.summary.startswith(f"NCCL would use {chosen}")
    assert finding.status == status


def test_the_snapshot_keeps_no_secret(tmp_path):
    environment = {
        "HF_TOKEN": "hush",
        "NCCL_PLUGIN_TOKEN": "hush",
        "NCCL_OTEL": "https://me:hush@x",
        "NCCL_DEBUG": "WARN",
    }
    files = {
        "etc/nccl.conf": f"WANDB=hush\nNCCL_API_KEY=hush\n{BOTH_OFF}",
        "etc/environment": "DATABASE=hush",
        "proc/cmdline": "ro rd.iscsi.password=hush iommu=pt",
        "var/log/syslog": "Jan  5 10:00:00 box app[7]: RuntimeError: CUDA error: out of memory hush\n",
    }
    saved = msgspec.json.encode(take_snapshot(root=lay_out(tmp_path, files=files), environment=environment))
    assert b"hush" not in saved
    assert all(kept in saved for kept in (b"NCCL_DEBUG", b"NCCL_SHM_DISABLE", b"iommu=pt"))
