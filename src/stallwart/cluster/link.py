"""One supervisor's line to the others. Its thread does all the I/O, so a stalled folder stalls nothing else."""

import collections
import contextlib
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec import structs

from stallwart.cluster.board import Board
from stallwart.cluster.leadership import Leadership
from stallwart.cluster.messages import (
    SCHEMA,
    Bulletin,
    Dossier,
    Judge,
    Order,
    Status,
    Summary,
    Verdict,
    ends_the_run,
    orders_of_the_attempt,
)
from stallwart.cluster.pulse import Pulse, Tempo, interval_for
from stallwart.scheduler.placement import Placement
from stallwart.watch.followers import Run

_TAKE_OVER_SECONDS = 5.0
_STALLED_SECONDS = 10.0
_LOST_ORDER_SECONDS = 90.0
_FAREWELL_SECONDS = 1.5
_NO_SIGHT = msgspec.Raw(b"null")


@dataclass
class Delivery:
    number: int
    order: Order
    dossier: Dossier | None = None


class Link:
    def __init__(self, run: Run, placement: Placement, status: Status) -> None:
        assert placement.folder
        self.placement, self.folder = placement, placement.folder
        self.name = re.sub(r"[^\w-]", "_", f"{placement.host[:64]}-{run.id}")
        self.bulletin = Bulletin(schema=SCHEMA, leader="")
        """The latest of this run."""
        self.inbox: collections.deque[Delivery] = collections.deque()
        self.verdicts: dict[int, Verdict] = {}
        self.notices: collections.deque[str] = collections.deque()
        """What the leader wants said."""
        self.was_wiped = False
        """The folder was removed under a running job."""
        self.status = status
        self._run, self._board = run, Board(placement.folder)
        self._sight = _NO_SIGHT
        self._tempo: Tempo = "urgent"
        self._outbox: collections.deque[tuple[int, Verdict]] = collections.deque()
        self._orders: list[Order] = []
        self._fetched = self._beats = self._joined_at = 0
        self._is_over = False
        self._judged_job: str | None = None
        self._leadership: Leadership | None = None
        self._leader: tuple[int, Pulse] | None = None
        self._error: str | None = None
        self._turn_due_at: float | None = None
        self._began = self._up_to_date_at = self._reported_at = time.monotonic()
        self._reported: object = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="link", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def leads(self) -> bool:
        return self._leadership is not None

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    @property
    def problem(self) -> str | None:
        """Why the job's folder cannot be relied on."""
        due_at = self._turn_due_at
        return None if due_at is None or time.monotonic() < due_at else self._error or "it does not answer"

    def publish(self, status: Status, sight: bytes | None, tempo: Tempo) -> None:
        is_news = (tempo, _news(status)) != (self._tempo, _news(self.status))
        self.status, self._sight, self._tempo = status, msgspec.Raw(sight) if sight else _NO_SIGHT, tempo
        if is_news:
            self._wake.set()

    def update(self, change: Callable[[Status], Status]) -> None:
        self.status = change(self.status)
        self._wake.set()

    def pronounce(self, number: int, verdict: Verdict) -> None:
        self._outbox.append((number, verdict))
        self._wake.set()

    def leave(self) -> None:
        self.update(lambda status: structs.replace(status, left=True))
        self._thread.join(_FAREWELL_SECONDS)

    @property
    def _interval(self) -> float:
        return interval_for("urgent" if self.bulletin.urgent else self._tempo, self.bulletin.members)

    def _serve(self) -> None:
        try:
            self._beat_until_left()
        finally:
            if not self.status.left:  # through an error of ours, which must not pass for the death of this node
                self.status, self._reported = structs.replace(self.status, aloof=True), None
                with contextlib.suppress(OSError):
                    self._report()

    def _beat_until_left(self) -> None:
        turned_at = time.monotonic()
        while True:
            self._wake.clear()
            began, is_last = time.monotonic(), self.status.left
            self._turn_due_at = self._turn_due_at or began + _STALLED_SECONDS + 3 * self._interval
            try:
                # Time in which we were suspended or stalled ourselves is no silence of the others.
                self.turn(min(began - turned_at, 1 + 2 * self._interval) if self._error is None else 0)
                self._turn_due_at = self._error = None
                if is_last:
                    self._say_farewell()
            except OSError as error:
                self._error = error.strerror or str(error)
            if is_last:
                return
            turned_at, spent = began, time.monotonic() - began
            time.sleep(min(spent, self._interval))
            self._wake.wait(max(0, self._interval - spent))

    def turn(self, elapsed: float) -> None:
        """One beat: read the bulletin, report, lead if it falls to us, and fetch the orders."""
        self._follow_leader(elapsed)
        while self._outbox and self.bulletin.job:
            self._board.pronounce(self.bulletin.job, *self._outbox[0])
            self._outbox.popleft()
        self._report()
        if leadership := self._leadership:
            leadership.beat(elapsed, self._run, self.placement, self.notices.append)
            self._take(leadership.bulletin)
            leadership.bulletin.beat, leadership.bulletin.interval = leadership.bulletin.beat + 1, self._interval
            self._board.post(leadership.term, leadership.bulletin)
            self._fetch()

    def _follow_leader(self, elapsed: float) -> None:
        term, bulletin = self._board.latest_bulletin()
        if self._leadership and term == self._leadership.term and bulletin and bulletin.leader == self.name:
            return
        self._leadership = None
        beat, interval = (bulletin.beat, bulletin.interval) if bulletin else (-1, 0)
        if self._leader is None or self._leader[0] != term:
            self._leader = term, Pulse(beat, interval)
        else:
            self._leader[1].listen(beat, interval, elapsed)
        pulse = self._leader[1]
        is_ours = bulletin is not None and bulletin.job == self.bulletin.job
        is_done = self.bulletin.job is not None and self.status.exit_status is not None
        if bulletin and bulletin.job and (is_ours or (pulse.live and not (is_done or bulletin.closed))):
            self._take(bulletin)
            self._fetch()  # before we may take over
        if is_done and bulletin and bulletin.job and (bulletin.closed or not is_ours):
            return
        is_vacant = term == 0 or (bulletin and bulletin.resigned) or pulse.has_stopped(_TAKE_OVER_SECONDS)
        if is_vacant and not self.status.left:
            own = structs.replace(
                self.bulletin, leader=self.name, resigned=False, closed=False, interval=self._interval
            )
            if self._board.claim(term + 1, own):
                self._leadership = Leadership(self._board, term + 1, own, bulletin, self._orders, pulse.silent_for)

    def _take(self, bulletin: Bulletin) -> None:
        if bulletin.job != self.bulletin.job:  # what was ordered before we came is not meant for us
            if not self._is_over:  # else they are the last word of our job, which a node that thaws has yet to read
                self.inbox.clear()
            self._fetched = self._joined_at = bulletin.orders
            self._orders, self._is_over = [], False
        self.bulletin = structs.replace(bulletin)
        if bulletin.coupled and self.status.ties == "coupled" and not (self.leads or bulletin.resigned):
            self.bulletin.members = max(2, bulletin.members)  # the leader counts a newcomer only a beat later
        if bulletin.job and bulletin.coupled and self.bulletin.members > 1:
            self._run.shared_folder = self.folder / f"run-{bulletin.job}"

    def _report(self) -> None:
        status, now = self.status, time.monotonic()
        status = structs.replace(status, obeyed=max(status.obeyed, self._joined_at))
        interval = max(self._interval, interval_for("paused", self.bulletin.members))
        if (news := (self.bulletin.job, _news(status))) == self._reported and now - self._reported_at < interval * 0.8:
            return
        self._beats += 1
        placement = self.placement
        summary = Summary(
            schema=SCHEMA,
            name=self.name,
            host=placement.host,
            job=self.bulletin.job,
            task=placement.task,
            tasks=placement.tasks,
            elastic=placement.elastic,
            beat=self._beats,
            interval=interval_for("healthy", self.bulletin.members),
            now=now,
            clock=time.time(),
            status=status,
            sight=self._sight,
        )
        if not self._board.report(summary) and self._beats > 1 and status.ties == "coupled":
            self.was_wiped = True
        self._reported, self._reported_at = news if self._beats > 1 else None, now

    def _fetch(self) -> None:
        job = self.bulletin.job
        while job and self._fetched < self.bulletin.orders and (order := self._board.order(job, self._fetched + 1)):
            delivery = Delivery(self._fetched + 1, order)
            if isinstance(order, Judge) and self._judged_job != job:  # each job numbers its verdicts anew
                self._judged_job, self.verdicts = job, {}
            if isinstance(order, Judge) and order.speaker == self.name:
                delivery.dossier = self._board.take_dossier(job, order.verdict, self.name)
            self._fetched += 1
            self._orders = orders_of_the_attempt(self._orders, order, order)
            self.inbox.append(delivery)
            self._is_over = ends_the_run(order)
        if self._fetched >= self.bulletin.orders:
            self._up_to_date_at = time.monotonic()
        elif time.monotonic() - self._up_to_date_at > _LOST_ORDER_SECONDS:  # it went with a folder that was removed
            self._fetched = self._joined_at = self._fetched + 1
        for number in {order.verdict for order in self._orders if isinstance(order, Judge)} - self.verdicts.keys():
            if job and (verdict := self._board.verdict(job, number)):
                self.verdicts[number] = verdict

    def _say_farewell(self) -> None:
        """Only what the others may still need stays behind."""
        leadership, is_over = self._leadership, self._is_over
        was_alone = leadership is not None and not leadership.has_had_company and not self.bulletin.coupled
        if is_over or was_alone or self.status.ties == "independent":
            self._board.strike(self.name)
        if leadership:
            leadership.resign(run_is_over=is_over)
            if was_alone:
                self._board.take_down(leadership.term)


def _news(status: Status) -> object:
    """What the leader should hear of at once."""
    return structs.replace(status, progress_at=0, worked_at=0, steps=0, step_seconds=None, hang_timeout=0)
