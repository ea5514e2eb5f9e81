"""Judges a pause in the job's progress by the looks taken during it: what to say, and when it is a hang."""

import abc
import enum
import logging
import time
from collections.abc import Callable
from typing import Literal

from stallwart.diagnose.job.frames import location
from stallwart.diagnose.job.parties import who
from stallwart.diagnose.job.standstill import Standstill
from stallwart.evidence.job import Look
from stallwart.terminal.text import duration
from stallwart.watch import notices
from stallwart.watch.settings import Settings

NOTICE_SECONDS = 20.0
PROOF_SECONDS = 1.8
"""How long a proof of deadlock must hold, with nobody working, before it is believed."""
_GROUP_TIMEOUT_SHARE = 0.3
TIME_OUT_TO_FAILURE_SECONDS = 120.0

Verdict = Literal["stall", "hard_limit"]
_log = logging.getLogger(__name__)


class Reason(enum.Enum):
    """Why a job that makes no progress is stopped, or is not."""

    NOTHING_SEEN = "wait: no process has been seen"
    EXEMPT = "wait: it may stand still for as long as it likes"
    HARD_TIMEOUT = "stop: the hard timeout has passed"
    AT_WORK = "wait: someone who is waited for works"
    DEADLOCK = "stop: a deadlock is proven"
    UNSEEN = "wait: it may depend on something that cannot be seen"
    MAY_END = "wait: the wait may still end, and no hang timeout was given"
    TOO_EARLY = "wait: the hang timeout has not passed"
    HANG_TIMEOUT = "stop: the hang timeout has passed"


_VERDICTS: dict[Reason, Verdict] = {
    Reason.HARD_TIMEOUT: "hard_limit",
    Reason.DEADLOCK: "stall",
    Reason.HANG_TIMEOUT: "stall",
}


class Habits:
    """What earlier pauses have taught."""

    def __init__(self) -> None:
        self.longest_idle = 0.0
        self.announced: set[str | None] = set()
        """The places at which a rank has kept the others waiting, and that need no second mention."""
        self.time_out: tuple[Look, float] | None = None
        """The last look before a process group's own time-out, and when that was due."""

    def before_time_out(self) -> Look | None:
        """NCCL aborts the operation first, so the job may move a little before it fails of the time-out."""
        look, due = self.time_out or (None, 0.0)
        return look if -1 < time.monotonic() - due < TIME_OUT_TO_FAILURE_SECONDS else None


class Pause(abc.ABC):
    def __init__(
        self,
        settings: Settings,
        habits: Habits,
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self.standstill: Standstill | None = None
        self.last_work: str | None = None
        self._settings, self._habits, self._say = settings, habits, say
        self._idle_since = self._clock()
        self._proven_since: float | None = None
        self._noticed = self._warned_of_group = False

    @property
    @abc.abstractmethod
    def length(self) -> float: ...

    @property
    @abc.abstractmethod
    def hang_timeout(self) -> float: ...

    @property
    @abc.abstractmethod
    def step_seconds(self) -> float | None: ...

    @property
    def idle_for(self) -> float:
        return self._clock() - self._idle_since

    @property
    def _notice_after(self) -> float:
        usual = max(NOTICE_SECONDS, 3 * (self.step_seconds or 0), 1.5 * self._habits.longest_idle)
        return min(usual, self.hang_timeout * 2 / 3)

    def end(self) -> None:
        if self._habits.time_out and self._clock() < self._habits.time_out[1] - 1:
            self._habits.time_out = None
        if self.standstill and not self.standstill.excuse:
            self._habits.longest_idle = max(self._habits.longest_idle, self.idle_for)
        if self._noticed:
            self._say(f"the job went on after {duration(self.length)}")

    def _weigh_look(self) -> tuple[bool, bool]:
        """Return whether the latest look shows anyone active, and whether it proves a deadlock."""
        assert self.standstill
        now, active = self._clock(), self.standstill.working or bool(self.standstill.excuse)
        if active:
            self._idle_since = now
            self.last_work = next((f"{who(each.process)} was {work}" for each, work in self.standstill.workers), None)
        proven = self.standstill.proven_dead and not self.standstill.working
        self._proven_since = (self._proven_since or now) if proven else None
        if _log.isEnabledFor(logging.DEBUG):
            state = self.standstill.excuse or self.standstill.out_of_sight or self._describe()
            _log.debug(
                "no progress for %.1f s, idle for %.1f s (%s): %s",
                self.length,
                self.idle_for,
                state,
                self.reason().value,
            )
        return active, proven

    def _describe(self) -> str:
        assert self.standstill
        return notices.describe_standstill(self.standstill) if self.standstill.subjects else "no process"

    def verdict(self) -> Verdict | None:
        return _VERDICTS.get(self.reason())

    def reason(self) -> Reason:
        standstill = self.standstill
        if standstill is None or not standstill.subjects:
            return Reason.NOTHING_SEEN
        if standstill.excuse:
            return Reason.EXEMPT
        if self._settings.hard_timeout and self.length >= self._settings.hard_timeout:
            return Reason.HARD_TIMEOUT
        if standstill.working:
            return Reason.AT_WORK
        if standstill.proven_dead and self._proven_since and self._clock() - self._proven_since >= PROOF_SECONDS:
            return Reason.DEADLOCK
        if standstill.out_of_sight:
            return Reason.UNSEEN
        # A timeout that the user gave is their word that no wait is that long. Ours is not.
        if self._settings.hang_timeout is None and not standstill.is_understood:
            return Reason.MAY_END
        return Reason.HANG_TIMEOUT if self.idle_for >= self.hang_timeout else Reason.TOO_EARLY

    def notice_due(self) -> bool:
        standstill = self.standstill
        if self._noticed or standstill is None or standstill.excuse or not standstill.subjects:
            return False
        if not standstill.working:
            return self.idle_for >= self._notice_after
        waited_for = standstill.calls and standstill.awaited
        return bool(waited_for) and self.length >= self._notice_after and self._place() not in self._habits.announced

    def _place(self) -> str | None:
        """Where the others wait: unlike the worker's line, it is the same each time."""
        assert self.standstill
        return location(next(iter(self.standstill.calls.values()))[0].stack)

    def give_notice(self) -> None:
        standstill = self.standstill
        assert standstill
        self._noticed = True
        if standstill.working:
            self._habits.announced |= {self._place()} if standstill.calls else set()
            outlook = "It is left to work."
        elif standstill.out_of_sight:
            outlook = f"It is left to wait, as {standstill.out_of_sight}."
        elif self._settings.warn_only:
            outlook = "It will not be stopped (--warn-only)."
        elif self.reason() is Reason.MAY_END:
            outlook = "It is left to wait, since that may still end. With --hang-timeout it would be stopped."
        else:
            outlook = f"Unless it moves, it will be stopped in {duration(max(1, self.hang_timeout - self.idle_for))}."
        self._say(f"no progress for {duration(self.length)}: {notices.describe_standstill(standstill)}. {outlook}")

    def warn_if_group_times_out(self) -> None:
        assert self.standstill
        found = notices.time_left_in_group(self.standstill, self.length)
        if found is None or found[0] > _GROUP_TIMEOUT_SHARE * found[1]:
            return
        if found[0] > 0:
            self._habits.time_out = (self.standstill.look, self._clock() + found[0])
        if not self._warned_of_group:
            self._warned_of_group = True
            self._say(notices.warn_of_group_timeout(self.standstill, *found))
