"""The rules for several nodes, on described machines and simulated links."""

import io
import itertools
import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from stallwart.diagnose.fleet import fleet_status, judge_fleet
from stallwart.diagnose.fleet.all_reduces import check_all_reduces
from stallwart.diagnose.fleet.links import choose_backend, most_rounds, pairs_for
from stallwart.diagnose.knowledge import built_in_knowledge
from stallwart.doctor.nodes.snapshots import describe_node, read_saved
from stallwart.errors import UserError
from stallwart.evidence.fleet import FleetNode, PairTest, Readiness, fleet_of
from stallwart.evidence.machine import blank_machine
from stallwart.machine.snapshot import take_snapshot
from stallwart.terminal.doctor import show_fleet
from tests.doctor.described import A100, lay_out, only, torch_files

STORED = Path(__file__).parents[2] / "stored" / "fleet-1.json"
PORT = "sys/class/infiniband/mlx5_1/ports/1"
USUAL = {
    "etc/nccl.conf": "NCCL_IB_TIMEOUT=22\n",
    "sys/class/net/eth0/mtu": "9000",
    "sys/class/net/eth0/speed": "100000",
    "sys/class/infiniband/mlx5_1/fw_ver": "28.39.1002",
    f"{PORT}/state": "4: ACTIVE",
    f"{PORT}/rate": "400 Gb/sec (4X NDR)",
    f"{PORT}/link_layer": "InfiniBand",
}


@pytest.fixture
def described(tmp_path, monkeypatch):
    def describe(host, files=None, environment=None, cuda="12.4", torch="2.6.0", nccl="2.21.5", **more):
        files = USUAL | torch_files(cuda, f"nvidia_nccl_cu12-{nccl}", torch=torch) | (files or {})
        root = lay_out(tmp_path / host, files=files, **{"gpus": [A100] * 2, **more})
        monkeypatch.setenv("STALLWART_MACHINE_ROOT", str(root))
        return describe_node(host, take_snapshot(environment=environment or {}, knowledge=built_in_knowledge()))

    return describe


def judge(*nodes):
    return judge_fleet(fleet_of(list(nodes)), built_in_knowledge())


def differences(findings):
    return [each for each in findings if each.check.startswith("nodes.") and each.status not in ("ok", "unknown")]


@pytest.mark.parametrize(
    ("change", "check", "words"),
    [
        ({"driver": "550.54.15"}, "driver", "550.54.15 on n2, but 570.86.15 on n[1,3]"),
        ({"kernel": "5.15.0"}, "kernel", "5.15.0 on n2"),
        ({"gpus": [A100]}, "gpus", f"1 x {A100} on n2, but 2 x"),
        ({"torch": "2.7.0"}, "pytorch", "2.7.0 on n2"),
        ({"cuda": "12.6"}, "cuda", "12.6 on n2"),
        ({"nccl": "2.27.3"}, "nccl", "2.27.3 on n2"),
        ({"environment": {"NCCL_IB_TIMEOUT": "14"}}, "nccl_settings", "14 on n2, but 22"),
        ({"environment": {"TORCH_NCCL_BLOCKING_WAIT": "1"}}, "nccl_settings", "1 on n2, but unset"),
        ({"files": {"etc/nccl.conf": "export NCCL_IB_TIMEOUT=22\n"}}, "nccl_settings", "unset on n2"),
        ({"files": {"sys/class/net/ib0/mtu": "9000"}}, "interface", "ib0 on n2, but eth0"),
        ({"files": {"sys/class/net/eth0/mtu": "1500"}}, "mtu", "1500 on n2"),
        ({"files": {"sys/class/net/eth0/speed": "2500"}}, "speed", "2.5 Gb/s on n2, but 100 Gb/s"),
        ({"files": {f"{PORT}/rate": "100 Gb/sec (1X NDR)"}}, "rdma", "100 Gb/sec (1X NDR) on n2"),
        ({"files": {"sys/class/infiniband/mlx5_1/fw_ver": "28.1"}}, "rdma_firmware", "28.1 on n2"),
    ],
)
def test_the_node_that_differs_is_named(described, change, check, words):
    (finding,) = differences(judge(described("n1"), described("n2", **change), described("n3")))
    assert (finding.check, finding.details["hosts"]) == (f"nodes.{check}", ["n2"])
    assert words in finding.summary


def test_a_port_that_is_down_is_named(described):
    findings = judge(described("n1"), described("n2", {f"{PORT}/state": "1: DOWN"}), described("n3"))
    assert [finding.check for finding in differences(findings)] == ["nodes.rdma"]
    assert only(findings, "nodes.rdma").evidence[0].text == "mlx5_1:1 is DOWN"


def test_only_effective_settings_that_must_agree_count(described):
    same = {"NCCL_IB_TIMEOUT": "22", "NCCL_DEBUG": "INFO", "NCCL_HOSTID": "x", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert differences(judge(described("n1"), described("n2", {"etc/nccl.conf": ""}, same))) == []


def test_without_a_majority_nobody_is_the_odd_one(described):
    (finding,) = differences(judge(described("n1"), described("n2", kernel="5.15.0")))
    assert (finding.details["hosts"], "no majority" in finding.summary) == ([], True)


def test_what_could_not_be_read_is_unknown_and_no_difference(described):
    blind = FleetNode(host="n3", machine=blank_machine("live"))
    blind.machine.unfinished = dict.fromkeys(["the GPUs", "Python"], "no answer")
    findings = judge(described("n1"), described("n2"), blind)
    assert differences(findings) == []
    assert [each.status for each in findings if each.check == "nodes.driver"] == ["ok", "unknown"]


def test_own_findings_are_said_once_for_their_hosts(described):
    bridge = {"sys/class/net/docker0/mtu": "9000"}
    odd = [described(host, bridge, {"NCCL_SOCKET_IFNAME": "docker0"}) for host in ("n02", "n03")]
    findings = [each for each in judge(described("n01"), *odd) if each.check == "nccl.interface"]
    assert [(each.status, each.details["hosts"]) for each in findings] == [("ok", ["n01"]), ("warn", ["n02", "n03"])]
    assert findings[1].summary.startswith("n[02-03]: NCCL would use docker0")


def simulate(count, link, rounds=7):
    """`link` gives two nodes' numbers a rate, or an outcome."""
    ready = Readiness(torch=True, gpus=8)
    fleet = fleet_of([FleetNode(host=f"n{n}", machine=blank_machine("live"), readiness=ready) for n in range(count)])
    fleet.backend = choose_backend(fleet.nodes)
    for number in range(most_rounds(fleet, rounds)):
        pairs = pairs_for(number, fleet, rounds)
        assert len({host for pair in pairs for host in pair}) == 2 * len(pairs)
        for pair in pairs:
            result = link({int(host[1:]) for host in pair})
            outcome, rate = (result, None) if isinstance(result, str) else ("ok", result)
            fleet.tests.append(PairTest(hosts=pair, round=number, outcome=outcome, gigabytes_per_second=rate))
    return fleet, [each for each in check_all_reduces(fleet) if each.status != "ok"]


def problems(findings):
    return [each for each in findings if each.status != "unknown"]


@pytest.mark.parametrize("count", [2, 3, 4, 7, 8, 13])
def test_enough_rounds_test_every_link_once_and_the_first_two_the_neighbours(count):
    fleet, findings = simulate(count, lambda _: 40, rounds=max(count, 7) if count > 8 else 7)
    tested = [sorted(int(host[1:]) for host in test.hosts) for test in fleet.tests]
    assert (sorted(map(tuple, tested)), findings) == (list(itertools.combinations(range(count), 2)), [])
    early = [pair for pair, test in zip(tested, fleet.tests, strict=True) if test.round < 2]
    assert all([n, n + 1] in early for n in range(count - 1))


faults = st.sampled_from(["hung", "error", "wrong", 4])


@given(st.integers(3, 24), st.data(), faults, st.integers(1, 7))
def test_bad_nodes_are_found_and_no_other(count, data, fault, rounds):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=max(1, count // 5)))
    rounds = max(rounds, 3 if count < 6 else 1)
    _, findings = simulate(count, lambda pair: fault if pair & bad else 40, rounds)
    assert [(each.check, each.details["hosts"]) for each in problems(findings)] == [
        ("active.bad_node", [f"n{n}"]) for n in sorted(bad)
    ]
    assert {each.status for each in problems(findings)} == {"warn" if fault == 4 else "fail"}


@given(st.integers(3, 8), st.data(), faults)
def test_a_bad_link_is_not_held_against_its_nodes(count, data, fault):
    bad = data.draw(st.sets(st.integers(0, count - 1), min_size=2, max_size=2))
    _, (finding,) = simulate(count, lambda pair: fault if pair == bad else 40)
    assert (finding.check, set(finding.details["links"][0])) == ("active.bad_link", {f"n{n}" for n in bad})
    assert len(finding.details["tests"]) == 2


def test_two_nodes_cannot_be_told_apart():
    _, (finding,) = simulate(2, lambda _: "hung")
    assert (finding.check, finding.details["hosts"]) == ("active.undecided", [])
    assert "cannot tell whether n0, n1 or the link" in finding.why


def test_when_every_pair_fails_it_stops_early_and_blames_none():
    fleet, findings = simulate(16, lambda _: "hung")
    assert ([each.check for each in findings], len(fleet.tests)) == (["active.undecided", "active.untested"], 24)


def test_a_partition_is_one_finding():
    _, (finding,) = simulate(8, lambda pair: 40 if len({n < 3 for n in pair}) == 1 else "hung")
    assert "groups: (n[0-2]), (n[3-7])" in finding.summary


@pytest.mark.parametrize(("first", "statuses"), [(4, []), ("hung", ["warn"]), ("wrong", ["fail"])])
def test_a_fault_that_does_not_return(first, statuses):
    results = iter([first])
    _, findings = simulate(4, lambda pair: next(results, 40) if pair == {0, 1} else 40)
    assert [each.status for each in findings] == statuses
    assert all("sometimes" in each.summary for each in findings)


def test_a_large_job_takes_few_rounds_and_says_what_was_left():
    fleet, (bad, untested) = simulate(512, lambda pair: "hung" if 77 in pair else 40)
    assert (bad.details["hosts"], max(test.round for test in fleet.tests)) == (["n77"], 6)
    assert untested.details["untested"] == 512 * 511 // 2 - len(fleet.tests)
    assert "--rounds 512" in untested.remedy


def test_nodes_that_cannot_be_tested_never_pass():
    nodes = [
        FleetNode(host=f"n{n}", machine=blank_machine("live"), readiness=Readiness(torch=False, reason="no torch"))
        for n in range(2)
    ]
    fleet = fleet_of(nodes)
    fleet.backend = choose_backend(nodes)
    findings = judge_fleet(fleet, built_in_knowledge())
    assert (pairs_for(0, fleet, 7), fleet_status(fleet, findings)) == ([], 3)
    assert only(findings, "active.nodes").summary == "The tests left out n[0-1]: no torch."


@pytest.mark.parametrize("width", [40, 70, 120])
def test_a_hosts_name_stays_text_and_nothing_is_wider_than_the_terminal(width, tmp_path):
    (tmp_path / "odd.json").write_text(STORED.read_text().replace("node4", "[red]\\u001b]0;x\\u0007"))
    fleet = read_saved([tmp_path / "odd.json"])
    console = Console(file=io.StringIO(), width=width, markup=False)
    show_fleet(console, fleet, judge_fleet(fleet, built_in_knowledge()))
    text = console.file.getvalue()
    assert ("\x1b" in text, "[red]" in text, "HANG" in text) == (False, True, width > 40)
    assert max(map(len, text.splitlines())) <= width


def test_a_stored_file_opens_whole_and_is_judged_again():
    fleet = read_saved([STORED])
    assert json.loads(msgspec.json.encode(fleet)) == json.loads(STORED.read_bytes())
    failures = [each for each in judge_fleet(fleet, built_in_knowledge()) if each.status == "fail"]
    assert [(each.check, each.details["hosts"]) for each in failures] == [
        ("active.bad_node", ["node4"]),
        ("active.bad_link", []),
        ("nodes.present", ["node5"]),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"\xff not JSON", "is not a file of"),
        (b'{"schema": 1, "findings": []}', "is not a file of"),
        (b'{"schema": 1, "kind": "stallwart.fleet", "nodes": 3}', "is not a file of"),
        (b'{"schema": 2, "kind": "stallwart.fleet", "nodes": 3}', "newer Stallwart"),
        (b'{"schema": 1, "kind": "stallwart.machine", "origin": "live"}', "two machines or more"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_saved([tmp_path / "x.json"])
