"""Runs every rule over a snapshot."""

from stallwart.diagnose.knowledge import Knowledge
from stallwart.diagnose.machine.active_checks import check_trials
from stallwart.diagnose.machine.driver import check_driver
from stallwart.diagnose.machine.gpu_health import check_gpus
from stallwart.diagnose.machine.host import check_host, check_wsl, suspect_the_bios
from stallwart.diagnose.machine.kernel import check_kernel_log
from stallwart.diagnose.machine.links import check_links
from stallwart.diagnose.machine.nccl import check_nccl
from stallwart.diagnose.machine.p2p import check_p2p
from stallwart.diagnose.machine.resources import check_resources
from stallwart.diagnose.machine.software import check_software
from stallwart.evidence.machine import Machine
from stallwart.findings import Check, Finding

_RULES = (
    check_wsl,
    check_driver,
    check_software,
    check_gpus,
    check_links,
    check_p2p,
    check_nccl,
    check_host,
    check_resources,
)


def judge_machine(machine: Machine, knowledge: Knowledge) -> list[Finding]:
    findings = [finding for rule in _RULES for finding in rule(machine)]
    findings += [*check_kernel_log(machine, knowledge), *check_trials(machine, knowledge)]
    suspect_the_bios(findings)
    findings += [
        Check("snapshot").unknown(f"Reading {part} failed: {reason}.", "Look for a stalled file system, or a sandbox.")
        for part, reason in machine.unfinished.items()
    ]
    return findings
