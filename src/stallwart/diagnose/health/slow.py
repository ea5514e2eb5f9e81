"""Says why a job's steps are longer than they need be, who makes them so, and by how much."""

import collections
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from stallwart.analysis.pace import SLOWER
from stallwart.diagnose.health.wording import blame, in_words, milliseconds, upper, verb, who
from stallwart.diagnosis import Cause, Citation, Confidence, Culprit, Diagnosis
from stallwart.evidence.health import EarlierPace, HealthEvidence, Line, Pace, RankHealth, SampledLine

_LOST_SHARE = 0.115
"""Of a step. A job that is 20% slower loses a sixth, and this leaves room for noise."""
_LEAST_LOST_SECONDS = 0.001
_STANDARD_ERRORS = 4
_SLOWER_THAN_HISTORY = 1.18
_EXPLAINS = 0.4
_VARYING_STEPS = 0.15
_TIME_SLICES_SECONDS = 0.02
"""Processes that share a GPU take turns on it, and may wait this long for that alone."""
_IDLE_WORKERS = 0.15
_STILL_THERE = 0.6
_GC_REMEDY = (
    "Call gc.freeze() once the model and the data are set up. With several ranks, also call gc.disable(), and "
    "gc.collect() every few hundred steps, so that all pause at the same step."
)
_CORES_REMEDY = (
    "Give the job more cores (--cpus-per-task, the container's CPU limit), or lower num_workers and OMP_NUM_THREADS. "
    "`top` shows what else runs there."
)


class _Finding(NamedTuple):
    lost: float
    """Seconds a step."""
    diagnosis: Diagnosis


class _Excess(NamedTuple):
    """Time that one rank spends in one function, and another does not."""

    seconds: float
    own: Line | None
    library: Line | None

    def __str__(self) -> str:
        if self.library and self.own:
            return f"{in_words(self.library)}, called from {in_words(self.own)}"
        line = self.library or self.own
        return in_words(line) if line else ""


def find_slowness(evidence: HealthEvidence, *, is_known: bool = False) -> Diagnosis | None:
    """With `is_known`, less will do, so that a trouble near the limit does not come and go."""
    worlds: dict[str, list[RankHealth]] = collections.defaultdict(list)
    for rank in evidence.ranks:
        worlds[rank.world].append(rank)
    earlier = evidence.earlier_pace if len(worlds) == 1 else None
    settled = (ranks for ranks in worlds.values() if all(each.pace and each.pace.is_settled for each in ranks))
    jobs = (_Job(ranks, _STILL_THERE if is_known else 1.0) for ranks in settled)
    return next(filter(None, (job.diagnose(earlier) for job in jobs)), None)


def _pace(rank: RankHealth) -> Pace:
    assert rank.pace
    return rank.pace


class _Job:
    """Ranks that wait for each other."""

    def __init__(self, ranks: list[RankHealth], strictness: float) -> None:
        self._ranks, self._strictness = ranks, strictness
        self._step = max(_pace(each).step for each in ranks)
        self._typical = statistics.median(_pace(each).step for each in ranks)
        usual = [each.usual for each in ranks if each.usual]
        self._usual = statistics.median(each.step for each in usual) if usual else None
        errors = [
            statistics.median(each.error for each in paces) for paces in (usual, list(map(_pace, ranks))) if paces
        ]
        self._is_slower = self._usual is not None and self._exceeds(self._usual, SLOWER, math.hypot(*errors))

    def _exceeds(self, earlier: float, factor: float, error: float) -> bool:
        least = max((factor - 1) * earlier, _STANDARD_ERRORS * error, _LEAST_LOST_SECONDS)
        return self._typical - earlier >= self._strictness * least

    def _matters(self, lost: float, error: float = 0) -> bool:
        return lost >= self._strictness * max(_LOST_SHARE * self._step, _LEAST_LOST_SECONDS, _STANDARD_ERRORS * error)

    def diagnose(self, earlier: EarlierPace | None) -> Diagnosis | None:
        """The direct measurements come first: a starved rank is also the one that the others wait for."""
        found = [each for each in (self._loader(), self._garbage(), self._straggler(), self._imbalance()) if each]
        most = max((each.lost for each in found), default=0.0)
        change = self._typical - self._usual if self._usual and self._is_slower else 0.0
        if found and most >= _EXPLAINS * change:
            return next(each.diagnosis for each in found if each.lost >= 0.6 * most)
        return self._slower_than_before() if self._is_slower else self._slower_than_history(earlier)

    def _factor(self, lost: float) -> str:
        factor = self._step / max(self._step - lost, self._step / 100)
        return f"{factor:.1f}x" if factor >= 1.45 else f"{factor - 1:.0%}"

    def _worst(self, measure: Callable[[Pace], float]) -> list[RankHealth]:
        ranks = sorted(self._ranks, key=lambda each: -measure(_pace(each)))
        return [each for each in ranks if measure(_pace(each)) >= measure(_pace(ranks[0])) / 2]

    def _loader(self) -> _Finding | None:
        lost = max(_pace(each).loader for each in self._ranks)
        if not self._matters(max(_pace(each).loader - _pace(each).without_core for each in self._ranks)):
            return None
        starved = self._worst(lambda pace: pace.host_loader)
        # Of two loaders that are as slow, one is a little ahead, and its rank then waits in the collective.
        starved += [each for each in self._ranks if each not in starved and _has_busy_workers(_pace(each))]
        subject, pace = who(starved, self._ranks), _pace(starved[0])
        in_workers = next((each for rank in starved if (each := _heaviest(_pace(rank).worker_lines))), None)
        place = in_workers or _heaviest([each for each in pace.lines if each.seconds <= 1.3 * pace.host_loader])
        summary = f"{upper(subject)} {verb(subject, 'loses')} {milliseconds(lost)} a step to the DataLoader"
        remedy = "Load in the background: give the DataLoader num_workers=4 or more, with persistent_workers=True."
        if in_workers and in_workers.seconds < _IDLE_WORKERS:
            place, summary = None, f"{summary}, although its workers spend little time in your code"
            remedy = (
                "Hand over fewer and larger tensors, set pin_memory=True, and see that the workers have free cores."
            )
        elif in_workers:
            summary += f", whose workers spend {in_workers.seconds:.0%} of their time in {in_workers}"
            remedy = (
                "Raise num_workers if cores are free. Otherwise make that line cheaper: decode or tokenise once "
                "beforehand, or copy the data to a local disk."
            )
        elif place and place.seconds >= _EXPLAINS * pace.host_loader:
            summary += f", which runs in the training process and spends {milliseconds(place.seconds)} in {place}"
        else:
            place, remedy = None, f"{remedy} If it has workers, raise their number or make each sample cheaper to load."
        headline = f"The DataLoader makes each step {self._factor(lost)} longer"
        culprit = blame(starved, self._ranks, place and (place.own or place.library))
        return _Finding(lost, self._warn("performance.dataloader", headline, summary, remedy, culprit, starved))

    def _garbage(self) -> _Finding | None:
        """Each rank's pause holds up all, unless they pause together."""
        pausing = self._worst(lambda pace: pace.collecting)
        worst = _pace(pausing[0])
        others = sum(_pace(each).collecting for each in self._ranks) - worst.collecting
        lost = worst.collecting + min(others, worst.mean_wait - worst.least_wait)
        if not self._matters(lost):
            return None
        subject = who(pausing, self._ranks)
        kind = "slowdown" if len(self._ranks) == 1 else "straggler" if len(pausing) == 1 else "imbalance"
        lost_in_all = (
            min(lost, 0.9 * self._step) if lost == worst.collecting else lost * self._step / (self._step + lost)
        )
        headline = (
            f"Python's garbage collection makes each step {self._factor(max(worst.collecting, lost_in_all))} longer"
        )
        summary = (
            f"{upper(subject)} {verb(subject, 'spends')} {milliseconds(worst.collecting)} a step collecting garbage"
        )
        summary += ", and the others wait meanwhile" if len(self._ranks) > 1 and worst.collecting < 0.8 * lost else ""
        culprit = blame(pausing, self._ranks)
        return _Finding(lost, self._warn(f"performance.{kind}", headline, summary, _GC_REMEDY, culprit, pausing))

    def _are_waits_real(self, ranks: Sequence[RankHealth]) -> bool:
        """A GPU's stream also waits while its host is merely ahead of another, and that costs nothing."""
        return all(not _pace(each).on_gpu or (each.gpu and each.gpu.is_busy) for each in ranks) or self._is_slower

    def _straggler(self) -> _Finding | None:
        ranks = sorted(self._ranks, key=lambda each: _pace(each).collective)
        worst, normal = ranks[0], ranks[math.ceil(0.75 * (len(ranks) - 1))]
        lost = _pace(normal).collective - _pace(worst).collective
        if not self._matters(lost, math.hypot(_pace(normal).collective_error, _pace(worst).collective_error)):
            return None
        late = [each for each in ranks if _pace(each).collective < _pace(worst).collective + 0.3 * lost]
        peer = next((each for each in reversed(ranks[len(late) :]) if _pace(each).lines), None)
        excess = _largest_excess(_pace(worst), _pace(peer), most=1.3 * lost) if peer else None
        if self._usual and self._is_slower:
            lost = min(lost, self._typical - self._usual) if _pace(worst).on_gpu else lost
            excess = (worst.usual and _largest_excess(_pace(worst), worst.usual)) or excess
        elif not self._are_waits_real([worst]):
            lost = min(lost, excess.seconds if excess else 0)
        if not self._matters(lost):
            return None
        subject = who(late, self._ranks)
        headline = f"{upper(subject)} {verb(subject, 'makes')} each step {self._factor(lost)} longer"
        return _Finding(lost, self._explain("performance.straggler", headline, late, lost, excess, [worst, normal]))

    def _explain(
        self,
        cause: str,
        headline: str,
        late: list[RankHealth],
        lost: float,
        excess: _Excess | None,
        shown: list[RankHealth],
    ) -> Diagnosis:
        """Hardware is blamed only on its own word."""
        first, pace = late[0], _pace(late[0])
        culprit, is_straggler = blame(late, self._ranks), cause == "performance.straggler"
        hot = [each for each in late if each.gpu and each.gpu.throttled_by and each.gpu.is_busy]
        if hot and (gpu := hot[0].gpu):
            heat = f", at {gpu.temperature} °C" if gpu.temperature else ""
            summary = f"GPU {gpu.index} of {hot[0].host} is throttled by {gpu.throttled_by}{heat}"
            culprit = structs.replace(blame(hot[:1], self._ranks) or Culprit(), gpu=gpu.uuid)
            remedy = "Check that card's cooling and power cables; `nvidia-smi -q -d PERFORMANCE` shows the reasons."
            return self._warn(
                "hardware.thermal_power", f"{headline}: its GPU is throttled", summary, remedy, culprit, shown
            )
        others = [_pace(each) for each in shown[1:]] if is_straggler else [first.usual] if first.usual else []
        if (queued := pace.without_core - sum(each.without_core for each in others)) >= _EXPLAINS * lost:
            summary = f"It waits {milliseconds(queued)} a step for a free CPU core on {first.host}"
            return self._warn(cause, f"{headline}: it lacks CPU cores", summary, _CORES_REMEDY, culprit, shown)
        on_the_gpu = pace.on_gpu and first.gpu is not None and first.gpu.is_busy
        if excess and excess.seconds >= _EXPLAINS * lost and not on_the_gpu:
            spent = f"{milliseconds(min(excess.seconds, lost))} {'' if is_straggler else 'more '}in {excess}"
            summary = f"It spends {spent} than before"
            remedy = "See what has changed for that line: its input, something that has grown, or what it waits for."
            if is_straggler:
                summary = f"It spends {spent} that the other ranks do not, and they wait for it in every step"
                remedy = "Share that work among the ranks, move it into the DataLoader's workers, or do it less often."
            culprit = blame(late, self._ranks, excess.own or excess.library)
            return self._warn(cause, f"{headline}: it spends {spent}", summary, remedy, culprit, shown)
        where = "on its GPU" if on_the_gpu else "on no single line"
        summary = f"It needs {milliseconds(lost)} more a step, {where}; nothing shows a fault of the hardware"
        remedy = (
            "Compare the ranks' work: the length of their batches, the layers of their pipeline stage, and other "
            "processes on their GPUs."
            if is_straggler
            else "Look for what has changed: longer batches, layers that were unfrozen, other processes on the machine."
        )
        return self._warn(cause, headline, summary, remedy, culprit, shown, "likely")

    def _imbalance(self) -> _Finding | None:
        """With a slow rank or an evaluation on one, there is a rank that never waits."""
        paces = [_pace(each) for each in self._ranks]
        transfer = statistics.median_low(sorted(each.least_wait for each in paces)[:3])
        waits = sorted(each.ordinary_wait - transfer for each in paces)
        lost, pace = statistics.median_low(waits), paces[0]
        takes_turns = sum(each.waits_when_quick for each in paces) >= max(2, min(len(paces) // 2, pace.steps // 4))
        if not (takes_turns and waits[0] >= lost / 2 and self._matters(lost)):
            return None
        is_starved = statistics.median(_pace(each).without_core for each in self._ranks) >= _EXPLAINS * lost
        are_in_step = lost >= _TIME_SLICES_SECONDS and all(each.waits_begin_anew for each in paces)
        is_real = are_in_step or self._are_waits_real(self._ranks) or pace.spread >= _VARYING_STEPS * pace.step
        if is_starved or not is_real:
            return None
        headline = f"Uneven work makes each step {self._factor(min(lost, 0.8 * self._step))} longer"
        summary = f"A different rank is the slowest from step to step, and the others wait {milliseconds(lost)} for it"
        remedy = "Give the ranks equal work in each step: group samples by length, or pack them to a fixed token count."
        return _Finding(
            lost, self._warn("performance.imbalance", headline, summary, remedy, None, self._ranks, "likely")
        )

    def _slower_than_before(self) -> Diagnosis:
        assert self._usual
        lost, first = (
            self._typical - self._usual,
            next((each for each in self._ranks if _pace(each).lines), self._ranks[0]),
        )
        headline = (
            f"Steps have become {self._factor(lost * self._step / self._typical)} longer, "
            f"from {milliseconds(self._usual)} to {milliseconds(self._typical)}"
        )
        more_waiting = min(
            _pace(each).collective - (each.usual.collective if each.usual else 0) for each in self._ranks
        )
        if more_waiting >= lost / 2:
            summary = f"Every rank waits {milliseconds(more_waiting)} longer in its collectives, and none is late"
            remedy = "See whether the job sends more than before. If not, other traffic or a link slows the network."
            return self._warn("performance.slowdown", headline, summary, remedy, None, self._ranks, "likely")
        excess = _largest_excess(_pace(first), first.usual) if first.usual else None
        ranks = [first, *(each for each in self._ranks if each is not first)]
        return self._explain("performance.slowdown", headline, ranks, lost, excess, ranks)

    def _slower_than_history(self, earlier: EarlierPace | None) -> Diagnosis | None:
        error = statistics.median(_pace(each).error for each in self._ranks)
        if earlier is None or not self._exceeds(earlier.step_seconds, _SLOWER_THAN_HISTORY, error):
            return None
        lost = self._typical - earlier.step_seconds
        headline = (
            f"Steps are {self._factor(lost * self._step / self._typical)} longer than in run {earlier.run}: "
            f"{milliseconds(self._typical)}, not {milliseconds(earlier.step_seconds)}"
        )
        if any(each.gpu and each.gpu.throttled_by and each.gpu.is_busy for each in self._ranks):
            return self._explain("performance.slowdown", headline, self._ranks, lost, None, self._ranks)
        summary = "The same command was quicker on this kind of machine. Its code or its data may have changed since"
        remedy = f"If you have not given it more work, `stallwart diff {earlier.run} last` shows what else differs."
        return self._warn("performance.slowdown", headline, summary, remedy, None, self._ranks, "possible")

    def _warn(
        self,
        cause: str,
        headline: str,
        summary: str,
        remedy: str,
        culprit: Culprit | None,
        shown: Sequence[RankHealth],
        confidence: Confidence = "confirmed",
    ) -> Diagnosis:
        evidence = list(_citations(shown[:2]))
        found = Cause(id=cause, confidence=confidence, summary=f"{summary}.", evidence=evidence, remedy=remedy)
        return Diagnosis(symptom="slow", headline=headline, culprit=culprit, causes=[found])


def _citations(ranks: Sequence[RankHealth]) -> Iterator[Citation]:
    for rank in ranks:
        pace = _pace(rank)
        waits = [(pace.collective, "in collectives"), (pace.loader, "for the loader")]
        text = " and ".join(f"{milliseconds(seconds)} {what}" for seconds, what in waits if seconds >= pace.step / 200)
        text = f"of {milliseconds(pace.step)} a step it waits {text or 'for nothing'}, over {pace.steps:,} steps"
        yield Citation(source=rank.name, text=text)


def _has_busy_workers(pace: Pace) -> bool:
    return sum(each.seconds for each in pace.worker_lines if not (each.own and each.library)) >= 0.85


def _heaviest(lines: list[SampledLine]) -> _Excess | None:
    return _largest_excess(Pace(step=0, lines=lines), Pace(step=0))


def _largest_excess(slow: Pace, normal: Pace, most: float = math.inf) -> _Excess | None:
    """The user's own function if one stands out. Under a trainer, only a library's differs."""
    known = {(each.own, each.library): each.seconds for each in normal.lines}
    functions: dict[object, list[_Excess]] = collections.defaultdict(list)
    for each in slow.lines:
        line, seconds = each.library or each.own, each.seconds - known.get((each.own, each.library), 0)
        if line and seconds > 0:
            functions[line.function, line.file, bool(each.library)].append(_Excess(seconds, each.own, each.library))
    # Small differences on a function's other lines are noise.
    found = [
        max(lines, key=_seconds)._replace(
            seconds=min(most, sum(each.seconds for each in lines if each.seconds >= max(map(_seconds, lines)) / 8))
        )
        for lines in functions.values()
    ]
    return max(found, key=lambda each: each.seconds * (0.7 if each.library else 1), default=None)


def _seconds(excess: _Excess) -> float:
    return excess.seconds
