"""One supervisor's term as the leader: it reads every summary, so that the others need read only its bulletin."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from stallwart.cluster.board import Board, new_job_id
from stallwart.cluster.messages import Bulletin, Order
from stallwart.cluster.office import Office
from stallwart.cluster.pulse import interval_for
from stallwart.cluster.roll import Member, Roll
from stallwart.scheduler.placement import Placement
from stallwart.watch.followers import Run

if TYPE_CHECKING:
    from stallwart.cluster.chair import Chair

_LEAVING_SECONDS = 15.0


class Leadership:
    def __init__(
        self,
        board: Board,
        term: int,
        bulletin: Bulletin,
        forerunner: Bulletin | None,
        past: list[Order],
        silent_for: float,
    ) -> None:
        self.term, self.bulletin = term, bulletin
        self.has_had_company = False
        self._board, self._forerunner, self._past = board, forerunner, past
        self._roll = Roll(board, {forerunner.leader: silent_for} if forerunner else None)
        self._office: Office | None = None
        self._chair: Chair | None = None
        self._began = time.monotonic()

    def beat(self, elapsed: float, run: Run, placement: Placement, say: Callable[[str], None]) -> None:
        bulletin = self.bulletin
        self._roll.call(elapsed)
        since_the_end = self._office.seconds_since_the_end if self._office else 0
        stays = self._roll.is_running(bulletin.leader)
        if since_the_end and stays and (since_the_end > _LEAVING_SECONDS or not self._roll.anyone_is_leaving):
            # A command that merely shares the folder leads, and has outlasted the job. The next one starts afresh.
            self._roll.strike_the_absent()
            self._office, self._chair, self._past, bulletin.job = None, None, [], new_job_id()
        bulletin.job = bulletin.job or self._find_job()
        members = self._roll.members(bulletin.job) if bulletin.job else []
        self.has_had_company |= any(member.name != bulletin.leader for member in members)
        coupled = [member for member in members if member.status.ties == "coupled"]
        ranks = {rank for member in coupled for rank in member.status.ranks}
        bulletin.complete = len(ranks) >= max((member.status.world_size or 1 for member in coupled), default=1)
        members = coupled if bulletin.complete else members
        bulletin.members = max(1, len(members))
        bulletin.coupled = bool(coupled)
        bulletin.urgent = bulletin.job is None
        is_over = self._office is not None and self._office.seconds_since_the_end > 0
        if bulletin.coupled and not is_over and any(member.present for member in members):
            bulletin.urgent = self._preside(members, run, placement, say)

    def resign(self, *, run_is_over: bool) -> None:
        self.bulletin.resigned, self.bulletin.closed = True, run_is_over
        if run_is_over:
            self._roll.strike_the_absent()
        self._board.post(self.term, self.bulletin)

    def _preside(self, members: list[Member], run: Run, placement: Placement, say: Callable[[str], None]) -> bool:
        if self._chair is None:
            from stallwart.cluster.chair import Chair

            self._office = Office(self._board, self.bulletin, self._past, run.environment)
            self._chair = Chair(self._office, run, placement, say)
        return self._chair.preside(members)

    def _find_job(self) -> str | None:
        """A newcomer that finds an old bulletin must listen for a while: the rest of that run may be alive."""
        old = self._forerunner
        if job := self._roll.living_job():
            if old and old.job == job:
                self.bulletin.orders, self.bulletin.ask = old.orders, old.ask
            return job
        if (
            old
            and old.job
            and not old.closed
            and time.monotonic() - self._began < 1 + interval_for("healthy", old.members)
        ):
            return None
        self._board.clear_earlier_runs()
        return new_job_id()
