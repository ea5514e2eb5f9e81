"""Restarts every node or none, with the same workarounds."""

import time

from msgspec import structs

from stallwart.cluster.messages import RestartDecision, RestartVote
from stallwart.diagnosis import Workaround
from stallwart.supervisor.monitor import JobMonitor
from stallwart.supervisor.node_monitor import NodeMonitor
from stallwart.supervisor.readiness import remove_stale_stores
from stallwart.supervisor.restart import GiveUp, Restarter
from stallwart.supervisor.workarounds import WorkaroundTrial

_OUT_OF_REACH = "the other nodes cannot be reached, and all must restart together"
_POLL_SECONDS = 0.05
_DECISION_SECONDS = 600.0
"""More than any node can spend on its pause, its GPUs and its ports."""


class ClusterRestarter(Restarter):
    def try_again(self, monitor: JobMonitor, status: int) -> bool:
        if not (isinstance(monitor, NodeMonitor) and monitor.ended_in_company):
            return super().try_again(monitor, status)
        if monitor.session.placement.merged_output and not monitor.session.has_last_word:
            monitor.job.console.muted = True
        try:
            return super().try_again(monitor, status or int(monitor.job_failed))
        finally:
            monitor.job.console.muted = False

    def _prepare(self, monitor: JobMonitor, purpose: str | None) -> None:
        if not isinstance(monitor, NodeMonitor) or not (monitor.ended_in_company or monitor.is_cut_off):
            super()._prepare(monitor, purpose)
            return
        if monitor.ending is None:
            raise GiveUp(purpose or _OUT_OF_REACH)
        if not monitor.ending.may_restart:
            raise GiveUp(purpose or "not every node was given --max-restarts")
        decision = self._agree(monitor, self._vote(monitor, purpose))
        if decision.reason:
            raise GiveUp(decision.reason)
        for own in self._report.workarounds:
            own.helped = next((each.helped for each in decision.workarounds if each.change == own.change), own.helped)
        if not (self.trials.proposed and _is_local(self.trials.proposed.workaround)):
            proposal = decision.proposal
            self.trials.proposed = (
                WorkaroundTrial(proposal, self._attempts[-1], monitor.reporter.last_case) if proposal else None
            )
        self._begin(monitor)

    def _vote(self, monitor: NodeMonitor, purpose: str | None) -> RestartVote:
        try:
            gpus = self._check(monitor, purpose)
            hopeless = self._choose_workaround(monitor)
            self._get_ready(monitor, gpus, pause=hopeless is None)
        except GiveUp as reason:
            return RestartVote(veto=str(reason))
        remove_stale_stores(self._attempts[-1], all_nodes_ended=True)
        proposal = self.trials.proposed.workaround if self.trials.proposed else None
        return RestartVote(
            hopeless=hopeless,
            workarounds=[each for each in self._report.workarounds if not _is_local(each)],
            proposal=None if proposal is None or _is_local(proposal) else proposal,
            replaces_gpu=proposal is not None and _is_local(proposal),
        )

    def _agree(self, monitor: NodeMonitor, vote: RestartVote) -> RestartDecision:
        client, end = monitor.client, time.monotonic() + _DECISION_SECONDS
        client.update(lambda status: structs.replace(status, vote=vote))
        while time.monotonic() < end and not client.problem:
            while client.inbox:
                if isinstance(command := (delivery := client.inbox.popleft()).command, RestartDecision):
                    monitor.session.obeyed = delivery.number
                    return command
            self._pause(_POLL_SECONDS)
        return RestartDecision(reason=_OUT_OF_REACH)


def _is_local(workaround: Workaround) -> bool:
    return "CUDA_VISIBLE_DEVICES" in workaround.change
