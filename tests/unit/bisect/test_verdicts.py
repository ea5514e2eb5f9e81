"""Whole searches, with a function in place of each trial."""

import io
import itertools

import pytest

from stallwart.bisect.program import show_report
from stallwart.bisect.records import Reach, TrialFailure
from stallwart.bisect.runner import TrialResult
from stallwart.evidence.machine import NcclFile, blank_machine
from stallwart.terminal.console import make_console

EVERYTHING = ["loaded", "no-cudnn", "no-pinning", "no-workers"]


def passes(steps=100, notes=EVERYTHING, **fields):
    return TrialResult(began_at=0, seconds=1, exit_status=0, reach=Reach(steps=steps), probe_notes=notes, **fields)


def fails(symptom="hang", location=None, causes=None, notes=EVERYTHING, headline="It failed", **fields):
    failure = TrialFailure(symptom=symptom, headline=headline, location=location, causes=causes or {})
    return TrialResult(
        began_at=0, seconds=1, exit_status=1, failure=failure, reach=Reach(steps=30), probe_notes=notes, **fields
    )


def cured_by(*names, **failure):
    return lambda switch: passes() if switch and switch.name in names else fails(**failure)


def statuses(report):
    return {switch.name: switch.status for switch in report.switches}


def test_of_several_cures_the_narrowest_is_named_although_a_broader_one_came_first(search):
    report = search(cured_by("blocking", "no-cudnn", symptom="cuda_fault"))
    assert report.trials[2].switch == "blocking"
    assert report.verdict.change == "torch.backends.cudnn.enabled=False"
    assert report.verdict.also_passed == ["CUDA_LAUNCH_BLOCKING=1"]


def test_the_diagnosis_decides_the_order_and_the_cause(search):
    report = search(cured_by("no-workers", symptom="killed", causes={"resource.host_memory": "confirmed"}))
    assert report.trials[2].switch == "no-workers"
    assert report.verdict.cause == "resource.host_memory"
    assert "Ask for more memory" in report.verdict.fix


def test_a_workaround_of_the_knowledge_base_is_tried_when_the_diagnosis_names_its_cause(search):
    job = cured_by("resource.gpu_memory", symptom="out_of_memory", causes={"resource.gpu_memory": "likely"})
    assert search(job).verdict.change == "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


def test_the_one_harmful_line_of_nccl_conf_is_named(search):
    machine = blank_machine("root")
    lines = [(1, "NCCL_SHM_DISABLE=1"), (2, "NCCL_P2P_DISABLE=1")]
    machine.nccl_files = [NcclFile(path="/etc/nccl.conf", role="system", lines=lines)]
    report = search(
        lambda switch: passes() if switch and switch.variables.get("NCCL_SHM_DISABLE") == "0" else fails(),
        machine=machine,
    )
    assert (report.verdict.change, report.verdict.cause) == ("NCCL_SHM_DISABLE=0", "config.nccl")
    assert report.verdict.fix == "Remove NCCL_SHM_DISABLE=1 in /etc/nccl.conf:1."
    assert statuses(report)["no-p2p"] == "skipped"


@pytest.mark.parametrize(
    ("given", "fails_on", "change", "cause"),
    [
        ("0,1,2,3", lambda gpus: "2" in gpus, "0,1,3", "hardware.gpu"),
        ("4,5", lambda gpus: "4" in gpus, "5", "hardware.gpu"),
        ("0,1", lambda gpus: len(gpus) > 1, "0", "platform.p2p"),
        ("0,1,2,3", lambda gpus: len(gpus) > 3, "1,2,3", "platform.p2p"),
    ],
)
def test_a_gpu_is_blamed_only_if_no_other_choice_of_gpus_helps(search, given, fails_on, change, cause):
    def job(switch):
        gpus = (switch.variables if switch else {}).get("CUDA_VISIBLE_DEVICES", given)
        return fails() if fails_on(gpus.split(",")) else passes()

    verdict = search(job, environment={"CUDA_VISIBLE_DEVICES": given}).verdict
    assert (verdict.change, verdict.cause) == (f"CUDA_VISIBLE_DEVICES={change}", cause)


def test_no_switch_is_a_cure_that_changes_the_failure_skips_the_work_crawls_or_is_not_applied(search):
    odd = {
        "no-p2p": fails("exception"),
        "no-shm": passes(steps=3),
        "blocking": passes(cut="too_slow"),
        "no-workers": passes(notes=["loaded"]),
    }
    report = search(lambda switch: odd.get(switch and switch.name) or fails(causes={"code.deadlock": "likely"}))
    assert (report.ending, report.verdict) == ("nothing_helped", None)
    assert [statuses(report)[name] for name in odd] == ["failed_otherwise", "ended_early", "too_slow", "not_applied"]
    assert "code.deadlock" in report.notes[0]


def test_pytorch_switches_do_not_count_as_tried_without_the_probe(search):
    report = search(cured_by(notes=[]))
    skipped = [switch for switch in report.switches if switch.status == "skipped"]
    assert {switch.name for switch in skipped} == set(EVERYTHING[1:])
    assert all("python -I" in switch.reason and not switch.trials for switch in skipped)


def test_a_job_that_resumes_past_its_work_yields_no_verdict(search):
    results = itertools.chain([fails(), fails(), passes()], itertools.repeat(passes(steps=0)))
    report = search(lambda _: next(results))
    assert (report.ending, report.verdict) == ("no_work_left", None)
    assert "--reset" in report.notes[0]


@pytest.mark.parametrize(
    ("failures", "ending"), [(0, "not_reproduced"), (1, "stopped_failing"), (3, "stopped_failing")]
)
def test_a_failure_that_goes_away_by_itself_is_credited_to_nothing(search, failures, ending):
    results = itertools.chain([fails()] * failures, itertools.repeat(passes()))
    report = search(lambda _: next(results))
    assert (report.ending, report.verdict) == (ending, None)


def test_the_cost_is_measured_in_steps(search):
    report = search(lambda switch: passes(step_seconds=0.3) if switch else fails(step_seconds=0.2))
    assert report.verdict.slowdown == 1.5
    assert report.verdict.cost.startswith("The job took 1.5 times as long.")


def test_the_true_line_comes_from_blocking_launches_and_the_jobs_text_stays_text(search):
    def job(switch):
        if switch and switch.name == "no-p2p":
            return fails("exception", headline="[bold]\x1b]0;title\x07")
        return fails("cuda_fault", "a.py:7 in f" if switch and switch.name == "blocking" else "a.py:11 in g")

    report = search(job)
    assert (report.true_location, report.verdict) == ("a.py:7 in f", None)
    assert search(job, environment={"CUDA_LAUNCH_BLOCKING": "1"}).true_location == "a.py:11 in g"
    assert search(job, skip=["blocking"]).true_location is None
    show_report(make_console(output := io.StringIO()), report)
    assert "a.py:7 in f" in output.getvalue()
    assert "[bold]\\x1b" in output.getvalue()
