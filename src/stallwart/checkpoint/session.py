"""A Checkpointer's time on its directory, from the claim to the last write, and when it takes and writes snapshots."""

import contextlib
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from stallwart.checkpoint import loading
from stallwart.checkpoint.buckets import Buckets
from stallwart.checkpoint.claim import claim
from stallwart.checkpoint.connections import SupervisorConnection, WriterConnection
from stallwart.checkpoint.errors import CheckpointError
from stallwart.checkpoint.holders import BUCKETS, RANDOM, GlobalGenerators, Holder, gpu_of
from stallwart.checkpoint.ranks import RankGroup
from stallwart.checkpoint.sigterm import Sigterm
from stallwart.checkpoint.snapshots import Snapshots
from stallwart.checkpoint.store import directory
from stallwart.checkpoint.store.writer import RankIdentity
from stallwart.terminal.stderr import say

SNAPSHOT_SHARE = 0.005
"""Of the job's time. The rest of the 1% is for conferring, and for what the keeper takes from the job."""
_CONFERRING_SHARE = 0.002
_WRITING_SHARE = 0.1
_LEAST_SNAPSHOT_SECONDS = 1.0
_LEAST_WRITE_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_CONFER_SECONDS = 0.5
_CONFERRING_SECONDS_A_RANK = 0.0001
_MOST_STEPS_APART = 200
_GRACE_SECONDS = (3.0, 25.0)


class Schedule:
    def __init__(self, every: int | None, write_every: float | None, ranks: int, step: int) -> None:
        self.next_meeting = step + 1
        self._every, self._write_every = every, write_every
        self._apart = (
            0.0 if ranks == 1 else max(_CONFER_SECONDS, ranks * _CONFERRING_SECONDS_A_RANK / _CONFERRING_SHARE)
        )
        self._met = (step, time.monotonic())
        self._stride = 1
        self._step_seconds = 0.0
        self._next_snapshot = time.monotonic() + _LEAST_SNAPSHOT_SECONDS

    def meets(self, step: int) -> bool:
        """It follows from steps alone, so every rank answers alike."""
        return step >= self.next_meeting or (self._every is not None and step % self._every == 0)

    def propose_stride(self, step: int) -> int:
        """Return after how many steps this rank would meet again. The first steps may mislead, so it grows slowly."""
        (last_step, last_time), self._met = self._met, (step, time.monotonic())
        self._step_seconds = max((self._met[1] - last_time) / (step - last_step), 1e-6)
        return max(1, min(int(self._apart / self._step_seconds), 2 * self._stride, _MOST_STEPS_APART))

    def agree_on_stride(self, step: int, stride: int) -> None:
        self._stride, self.next_meeting = stride, step + stride

    def snapshot_due(self, step: int) -> bool:
        return time.monotonic() >= self._next_snapshot if self._every is None else step % self._every == 0

    def note_snapshot(self, seconds: float) -> None:
        self._next_snapshot = time.monotonic() + max(_LEAST_SNAPSHOT_SECONDS, seconds / SNAPSHOT_SHARE)

    def write_due(self, idle_since: float, write_seconds: float, *, failed: bool) -> bool:
        """A crash costs no more for a longer pause. Only the loss of the machine does, and disks wear out."""
        pause = self._write_every
        if pause is None:
            pause = 0 if self._every else max(_LEAST_WRITE_SECONDS, write_seconds / _WRITING_SHARE)
        return time.monotonic() - idle_since >= (_RETRY_SECONDS if failed else pause)

    def grace_seconds(self) -> float:
        """How long after SIGTERM a meeting can still be hoped for."""
        least, most = _GRACE_SECONDS
        return min(most, least + 2 * self._stride * self._step_seconds)


class Options(NamedTuple):
    every: int | None
    keep: int
    write_every: float | None
    check_finite: bool
    distributed: bool


class CheckpointSession:
    def __init__(self, path: Path, holders: Mapping[str, Holder], options: Options) -> None:
        self.step = self.first_step = 0
        self._path, self._options = path, options
        self._gpu = gpu_of(holders)
        self._team = team = RankGroup(self._gpu, distributed=options.distributed)
        self._buckets = Buckets(holders, team)
        # The generators come last, since loading the others may draw numbers.
        self._holders = {**holders, BUCKETS: self._buckets, RANDOM: GlobalGenerators(self._gpu)}
        with contextlib.ExitStack() as held:
            self._supervisor = held.enter_context(contextlib.closing(SupervisorConnection()))
            run, lock = claim(path, team, self._supervisor, held)
            seat = RankIdentity(str(path), run, team.rank, team.size, options.keep)
            self._supervisor.tell("opened", seat=seat, pid=os.getpid())
            self._keeper = team.each(
                lambda: held.enter_context(contextlib.closing(WriterConnection(seat, self._supervisor, lock)))
            )
            self._snapshots = Snapshots(self._holders, team, self._keeper, path, check_finite=options.check_finite)
            self._unread = team.led_by_first(lambda: directory.steps_in(path))
            self._schedule = self._new_schedule()
            self._sigterm = Sigterm(lambda: self._schedule.grace_seconds())
            self._held = held.pop_all()
        _open_sessions.add(self)

    def _new_schedule(self) -> Schedule:
        return Schedule(self._options.every, self._options.write_every, self._team.size, self.step)

    @property
    def is_open(self) -> bool:
        return self in _open_sessions

    def restore(self) -> int:
        team = self._team
        if found := loading.newest_sound(self._path, team):
            from stallwart.checkpoint.loading import Loading  # it takes a second to import

            checkpoint, manifest, damaged = found
            team.each(team.each(lambda: Loading(checkpoint, manifest, self._holders, team, self._gpu)).load)
            self._buckets.replay()
            self.step = self.first_step = manifest["step"]
            team.led_by_first(lambda: loading.set_aside(damaged, self.step))
        self._unread = []
        self._schedule = self._new_schedule()
        self._supervisor.tell("restored", step=self.step)
        return self.step

    def advance(self) -> None:
        if self._unread:
            raise CheckpointError(
                f"{self._path} holds step {self._unread[0]}. Call restore() first, or start over in another directory."
            )
        if self.step == self.first_step:  # by now the job and its framework have set their own handlers
            self._sigterm.install()
        self.step += 1
        if self._schedule.meets(self.step):
            self._meet()

    def _meet(self) -> None:
        """The ranks decide together, and so all act at the same step."""
        step, schedule, keeper = self.step, self._schedule, self._keeper
        keeper.catch_up()
        ready = keeper.writing is None and schedule.write_due(
            keeper.idle_since, keeper.write_seconds, failed=keeper.failed
        )
        wishes = [self._sigterm.wants_save, schedule.snapshot_due(step), self._snapshots.unwritten, not ready]
        *agreed, stride = self._team.most([*map(int, wishes), -schedule.propose_stride(step)])
        ending, due, unwritten, not_ready = agreed
        schedule.agree_on_stride(step, -stride)
        if ending:
            self._save_before_ending()
            return
        if due:
            unwritten |= self._snapshots.take(step)
            schedule.note_snapshot(self._snapshots.seconds)
        if unwritten and not not_ready:
            self._snapshots.write()

    def _save_before_ending(self) -> None:
        self._sigterm.saving = True
        try:
            self.save(vouch=False)
        finally:
            self._sigterm.release()

    def save(self, *, vouch: bool = True) -> bool:
        """Say whether this step is on disk."""
        snapshots, keeper = self._snapshots, self._keeper
        if self.step > self.first_step and snapshots.newest_step != self.step:
            snapshots.take(self.step)
        keeper.wait(vouch=vouch)
        if self._team.most([int(snapshots.unwritten)])[0]:
            snapshots.write()
            keeper.wait(vouch=vouch)
        failed = self._team.most([int(keeper.failed)])[0]
        return not failed and (snapshots.newest_step or self.first_step) == self.step > 0

    def close(self, *, orderly: bool, with_last_step: bool = False, mid_step: bool = False) -> None:
        """After a failure there is no collective, since the other ranks may be dead."""
        try:
            self._supervisor.tell("reached", step=self.step)
            if with_last_step:
                self._save_last_step(mid_step)
            self._sigterm.saving = True
            self._keeper.dismiss(orderly=orderly)
        finally:
            self.abandon()
            self._sigterm.release()

    def _save_last_step(self, mid_step: bool) -> None:
        if self._team.is_disbanded:
            if not mid_step and self.step > (self._snapshots.newest_step or self.first_step):
                self._sigterm.saving = True
                self._keeper.wait(vouch=True)
                self._snapshots.take(self.step, confer=False)
            return
        changed, last, first = self._team.most([int(mid_step), self.step, -self.step])
        self._sigterm.saving = True
        if not changed and last == -first:
            self.save()
        elif self._team.rank == 0 and last > (self._snapshots.newest_step or self.first_step):
            reason = "the weights have changed since" if changed else "not every rank has made it"
            say(f"warning: step {last} is not saved, as {reason}")

    def abandon(self, *, forked: bool = False) -> None:
        """Let go of everything. A keeper that has not been dismissed takes that for a death."""
        if self.is_open:
            _open_sessions.remove(self)
            self._held.close()
            self._snapshots.close(forked=forked)
            self._sigterm.close(forked=forked)


_open_sessions: set[CheckpointSession] = set()


def _after_fork() -> None:
    """A loader's worker must not hold the locks or the memory, keep the keeper waiting, or answer SIGTERM."""
    for session in list(_open_sessions):
        session.abandon(forked=True)


os.register_at_fork(after_in_child=_after_fork)
