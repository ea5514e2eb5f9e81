"""Pasted output of other tools. The layouts are those of driver 580 and, for the narrow table, of 470."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.errors import UserError
from stallwart.evidence.machine import Machine, blank_machine
from stallwart.machine.reports import read_reports
from tests.doctor.described import BOTH_OFF, causes, judge

TABLE = """\
| NVIDIA-SMI 580.178.04             Driver Version: 580.178.04     CUDA Version: 13.0     |
|=========================================+========================+======================|
|   0  NVIDIA H200                    On  |   00000000:00:06.0 Off |                    2 |
| N/A   35C    P0             80W /  700W |      10MiB / 143771MiB |      7%      Default |
|                                         |                        |             Disabled |
"""
NARROW_TABLE = """\
|   0  NVIDIA GeForce ...  Off  | 00000000:0A:00.0  On |                  N/A |
| 30%   41C    P8    21W / 350W |    412MiB / 24265MiB |      1%      Default |
|   1  NVIDIA GeForce ...  Off  | 00000000:0B:00.0 Off |                  N/A |
|ERR!   ERR!  ERR!   ERR! / 350W |      5MiB / 24268MiB |    ERR!      Default |
"""
QUERY = """\
==============NVSMI LOG==============
Driver Version                                         : 580.178.04
GPU 00000000:00:06.0
    Product Name                                       : NVIDIA H200
    MIG Mode
        Pending                                        : Disabled
    PCI
        GPU Link Info
            PCIe Generation
                Current                                : 5
            Link Width
                Max                                    : 16x
                Current                                : 4x
    Clocks Event Reasons
        HW Slowdown                                    : Active
            HW Thermal Slowdown                        : Active
            HW Power Brake Slowdown                    : Not Active
    Clocks Event Reasons Counters
        HW Thermal Slowdown                            : 0 us
    ECC Errors
        Volatile
            SRAM Uncorrectable Parity                  : 0
            DRAM Correctable                           : 3
            DRAM Uncorrectable                         : 0
        Aggregate
            DRAM Uncorrectable                         : 9
    Remapped Rows
        Pending                                        : Yes
        Remapping Failure Occurred                     : No
"""
DMON = """\
# gpu    pwr  gtemp  mtemp     sm    mem    enc    dec    jpg    ofa   mclk   pclk
# Idx      W      C      C      %      %      %      %      %      %    MHz    MHz
    0     80     35      -     97     40      0      0      0      0   3201    345
"""
TOPOLOGY = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\x1b[0m
GPU0\t X \tNV4\tSYS\tPIX\t0-15
GPU1\tNV4\t X \tSYS\tPIX\t0-15
GPU2\tSYS\tSYS\t X \tSYS\t16-31
NIC0\tPIX\tPIX\tSYS\t X
"""
COLLECT_ENV = """\
PyTorch version: 2.1.2+cu121
CUDA used to build PyTorch: 12.1
Python platform: Linux-5.15.0-91-generic-x86_64-with-glibc2.35
GPU models and configuration:
GPU 0: NVIDIA GeForce RTX 4090
GPU 1: NVIDIA GeForce RTX 4090

Nvidia driver version: 545.29.06
Vendor ID:                          GenuineIntel
Model name:                         13th Gen Intel(R) Core(TM) i9-13900K
CPU family:                         6
Model:                              183
[pip3] nvidia-nccl-cu12==2.18.1
"""
LSPCI = """\
00:01.0 PCI bridge: Intel Corporation Sky Lake-E PCI Express Root Port A (rev 04)
\tCapabilities: [90] Express (v2) Root Port (Slot+), MSI 00
\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-
19:08.0 PCI bridge: PLX Technology, Inc. PEX 8747 (rev ca)
\tCapabilities: [68] Express (v2) Downstream Port (Slot+), MSI 00
\t\tACSCtl:\tSrcValid+ TransBlk- ReqRedir+ CmpltRedir+ UpstreamFwd+ EgressCtrl- DirectTrans-
1a:00.0 3D controller: NVIDIA Corporation GV100GL [Tesla V100 PCIe 32GB] (rev ff)
"""
SAMPLES = (TABLE, NARROW_TABLE, QUERY, DMON, TOPOLOGY, COLLECT_ENV, LSPCI, f"$ cat /etc/nccl.conf\n{BOTH_OFF}")


def read(*texts):
    return read_reports([(f"paste{position}", text) for position, text in enumerate(texts)])


def test_the_table_inside_a_log_with_windows_line_ends():
    machine = read(f"Job 17 starts\n{TABLE}step 1\n".replace("\n", "\r\n"))
    (gpu,) = machine.gpus
    assert (machine.driver, machine.driver_cuda, machine.sources["driver"].line) == ("580.178.04", "13.0", 2)
    assert (gpu.name, gpu.pci_address, gpu.ecc_uncorrected) == ("NVIDIA H200", "0000:00:06.0", 2)
    assert (gpu.temperature, gpu.utilisation, gpu.memory_used) == (35, 7, 10 << 20)


def test_the_narrow_table_shows_which_gpu_does_not_answer():
    assert [(gpu.pci_address, bool(gpu.fault)) for gpu in read(NARROW_TABLE).gpus] == [
        ("0000:0a:00.0", False),
        ("0000:0b:00.0", True),
    ]


def test_the_query_is_read_by_section():
    (gpu,) = read(QUERY).gpus
    assert (gpu.link_width, gpu.max_link_width, gpu.clock_event_reasons) == (4, 16, 0x48)
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected, gpu.remap_pending, gpu.remap_failed) == (3, 0, True, False)


def test_a_few_lines_of_the_query_suffice():
    assert causes(judge(read("".join(QUERY.splitlines(keepends=True)[-3:])))) == {"hardware.gpu_memory"}


def test_dmon_and_topology():
    machine = read(DMON, TOPOLOGY)
    assert [(each.utilisation, each.memory_utilisation, each.power_watts) for each in machine.samples] == [(97, 40, 80)]
    assert {(pair.first, pair.second): pair.nvlink for pair in machine.pairs} == {
        (0, 1): True,
        (0, 2): False,
        (1, 2): False,
    }


def test_collect_env():
    machine = read(COLLECT_ENV)
    assert (machine.kernel, machine.cpu.model, machine.pythons[0].cuda) == ("5.15.0-91-generic", 183, "12.1")
    assert machine.pythons[0].packages == {"nvidia-nccl-cu12": "2.18.1"}
    assert causes(judge(machine)) == {"platform.p2p"}


def test_lspci_blames_the_switch_and_the_card_but_not_the_root_port():
    problems = {each.cause: each for each in judge(read(LSPCI)) if each.status in ("warn", "fail")}
    assert set(problems) == {"platform.p2p", "hardware.gpu_lost"}
    assert [citation.line for citation in problems["platform.p2p"].evidence] == [6]


@pytest.mark.parametrize(
    "line",
    [
        "Linux pc 5.4.91-microsoft-standard-WSL2 #1 SMP x86_64 GNU/Linux",
        "5.4.91-microsoft-standard-WSL2",
        "Python platform: Linux-5.4.91-microsoft-standard-WSL2-x86_64-with-glibc2.29",
        "[    0.000000] Linux version 5.4.91-microsoft-standard-WSL2 (oe-user@oe-host)",
    ],
)
def test_a_kernel_release_in_its_usual_places(line):
    assert read(line).kernel == "5.4.91-microsoft-standard-WSL2"


@pytest.mark.parametrize(
    "text",
    [
        BOTH_OFF,
        'declare -x NCCL_P2P_DISABLE="1"\n+ export NCCL_SHM_DISABLE=1',
        "(ml) kim@box:~$ CUDA_VISIBLE_DEVICES=0,1 NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE='1' torchrun train.py",
        "mpirun -np 2 -x NCCL_P2P_DISABLE=1 \\\n  -x NCCL_SHM_DISABLE=1 ./train",
        "docker run --gpus all -e NCCL_P2P_DISABLE=1 --env=NCCL_SHM_DISABLE=1 image",
        f"root@box:/# cat /etc/nccl.conf\n{BOTH_OFF}root@box:/# ",
    ],
)
def test_settings_however_they_were_given(text):
    assert causes(judge(read(text))) == {"config.nccl"}


@pytest.mark.parametrize(
    "text",
    [
        'NotImplementedError: Please set `NCCL_P2P_DISABLE="1"` and `NCCL_IB_DISABLE="1"`',
        "unhandled system error (run with NCCL_DEBUG=INFO for details)",
        "# export NCCL_P2P_DISABLE=1",
        "Model name: resnet50\nGPU 0: 12.5 it/s\nLinux is required 1.2.3 (really)",
        "",
    ],
)
def test_advice_and_ordinary_output_describe_no_machine(text):
    assert read(text) is None


def test_a_file_keeps_the_parsing_of_nccl_and_a_shell_its_own():
    lines = "export NCCL_P2P_DISABLE=1\nexport NCCL_SHM_DISABLE=1\n"
    assert [causes(judge(read_reports([(name, lines)]))) for name in ("nccl.conf", "env.sh")] == [
        set(),
        {"config.nccl"},
    ]


def test_a_second_machine_shown_for_comparison_is_not_mixed_in():
    machine = read(COLLECT_ENV, TABLE)
    assert (machine.driver, machine.gpus[0].ecc_uncorrected) == ("545.29.06", None)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(('"schema":1', '"schema":2'), "format 2"), (('"root"', "7"), "damaged"), (('"root"}', ""), "damaged")],
)
def test_a_snapshot_that_cannot_be_read_says_why(damage, message):
    with pytest.raises(UserError, match=message):
        read(msgspec.json.encode(blank_machine("root")).decode().replace(*damage))


@given(
    st.lists(
        st.tuples(st.sampled_from(SAMPLES), st.integers(0, 900), st.integers(0, 900), st.text(max_size=3)), max_size=4
    )
)
def test_any_cut_of_any_report_can_be_judged_and_saved(cuts):
    machine = read(*(text[start : start + length] + noise for text, start, length, noise in cuts)) or blank_machine(
        "reports"
    )
    assert judge(msgspec.json.decode(msgspec.json.encode(machine), type=Machine)) == judge(machine)
