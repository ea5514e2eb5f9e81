"""Restarts every node or none, with the same workarounds."""

import time

from msgspec import structs

from stallwart.cluster.messages import Decision, Vote
from stallwart.cluster.node_watcher import NodeWatcher
from stallwart.diagnosis import Workaround
from stallwart.recover.readiness import remove_stale_stores
from stallwart.recover.recovery import GiveUp, Recovery
from stallwart.recover.trials import Trial
from stallwart.watch.watcher import Watcher

_OUT_OF_REACH = "the other nodes cannot be reached, and all must restart together"
_POLL_SECONDS = 0.05
_DECISION_SECONDS = 600.0
"""More than any node can spend on its pause, its GPUs and its ports."""


class JointRecovery(Recovery):
    def try_again(self, watcher: Watcher, status: int) -> bool:
        if not (isinstance(watcher, NodeWatcher) and watcher.ended_in_company):
            return super().try_again(watcher, status)
        if watcher.membership.placement.merged_output and not watcher.membership.has_last_word:
            watcher.job.voice.muted = True
        try:
            return super().try_again(watcher, status or int(watcher.job_failed))
        finally:
            watcher.job.voice.muted = False

    def _prepare(self, watcher: Watcher, purpose: str | None) -> None:
        if not isinstance(watcher, NodeWatcher) or not (watcher.ended_in_company or watcher.is_cut_off):
            super()._prepare(watcher, purpose)
            return
        if watcher.ending is None:
            raise GiveUp(purpose or _OUT_OF_REACH)
        if not watcher.ending.may_restart:
            raise GiveUp(purpose or "not every node was given --max-restarts")
        decision = self._agree(watcher, self._vote(watcher, purpose))
        if decision.reason:
            raise GiveUp(decision.reason)
        for own in self._report.workarounds:
            own.helped = next((each.helped for each in decision.workarounds if each.change == own.change), own.helped)
        if not (self.trials.proposed and _is_local(self.trials.proposed.workaround)):
            proposal = decision.proposal
            self.trials.proposed = Trial(proposal, self._attempts[-1], watcher.scribe.last_case) if proposal else None
        self._begin(watcher)

    def _vote(self, watcher: NodeWatcher, purpose: str | None) -> Vote:
        try:
            gpus = self._check(watcher, purpose)
            hopeless = self._choose_workaround(watcher)
            self._get_ready(watcher, gpus, pause=hopeless is None)
        except GiveUp as reason:
            return Vote(veto=str(reason))
        remove_stale_stores(self._attempts[-1], all_nodes_ended=True)
        proposal = self.trials.proposed.workaround if self.trials.proposed else None
        return Vote(
            hopeless=hopeless,
            workarounds=[each for each in self._report.workarounds if not _is_local(each)],
            proposal=None if proposal is None or _is_local(proposal) else proposal,
            replaces_gpu=proposal is not None and _is_local(proposal),
        )

    def _agree(self, watcher: NodeWatcher, vote: Vote) -> Decision:
        link, end = watcher.link, time.monotonic() + _DECISION_SECONDS
        link.update(lambda status: structs.replace(status, vote=vote))
        while time.monotonic() < end and not link.problem:
            while link.inbox:
                if isinstance(order := (delivery := link.inbox.popleft()).order, Decision):
                    watcher.membership.obeyed = delivery.number
                    return order
            self._pause(_POLL_SECONDS)
        return Decision(reason=_OUT_OF_REACH)


def _is_local(workaround: Workaround) -> bool:
    return "CUDA_VISIBLE_DEVICES" in workaround.change
