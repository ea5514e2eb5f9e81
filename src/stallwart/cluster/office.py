"""The leader's means: its bulletin, its questions and its orders. Whoever takes over starts from the same ones."""

import logging
import time
from collections.abc import Mapping
from typing import TypeVar

from stallwart.cluster.board import Board
from stallwart.cluster.messages import (
    Bulletin,
    Dossier,
    Judge,
    Order,
    Scope,
    Verdict,
    ends_the_run,
    orders_of_the_attempt,
)
from stallwart.cluster.roll import Member
from stallwart.diagnosis import Incident

Kind = TypeVar("Kind")
_log = logging.getLogger(__name__)


class Office:
    def __init__(self, board: Board, bulletin: Bulletin, past: list[Order], environment: Mapping[str, str]) -> None:
        self.bulletin = bulletin
        self._board, self._environment = board, environment
        self._orders: list[tuple[Order, float]] = []
        """Those of this attempt, and when they were given."""
        self._asked_at: float | None = None
        self._pronounced = 0
        self._ended_at: float | None = None
        for order in past:
            self._note(order)

    @property
    def _job(self) -> str:
        assert self.bulletin.job
        return self.bulletin.job

    def last(self, kind: type[Kind]) -> Kind | None:
        return next((order for order, _ in reversed(self._orders) if isinstance(order, kind)), None)

    def age_of(self, order: Order) -> float:
        return next(time.monotonic() - at for each, at in self._orders if each is order)

    def order(self, order: Order) -> None:
        number = self.bulletin.orders + 1
        # A leader before us may have given an order that it did not live to announce. That one stands.
        given = order if self._board.give_order(self._job, number, order) else self._board.order(self._job, number)
        if given:
            _log.debug("order %d to all nodes: %s", number, given)
            self.bulletin.orders, self._asked_at = number, None
            self._note(given)

    @property
    def seconds_since_the_end(self) -> float:
        return time.monotonic() - self._ended_at if self._ended_at else 0

    def _note(self, order: Order) -> None:
        self._ended_at = time.monotonic() if ends_the_run(order) else None
        self._orders = orders_of_the_attempt(self._orders, order, (order, time.monotonic()))

    @property
    def is_asking(self) -> bool:
        return self._asked_at is not None

    def has_answers(self, members: list[Member], patience: float) -> bool:
        """Ask everyone for a fresh look, and say whether those are in. No cache can make an answer out of date."""
        if self._asked_at is None:
            self.bulletin.ask, self._asked_at = self.bulletin.ask + 1, time.monotonic()
        return not self.awaits_answers(members, patience)

    def awaits_answers(self, members: list[Member], patience: float) -> bool:
        late = [member for member in members if member.present and member.status.answered < self.bulletin.ask]
        if self._asked_at is None or not late:
            return False
        return time.monotonic() - self._asked_at < patience + 2 * max(member.pulse.interval for member in late)

    def drop_question(self) -> None:
        self._asked_at = None

    def ask_for_verdict(self, order: Judge, dossier: Dossier) -> None:
        assert order.speaker
        unspoken = self.awaits_verdict
        order.verdict = unspoken.verdict if unspoken else self.bulletin.orders + 1
        self._board.hand_over(self._job, order.verdict, order.speaker, dossier)
        self.order(order)

    def adopt(self, host: str, incident: Incident, stop: Scope) -> None:
        number = self.bulletin.orders + 1
        self._board.pronounce(self._job, number, Verdict(host=host, incident=incident))
        self.order(Judge(verdict=number, stop=stop))

    @property
    def awaits_verdict(self) -> Judge | None:
        order = next((each for each, _ in reversed(self._orders) if isinstance(each, Judge) and each.speaker), None)
        if order and order.verdict > self._pronounced and self._board.verdict(self._job, order.verdict):
            self._pronounced = order.verdict
        return order if order and order.verdict > self._pronounced else None

    def why_ending(self, *, warned: bool) -> str | None:
        """Only the leader asks Slurm, which thousands of nodes must not do at once."""
        if "SLURM_JOB_ID" not in self._environment:
            return None
        from stallwart.scheduler.slurm import why_ending

        return why_ending(self._environment, warned=warned)
