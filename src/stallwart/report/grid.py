"""Brings the timelines of all supervisors onto one row of columns, keeping each column's extremes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stallwart.report.timeline import METRICS, Slot, Stretch, Timeline

Values = NDArray[np.float64]
"""NaN stands for no reading."""
MOST_COLUMNS = 320
WHOLE_JOB = -1
"""The lane of a job that makes no optimizer steps."""
_SHORTEST_STALL = 3
_READING_LASTS = 15.0
_NO_BAND = (np.nan, np.nan, 0, 0)


@dataclass
class Lane:
    rate: Values
    """Steps a second."""
    stall: Values
    """The longest pause in seconds, where one was unusual; else 0."""


@dataclass
class Readings:
    low: Values
    mean: Values
    high: Values


@dataclass
class Grid:
    start: float
    end: float
    columns: int
    lanes: dict[int, Lane] = field(default_factory=dict)
    gpus: dict[tuple[str, int], list[Readings]] = field(default_factory=dict)
    """By host and index, in the order of `METRICS`."""

    @property
    def column_seconds(self) -> float:
        return (self.end - self.start) / self.columns


def make_grid(parts: list[tuple[Timeline, Stretch]], *, ended_well: bool = False) -> Grid | None:
    """Raises UserError if a timeline is damaged."""
    parts = [(timeline, stretch) for timeline, stretch in parts if stretch.end - stretch.start >= 1]
    if not parts:
        return None
    start = min(timeline.began_at + stretch.start for timeline, stretch in parts)
    end = max(timeline.began_at + stretch.end for timeline, stretch in parts)
    grid = Grid(start, end, min(MOST_COLUMNS, max(2, round(2 * (end - start)))))
    edges = np.linspace(start, end, grid.columns + 1)
    for timeline, stretch in parts:
        if slots := stretch.unpack():
            times = timeline.began_at + np.array([stretch.start, *(slot.end for slot in slots)])
            _add(grid, timeline, slots, _Columns(np.maximum.accumulate(times), edges), ended_well)
    whole_job = grid.lanes.pop(WHOLE_JOB, None)
    if whole_job and not any(np.nansum(lane.rate) for lane in grid.lanes.values()):
        grid.lanes = {WHOLE_JOB: Lane(np.sign(whole_job.rate), whole_job.stall)}  # it moves or not, but has no pace
    return grid


class _Columns:
    """Maps one timeline's slots to the columns that they overlap."""

    def __init__(self, times: Values, edges: Values) -> None:
        self.times, self.edges = times, edges
        last_slot = len(times) - 2
        self._first = np.clip(np.searchsorted(times[1:], edges[:-1], "right"), 0, last_slot)
        self._last = np.clip(np.searchsorted(times[1:], edges[1:], "left"), 0, last_slot)
        self.covered = np.clip(edges[1:], times[0], times[-1]) - np.clip(edges[:-1], times[0], times[-1])

    def reduce(self, operation: np.ufunc, values: Values) -> Values:
        reduced = operation(operation.reduceat(values, self._first), values[self._last])
        return np.where(self.covered > 0, reduced, np.nan)


def _add(grid: Grid, timeline: Timeline, slots: list[Slot], columns: _Columns, ended_well: bool) -> None:
    counts = {rank: _table([slot.ranks.get(rank, (0, 0)) for slot in slots], 2).T for rank in timeline.ranks}
    pauses = np.array([slot.pause for slot in slots], float)
    if not any(steps.any() for steps, _ in counts.values()):
        lengths = np.diff(columns.times)
        moved = np.where(pauses < np.maximum(lengths, 1), lengths, 0)
        grid.lanes[WHOLE_JOB] = _lane(moved, _stalls(moved, pauses), np.zeros(len(slots), bool), columns)
    stalls = {rank: _stalls(*count) for rank, count in counts.items()}
    # Where no rank steps although batches or collectives go on, the job evaluates.
    evaluating = np.all([stall > 0 for stall in stalls.values()], axis=0) & ~_without_progress(
        pauses, columns.times[1:]
    )
    for rank, (steps, _) in counts.items():
        finishing = ended_well & (np.cumsum(steps) == steps.sum())
        lane = _lane(steps, stalls[rank], evaluating | finishing, columns)
        known = grid.lanes.get(rank, lane)  # in an elastic job, a rank can move to another supervisor
        grid.lanes[rank] = Lane(np.fmax(known.rate, lane.rate), np.fmax(known.stall, lane.stall))
    used = [card for card in timeline.gpus if card.ranks is not None]
    for card in used or timeline.gpus:
        rows = [slot.gpus.get(card.index, ()) for slot in slots]
        grid.gpus[timeline.host, card.index] = [
            _readings(_table([(len(row) > at and row[at]) or _NO_BAND for row in rows], 4).T, columns)
            for at in range(len(METRICS))
        ]


def _table(rows: Sequence[Sequence[float]], width: int) -> Values:
    """Several times quicker than `np.array`."""
    return np.fromiter(itertools.chain.from_iterable(rows), float, len(rows) * width).reshape(-1, width)


def _without_progress(pauses: Values, ends: Values) -> NDArray[np.bool_]:
    """Mark the slots of each pause of the whole job, also those before it had grown long."""
    began = np.where(pauses >= _SHORTEST_STALL, ends - pauses, np.inf)
    return np.less_equal(np.minimum.accumulate(began[::-1])[::-1], ends)


def _stalls(steps: Values, pauses: Values) -> Values:
    """Return the length of the pause that each slot is part of, where that is unusual; else 0."""
    stepped = steps > 0
    gaps = pauses[:-1][stepped[1:]]
    unusual = max(_SHORTEST_STALL, 3 * float(np.median(gaps)) + 2 if gaps.size else 0)
    # The slots without a step that follow each other are one pause, and are judged together.
    spell = np.cumsum(stepped)
    longest = np.zeros(spell[-1] + 1)
    np.maximum.at(longest, spell[~stepped], pauses[~stepped])
    length = np.where(stepped, pauses, longest[spell])
    return np.where(length >= unusual, length, 0)


def _lane(steps: Values, stall: Values, excused: NDArray[np.bool_], columns: _Columns) -> Lane:
    stepped = steps > 0
    spell = np.cumsum(stepped)
    # A step that takes several slots is spread over them.
    is_knot = np.concatenate([[True], stepped | (stall > 0) | (spell == 0) | (spell == spell[-1])])
    total = np.concatenate([[0], np.cumsum(steps)])
    done = np.diff(np.interp(columns.edges, columns.times[is_knot], total[is_knot]))
    rate = np.where(columns.covered > 0, done / np.maximum(columns.covered, 1e-9), np.nan)
    return Lane(rate, np.nan_to_num(columns.reduce(np.fmax, np.where(excused, 0, stall))))


def _readings(bands: Values, columns: _Columns) -> Readings:
    """GPUs are read less often than steps, so a reading stands for some seconds."""
    ends = columns.times[1:]
    latest = np.maximum.accumulate(np.where(bands[3] > 0, np.arange(len(ends)), 0))
    low, high, total, count = np.where(ends - ends[latest] <= _READING_LASTS, bands[:, latest], bands)
    counted = columns.reduce(np.add, count)
    mean = columns.reduce(np.add, total) / np.where(counted > 0, counted, np.nan)
    return Readings(columns.reduce(np.fmin, low), mean, columns.reduce(np.fmax, high))
