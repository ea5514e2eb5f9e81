"""Judges a pause in the job's progress by the looks taken during it: what to say, and when it is a hang."""

import abc
import enum
import logging
import time
from collections.abc import Callable
from typing import Literal

from stallwart.analysis.frames import location
from stallwart.analysis.parties import who
from stallwart.analysis.wait_graph import WaitGraph
from stallwart.evidence.job import JobSnapshot
from stallwart.policy.settings import RunSettings
from stallwart.supervisor import console
from stallwart.util.text import duration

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


class PauseHistory:
    """What earlier pauses have taught."""

    def __init__(self) -> None:
        self.longest_idle = 0.0
        self.announced: set[str | None] = set()
        """The places at which a rank has kept the others waiting, and that need no second mention."""
        self.time_out: tuple[JobSnapshot, float] | None = None
        """The last look before a process group's own timeout, and when that was due."""

    def before_time_out(self) -> JobSnapshot | None:
        """NCCL aborts the operation first, so the job may move a little before it fails of the timeout."""
        snapshot, due = self.time_out or (None, 0.0)
        return snapshot if -1 < time.monotonic() - due < TIME_OUT_TO_FAILURE_SECONDS else None


class Pause(abc.ABC):
    def __init__(
        self,
        settings: RunSettings,
        history: PauseHistory,
        say: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._clock = clock
        self.graph: WaitGraph | None = None
        self.last_work: str | None = None
        self._settings, self._history, self._say = settings, history, say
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
        usual = max(NOTICE_SECONDS, 3 * (self.step_seconds or 0), 1.5 * self._history.longest_idle)
        return min(usual, self.hang_timeout * 2 / 3)

    def end(self) -> None:
        if self._history.time_out and self._clock() < self._history.time_out[1] - 1:
            self._history.time_out = None
        if self.graph and not self.graph.excuse:
            self._history.longest_idle = max(self._history.longest_idle, self.idle_for)
        if self._noticed:
            self._say(f"the job went on after {duration(self.length)}")

    def _weigh_snapshot(self) -> tuple[bool, bool]:
        """Return whether the latest look shows anyone active, and whether it proves a deadlock."""
        assert self.graph
        now, active = self._clock(), self.graph.working or bool(self.graph.excuse)
        if active:
            self._idle_since = now
            self.last_work = next((f"{who(each.process)} was {work}" for each, work in self.graph.workers), None)
        proven = self.graph.proven_dead and not self.graph.working
        self._proven_since = (self._proven_since or now) if proven else None
        if _log.isEnabledFor(logging.DEBUG):
            state = self.graph.excuse or self.graph.out_of_sight or self._describe()
            _log.debug(
                "no progress for %.1f s, idle for %.1f s (%s): %s",
                self.length,
                self.idle_for,
                state,
                self.reason().value,
            )
        return active, proven

    def _describe(self) -> str:
        assert self.graph
        return console.describe_graph(self.graph) if self.graph.subjects else "no process"

    def verdict(self) -> Verdict | None:
        return _VERDICTS.get(self.reason())

    def reason(self) -> Reason:
        graph = self.graph
        if graph is None or not graph.subjects:
            return Reason.NOTHING_SEEN
        if graph.excuse:
            return Reason.EXEMPT
        if self._settings.hard_timeout and self.length >= self._settings.hard_timeout:
            return Reason.HARD_TIMEOUT
        if graph.working:
            return Reason.AT_WORK
        if graph.proven_dead and self._proven_since and self._clock() - self._proven_since >= PROOF_SECONDS:
            return Reason.DEADLOCK
        if graph.out_of_sight:
            return Reason.UNSEEN
        # A timeout that the user gave is their word that no wait is that long. Ours is not.
        if self._settings.hang_timeout is None and not graph.is_understood:
            return Reason.MAY_END
        return Reason.HANG_TIMEOUT if self.idle_for >= self.hang_timeout else Reason.TOO_EARLY

    def notice_due(self) -> bool:
        graph = self.graph
        if self._noticed or graph is None or graph.excuse or not graph.subjects:
            return False
        if not graph.working:
            return self.idle_for >= self._notice_after
        waited_for = graph.calls and graph.awaited
        return bool(waited_for) and self.length >= self._notice_after and self._place() not in self._history.announced

    def _place(self) -> str | None:
        """Where the others wait: unlike the worker's line, it is the same each time."""
        assert self.graph
        return location(next(iter(self.graph.calls.values()))[0].stack)

    def give_notice(self) -> None:
        graph = self.graph
        assert graph
        self._noticed = True
        if graph.working:
            self._history.announced |= {self._place()} if graph.calls else set()
            outlook = "It is left to work."
        elif graph.out_of_sight:
            outlook = f"It is left to wait, as {graph.out_of_sight}."
        elif self._settings.warn_only:
            outlook = "It will not be stopped (--warn-only)."
        elif self.reason() is Reason.MAY_END:
            outlook = "It is left to wait, since that may still end. With --hang-timeout it would be stopped."
        else:
            outlook = f"Unless it moves, it will be stopped in {duration(max(1, self.hang_timeout - self.idle_for))}."
        self._say(f"no progress for {duration(self.length)}: {console.describe_graph(graph)}. {outlook}")

    def warn_if_group_times_out(self) -> None:
        assert self.graph
        found = console.time_left_in_group(self.graph, self.length)
        if found is None or found[0] > _GROUP_TIMEOUT_SHARE * found[1]:
            return
        if found[0] > 0:
            self._history.time_out = (self.graph.snapshot, self._clock() + found[0])
        if not self._warned_of_group:
            self._warned_of_group = True
            self._say(console.warn_of_group_timeout(self.graph, *found))
