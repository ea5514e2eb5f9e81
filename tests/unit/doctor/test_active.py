"""Which active checks run and what they conclude, against scripted results."""

import io
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwart.doctor.active import rounds, run_trials
from stallwart.doctor.children import CheckResult
from stallwart.errors import UserError
from stallwart.evidence.machine import Gpu, GpuUser, NcclFile, blank_machine
from stallwart.terminal.console import make_console
from stallwart.terminal.doctor import show_pairs
from tests.doctor.described import A6000, judge, only

HANG = CheckResult(outcome="hung", detail="no end within 30 s")


def server(count=4):
    machine = blank_machine("live")
    machine.gpus = [Gpu(index=index, uuid=f"GPU-card{index}", name=A6000, users=[]) for index in range(count)]
    return machine


def try_out(machine, fault=lambda task: None, visible=None, chosen=None, force=False):
    """Return the findings and the tasks. `fault` gives a task's result, or None for a pass."""
    tasks = []

    def answer(task):
        if task.kind == "devices":
            return CheckResult(outcome="ok", uuids=[f"card{index}" for index in visible or range(len(machine.gpus))])
        tasks.append(task)
        return fault(task) or CheckResult(outcome="ok", gigabytes_per_second=5 if without_p2p(task) else 20)

    machine.trials = run_trials(
        machine, lambda batch: list(map(answer, batch)), chosen=chosen, force=force, announce=len
    )
    return judge(machine), tasks


def without_p2p(task):
    return task.through_host or task.settings.get("NCCL_P2P_DISABLE") == "1"


def failures(findings):
    return {finding.check: finding for finding in findings if finding.status == "fail"}


@given(st.sets(st.integers(0, 20), max_size=17))
def test_rounds_hold_every_pair_once_and_no_gpu_twice(gpus):
    schedule = list(rounds(sorted(gpus)))
    assert sorted(tuple(pair) for pairs in schedule for pair in pairs) == list(itertools.combinations(sorted(gpus), 2))
    assert all(len({*itertools.chain(*pairs)}) == 2 * len(pairs) for pairs in schedule)
    assert len(schedule) <= len(gpus)


def test_a_healthy_machine_is_tested_on_each_pair_and_on_all():
    findings, tasks = try_out(server())
    assert not failures(findings)
    counts = {kind: len(list(group)) for kind, group in itertools.groupby(task.kind for task in tasks)}
    assert counts == {"compute": 4, "peer_copy": 6, "all_reduce": 7, "all_reduce_one_process": 7}


def test_a_broken_pair_is_named_with_its_cure_and_the_cost():
    machine = server()
    findings, _ = try_out(machine, lambda task: HANG if {1, 3} <= {*task.ordinals} and not without_p2p(task) else None)
    assert {finding.cause for finding in failures(findings).values()} == {"platform.p2p"}
    finding = failures(findings)["active.all_reduce"]
    assert finding.details["gpus"] == [[1, 3], [0, 1, 2, 3]]
    assert "5.0 GB/s, 75% less than the 20.0 GB/s" in finding.why
    show_pairs(make_console(output := io.StringIO()), machine)
    assert ["1", "20.0", "-", "20.0", "HANG*"] in [line.split() for line in output.getvalue().splitlines()]


def test_a_hang_that_needs_all_four_gpus_is_found():
    findings, _ = try_out(server(), lambda task: HANG if len(task.ordinals) == 4 and not without_p2p(task) else None)
    assert failures(findings)["active.all_reduce_one_process"].details["gpus"] == [[0, 1, 2, 3]]


def test_a_known_cure_saves_the_other_retries():
    _, tasks = try_out(server(8), lambda task: HANG if len(task.ordinals) > 1 and not without_p2p(task) else None)
    assert sum("NCCL_SHM_DISABLE" in task.settings for task in tasks) == 4  # only the first round's


def test_a_hang_from_the_system_file_is_cured_by_overriding_it():
    machine = server(2)
    machine.nccl_files = [
        NcclFile(path="/etc/nccl.conf", role="system", lines=[(1, "NCCL_SHM_DISABLE=1"), (2, "NCCL_P2P_DISABLE=1")])
    ]

    def fault(task):
        return HANG if task.kind == "all_reduce_one_process" and task.settings.get("NCCL_SHM_DISABLE") != "0" else None

    (finding,) = failures(try_out(machine, fault)[0]).values()
    assert (finding.check, finding.cause) == ("active.all_reduce_one_process", "config.nccl")
    assert "NCCL_P2P_DISABLE (line 2) from /etc/nccl.conf" in finding.remedy


def test_where_p2p_is_off_for_good_reason_only_shared_memory_is_turned_on():
    machine = server(2)
    machine.nccl_files = [
        NcclFile(path="/etc/nccl.conf", role="system", lines=[(1, "NCCL_SHM_DISABLE=1"), (2, "NCCL_P2P_DISABLE=1")])
    ]

    def fault(task):
        sound = task.settings.get("NCCL_SHM_DISABLE") == "0" and "NCCL_P2P_DISABLE" not in task.settings
        return HANG if task.kind == "all_reduce" and not sound else None

    (finding,) = failures(try_out(machine, fault)[0]).values()
    assert finding.cause == "config.nccl"
    assert finding.remedy.startswith("Delete NCCL_SHM_DISABLE (line 1) from /etc/nccl.conf.")


def test_a_failure_that_nothing_cures_blames_no_setting():
    findings, _ = try_out(server(2), lambda task: HANG if task.kind == "all_reduce" else None)
    finding = failures(findings)["active.all_reduce"]
    assert (finding.cause, finding.details["cure"]) == (None, None)


def test_a_failure_that_any_retry_escapes_is_not_called_cured():
    def first_try_only(task):
        return HANG if task.kind == "all_reduce" and not any("DISABLE" in name for name in task.settings) else None

    finding = failures(try_out(server(2), first_try_only)[0])["active.all_reduce"]
    assert finding.cause is None
    assert "comes and goes" in finding.summary


def test_a_gpu_that_computes_wrongly_is_kept_out_of_the_pairs():
    findings, tasks = try_out(server(3), lambda task: CheckResult(outcome="wrong") if 2 in task.ordinals else None)
    assert {check: finding.cause for check, finding in failures(findings).items()} == {"active.compute": "hardware.gpu"}
    assert sum(2 in task.ordinals for task in tasks) == 1


def test_a_build_without_kernels_is_not_taken_for_bad_hardware():
    error = CheckResult(
        outcome="error", detail="RuntimeError: CUDA error: no kernel image is available for execution on the device"
    )
    assert failures(try_out(server(1), lambda _: error)[0])["active.compute"].cause == "install.arch_unsupported"


def test_nothing_more_runs_beside_a_test_that_cannot_be_killed():
    stuck = CheckResult(outcome="hung", detail="no end", unkillable=True)
    _, tasks = try_out(server(2), lambda task: stuck if task.kind == "peer_copy" else None)
    assert [task.kind for task in tasks] == ["compute", "compute", "peer_copy"]


def test_a_busy_gpu_is_left_alone_whatever_number_cuda_gives_it():
    machine = server()
    machine.gpus[3].users = [GpuUser(pid=4242)]
    findings, tasks = try_out(machine, visible=[3, 0, 2])
    assert {ordinal for task in tasks for ordinal in task.ordinals} == {1, 2}
    assert only(findings, "active.peer_copy").details["gpus"] == [[0, 2]]
    assert any(each.status == "unknown" and "GPU 3 is in use by pid 4242" in each.summary for each in findings)
    assert any(0 in task.ordinals for task in try_out(machine, visible=[3, 0, 2], force=True)[1])


def test_a_gpu_that_pytorch_does_not_see_cannot_be_chosen():
    with pytest.raises(UserError, match="does not see GPU 1"):
        try_out(server(), visible=[0, 2], chosen=[0, 1])
