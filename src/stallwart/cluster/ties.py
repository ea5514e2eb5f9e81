"""Says whether this node's processes depend on any elsewhere. Tasks that merely share a folder are left apart."""

from stallwart.cluster.messages import TiesKind
from stallwart.diagnose.job.failures import peers_of
from stallwart.diagnose.job.standstill import Standstill
from stallwart.evidence.job import Look
from stallwart.scheduler.placement import Placement


class Ties:
    def __init__(self, placement: Placement) -> None:
        self.kind: TiesKind = "coupled" if placement.distributed else "unknown"
        self.ranks: list[int] = []
        self.world_size: int | None = None
        self.has_group = False
        self._placement = placement
        self._lacked_ranks = False

    def update(self, look: Look, standstill: Standstill | None, *, has_group: bool) -> None:
        ranks = [process for process in look.processes if process.rank is not None and not process.ending]
        if not (ranks or self.ranks):  # they were gone before anyone looked
            ranks = [process for process in look.processes if process.rank is not None]
        waits = [each.wait.kind == "joining" for each in standstill.activities.values()] if standstill else []
        is_joining = any(waits) or bool(standstill and standstill.at_rendezvous)
        trains_alone = not has_group and any(process.steps for process in look.processes)
        self.has_group = has_group
        if not ranks:
            self.kind = "coupled" if is_joining else self.kind
            return
        newest = max(ranks, key=lambda process: process.started_at)
        everyone = {process.rank for process in (newest, *peers_of(newest, look)) if process.rank is not None}
        self.ranks, self.world_size = sorted(everyone), newest.world_size
        lacks_ranks = len(everyone) < (newest.world_size or 0)
        if (newest.world_size and not lacks_ranks) or (trains_alone and not self._placement.waits_for_all):
            self.kind = "independent"
        elif lacks_ranks and self._lacked_ranks and (has_group or is_joining or newest.world):
            self.kind = "coupled"  # twice in a row, as a launcher takes a moment to start its ranks
        self._lacked_ranks = lacks_ranks
