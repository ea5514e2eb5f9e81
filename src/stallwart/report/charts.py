"""Turns a grid into the shapes of the page's timeline. Their number does not grow with ranks or time."""

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stallwart.report.dossier import Entry
from stallwart.report.grid import WHOLE_JOB, Grid, Lane, Readings, Values
from stallwart.report.wording import moment, span
from stallwart.terminal.text import name_ranks

MOST_ROWS = 20
_MOST_SINGLED_OUT = 6
_MOST_MARKS = 300
_GPU_CHARTS = (("GPU utilisation", "%", 1), ("Power", "W", 1), ("GPU memory", "GiB", 1024), ("Temperature", "°C", 1))
_TICKS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)


@dataclass
class Row:
    label: str
    at_fault: bool
    paths: dict[str, str]
    """By the class that colours them."""


@dataclass
class Curve:
    title: str
    unit: str
    top: float
    band: str
    mean: str
    suspect: str
    """The line of the GPU at fault."""
    values: list[list[float | None]]
    """Low, mean and high of each column, for the pointer."""


@dataclass
class Chart:
    grid: Grid
    rows: list[Row]
    curves: list[Curve]
    ticks: list[tuple[float, str]]
    """Like the marks, by their position in percent."""
    marks: list[tuple[float, str, Entry]]
    stalls: list[int]
    suspect: str | None

    @property
    def caption(self) -> str:
        return f"{span(self.grid.end - self.grid.start)} from {moment(self.grid.start)}"


def make_chart(grid: Grid, entries: list[Entry], suspect: tuple[str, int] | None) -> Chart:
    culprits = [each.incident.culprit for each in reversed(entries)]
    blamed = [each.rank for each in culprits if each and each.rank in grid.lanes and each.rank is not None]
    suspect = suspect if suspect in grid.gpus and len(grid.gpus) > 1 else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # a column without any reading
        rows, curves = list(_rows(grid, blamed)), list(_curves(grid, suspect))
    stalls = np.max([np.zeros(grid.columns), *(lane.stall for lane in grid.lanes.values())], axis=0)
    named = f"GPU {suspect[1]} of {suspect[0]}" if suspect else None
    return Chart(grid, rows, curves, _ticks(grid), list(_marks(grid, entries)), stalls.astype(int).tolist(), named)


def _rows(grid: Grid, blamed: list[int]) -> Iterator[Row]:
    if not grid.lanes:
        return
    rates = np.array([lane.rate for lane in grid.lanes.values()])
    usual = float(np.median(rates[rates > 0])) if (rates > 0).any() else 1.0
    alone = list(dict.fromkeys(blamed + _odd_ones(grid)))[:_MOST_SINGLED_OUT]
    groups: list[list[int]] = []
    size = math.ceil(len(grid.lanes) / MOST_ROWS)
    for position, rank in enumerate(sorted(grid.lanes)):
        if position % size == 0 or rank in alone or groups[-1][0] in alone:
            groups.append([])
        groups[-1].append(rank)
    for ranks in groups:
        lanes = [grid.lanes[rank] for rank in ranks]
        worst = Lane(np.fmin.reduce([each.rate for each in lanes]), np.max([each.stall for each in lanes], axis=0))
        label = name_ranks(ranks) if len(ranks) < 3 else f"ranks {ranks[0]}-{ranks[-1]}"
        paths = _cells(worst, usual, grid.column_seconds)
        yield Row("progress" if ranks == [WHOLE_JOB] else label, ranks[0] in blamed[:1], paths)


def _odd_ones(grid: Grid) -> list[int]:
    """Return the ranks that made far fewer steps than most, the slowest first."""
    totals = {rank: float(np.nansum(lane.rate)) for rank, lane in grid.lanes.items()}
    usual = float(np.median(list(totals.values())))
    return sorted((rank for rank in totals if totals[rank] < 0.9 * usual), key=totals.__getitem__)


def _cells(lane: Lane, usual: float, column_seconds: float) -> dict[str, str]:
    share = np.nan_to_num(lane.rate) / usual
    stalled = lane.stall > 0
    kinds = np.select(
        [stalled & (share < 0.5), stalled & (lane.stall < column_seconds), share >= 0.8, share >= 0.4, share > 0],
        ["still", "paused", "full", "slow", "crawl"],
        "",
    )
    paths: dict[str, str] = {}
    position = 0
    for kind, run in itertools.groupby(kinds.tolist()):
        width = len(list(run))
        if kind:
            paths[kind] = paths.get(kind, "") + f"M{position} 0h{width}v1h-{width}z"
        position += width
    return paths


def _curves(grid: Grid, suspect: tuple[str, int] | None) -> Iterator[Curve]:
    if rates := [lane.rate for rank, lane in grid.lanes.items() if rank != WHOLE_JOB]:
        peak = float(np.nanmax(rates))
        unit, scale = ("/s", 1) if peak >= 1 else ("/min", 1 / 60) if peak >= 1 / 60 else ("/h", 1 / 3600)
        yield _curve("Steps of a rank", unit, [Readings(rate, rate, rate) for rate in rates], None, scale)
    for position, (title, unit, scale) in enumerate(_GPU_CHARTS):
        readings = [metrics[position] for metrics in grid.gpus.values()]
        if any(np.isfinite(each.mean).any() for each in readings):
            yield _curve(title, unit, readings, grid.gpus[suspect][position] if suspect else None, scale)


def _curve(title: str, unit: str, readings: list[Readings], suspect: Readings | None, scale: float) -> Curve:
    low = np.fmin.reduce([each.low for each in readings]) / scale
    high = np.fmax.reduce([each.high for each in readings]) / scale
    mean = np.nanmean([each.mean for each in readings], axis=0) / scale
    top = 100.0 if unit == "%" else _round_up(float(np.nanmax(high)))
    band = "".join(
        f"M{_points(high[run], run, top)}L{_points(low[run][::-1], run[::-1], top, backwards=True)}z"
        for run in _runs(mean)
    )
    values = [[float(f"{each:.3g}") if math.isfinite(each) else None for each in part] for part in (low, mean, high)]
    return Curve(title, unit, top, band, _line(mean, top), _line(suspect.mean / scale, top) if suspect else "", values)


def _runs(values: Values) -> list[list[int]]:
    known = np.isfinite(values)
    return [list(run) for is_known, run in itertools.groupby(range(len(values)), known.__getitem__) if is_known]


def _line(values: Values, top: float) -> str:
    return "".join(f"M{_points(values[run], run, top)}" for run in _runs(values))


def _points(values: Values, columns: list[int], top: float, *, backwards: bool = False) -> str:
    """Each value spans its column, so that a dip of one column has a width."""
    heights = np.round(100 - 100 * np.clip(values / top, 0, 1)).astype(int).tolist()
    runs = [(height, len(list(run))) for height, run in itertools.groupby(heights)]
    sign = "-" if backwards else ""
    return f"{columns[0] + backwards} {heights[0]}" + "".join(f"V{height}h{sign}{width}" for height, width in runs)


def _round_up(value: float) -> float:
    if not value > 0:
        return 1.0
    power = 10.0 ** math.floor(math.log10(value))
    return next(step * power for step in (1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12) if step * power >= 1.02 * value)


def _ticks(grid: Grid) -> list[tuple[float, str]]:
    length = grid.end - grid.start
    step = next((each for each in _TICKS if length / each <= 8), 86400 * math.ceil(length / 86400 / 8))
    form = "%H:%M:%S" if step < 60 else "%H:%M" if length < 86400 else "%b %d %H:%M" if step < 86400 else "%b %d"
    times = range(math.ceil(grid.start / step) * step, math.ceil(grid.end), step)
    placed = [(round(100 * (each - grid.start) / length, 2), moment(each, form)) for each in times]
    return [(position, label) for position, label in placed if 3 < position < 96]


def _marks(grid: Grid, entries: list[Entry]) -> Iterator[tuple[float, str, Entry]]:
    """A mark that is too close to a later one goes without its number."""
    labelled_at = math.inf
    for entry in reversed(entries[-_MOST_MARKS:]):
        if grid.start <= entry.incident.detected_at <= grid.end + max(30, grid.column_seconds):
            position = min(100, 100 * (entry.incident.detected_at - grid.start) / (grid.end - grid.start))
            has_room = labelled_at - position > 4
            labelled_at = position if has_room else labelled_at
            yield round(position, 2), str(entry.number) if has_room else "", entry
