"""Condenses the timings of one rank's steps into its present pace, and remembers its usual one."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from stallwart.evidence.health import Line, Pace, SampledLine, TimedStep

WINDOW_SECONDS = 12.0
SLOWER = 1.14
"""A job that has become slower by this much is worth a warning."""
_FIRST_WINDOW_SECONDS = 6.0
_RENEWAL_SECONDS = 1.8  # condensing every interval of every rank costs much, and tells little more
_LEAST_SAMPLES, _MOST_SAMPLES = 20, 400
_WANTED_ERROR = 0.02
_WARM_UP_STEPS = 3
_TRIMMED_SHARE = 0.15
_PAUSE_STEPS = 10
_MOST_PACES, _MOST_LINES = 64, 12
_AGAINST_OWN_WORK = -0.3
_UNRELATED_RATIO = 1.2


@dataclass(kw_only=True)
class Interval:
    """A second or so of a rank's training. The times are totals."""

    seconds: float
    steps: int
    loader: float = 0
    collecting: float = 0
    without_core: float = 0
    samples: Sequence[TimedStep] = ()
    lines: list[SampledLine] = field(default_factory=list)


class PaceHistory:
    """Of one training on one rank."""

    def __init__(self, *, on_gpu: bool = False) -> None:
        self.pace: Pace | None = None
        self._on_gpu = on_gpu
        self._window: collections.deque[Interval] = collections.deque(maxlen=2000)
        self._earlier: list[Pace] = []
        self._steps = self._steps_when_kept = self._thinning = 0
        self._new_seconds = 0.0

    @property
    def usual(self) -> Pace | None:
        return sorted(self._earlier, key=lambda each: each.step)[len(self._earlier) // 10] if self._earlier else None

    def add(self, interval: Interval) -> None:
        is_warm, self._steps = self._steps >= _WARM_UP_STEPS, self._steps + interval.steps
        if not (is_warm and interval.steps):
            return
        window = self._window
        window.append(interval)
        self._new_seconds += interval.seconds
        if self.pace and self.pace.is_settled and self._new_seconds < _RENEWAL_SECONDS:
            return
        self._new_seconds = 0.0
        wanted = _samples_needed([sample for each in window for sample in each.samples])
        seconds, samples = sum(each.seconds for each in window), sum(len(each.samples) for each in window)
        while seconds - window[0].seconds >= WINDOW_SECONDS and samples - len(window[0].samples) >= wanted:
            oldest = window.popleft()
            seconds, samples = seconds - oldest.seconds, samples - len(oldest.samples)
        if samples:
            self.pace = pace = _condense(window, on_gpu=self._on_gpu)
            pace.is_settled = samples >= _LEAST_SAMPLES and seconds >= _FIRST_WINDOW_SECONDS
            if (
                pace.is_settled
                and (samples >= wanted or not self._earlier)
                and self._steps - self._steps_when_kept >= pace.steps << self._thinning
            ):
                self._keep(pace)

    def _keep(self, pace: Pace) -> None:
        """A slow stretch must not become the usual pace, however long it lasts."""
        self._steps_when_kept, usual = self._steps, self.usual
        if usual is None or pace.step < SLOWER * usual.step:
            self._earlier.append(pace)
        if len(self._earlier) > _MOST_PACES:
            self._earlier, self._thinning = self._earlier[::2], self._thinning + 1


def _own(sample: TimedStep) -> float:
    return sample.seconds - sample.loader - sample.collecting


def _samples_needed(samples: list[TimedStep]) -> int:
    """Steps that vary much need a longer window. Their differences tell that, and a sudden change is only one."""
    if len(samples) < 3:
        return _LEAST_SAMPLES
    noise = statistics.median(abs(second - first) for first, second in itertools.pairwise(map(_own, samples)))
    typical = max(1e-9, statistics.median(each.seconds for each in samples))
    return int(min(_MOST_SAMPLES, max(_LEAST_SAMPLES, (noise / typical / _WANTED_ERROR) ** 2)))


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _deviation(values: Sequence[float]) -> float:
    mean = _mean(values)
    return math.sqrt(sum((each - mean) ** 2 for each in values) / len(values))


def _condense(window: Sequence[Interval], *, on_gpu: bool) -> Pace:
    samples = sorted((sample for each in window for sample in each.samples), key=_own)
    kept = samples[: math.ceil(len(samples) * (1 - _TRIMMED_SHARE))]
    steps = sum(each.steps for each in window)
    host_loader, collecting = (
        sum(each.loader for each in window) / steps,
        sum(each.collecting for each in window) / steps,
    )
    sampled_wait = sum(each.host_loader for each in samples)
    exposed = min(1.0, sum(each.loader for each in samples) / sampled_wait) if sampled_wait > 0 else 1.0
    own, waits = [_own(each) for each in kept], [each.collective for each in kept]
    step = max(1e-7, _mean(own) + exposed * host_loader + collecting)
    typical = statistics.median(each.seconds for each in samples)
    ordinary = [each for each in samples if each.seconds <= _PAUSE_STEPS * typical]
    return Pace(
        step=step,
        collective=min(step, _mean(waits)),
        loader=exposed * host_loader,
        host_loader=host_loader,
        collecting=collecting,
        without_core=step * sum(each.without_core for each in window) / max(1e-9, sum(each.seconds for each in window)),
        steps=steps,
        error=_deviation([each.seconds - each.collecting for each in ordinary]) / math.sqrt(len(kept)),
        collective_error=_deviation(waits) / math.sqrt(len(kept)),
        least_wait=sorted(each.collective for each in samples)[len(samples) // 40],
        ordinary_wait=_mean([each.collective for each in ordinary]),
        mean_wait=_mean([each.collective for each in samples]),
        waits_when_quick=_waits_when_quick(ordinary),
        waits_begin_anew=_are_unrelated([sample.collective for each in window for sample in each.samples]),
        spread=_deviation([each.seconds for each in ordinary]),
        on_gpu=on_gpu,
        lines=top_lines((line for each in window for line in each.lines), step),
    )


def _waits_when_quick(samples: Sequence[TimedStep]) -> bool:
    """A network whose speed varies makes waits vary too, but not against the rank's own work."""
    try:
        work = [each.seconds - each.collective for each in samples]
        return statistics.linear_regression([each.collective for each in samples], work).slope < _AGAINST_OWN_WORK
    except statistics.StatisticsError:
        return False


def _are_unrelated(values: Sequence[float]) -> bool:
    """Von Neumann's ratio is about 2 for independent values, and near 0 for one that drifts."""
    jumps = [(second - first) ** 2 for first, second in itertools.pairwise(values)]
    return bool(jumps) and _mean(jumps) > _UNRELATED_RATIO * _deviation(values) ** 2


def top_lines(lines: Iterable[SampledLine], total: float) -> list[SampledLine]:
    """Return the user's heaviest lines, and then the libraries', each scaled as if all added up to `total`."""
    own: dict[tuple[Line | None, Line | None], float] = collections.defaultdict(float)
    libraries: dict[tuple[Line | None, Line | None], float] = collections.defaultdict(float)
    for each in lines:
        own[each.own, None] += each.seconds
        if each.library:
            libraries[each.own, each.library] += each.seconds
    scale = total / (sum(own.values()) or 1)
    return [
        SampledLine(round(level[key] * scale, 6), *key)
        for level in (own, libraries)
        for key in sorted(level, key=level.__getitem__, reverse=True)[:_MOST_LINES]
        if any(key)
    ]
