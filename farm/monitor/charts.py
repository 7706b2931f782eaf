"""Computes the layout of the histogram, the throughput line and the dependency graph for the templates."""

import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from farm.model.records import JobStatus, StepStatus
from farm.monitor.summary import HISTORY_SECONDS

BOX_WIDTH, BOX_HEIGHT = 200, 70
_COLUMN_WIDTH, _ROW_HEIGHT = BOX_WIDTH + 84, BOX_HEIGHT + 14
_MAX_EXTERNAL_BOXES = 12
_BIN_COUNT = 24


class Bin(NamedTuple):
    """The tasks that ran for `low` to `high` seconds, by state. `height` is relative to the largest bin."""

    low: float
    high: float
    counts: Counter[str]
    height: float


def build_histogram(run_times: Sequence[tuple[float, str]]) -> list[Bin]:
    """Bin (seconds, state) pairs, on a logarithmic scale if the durations span more than a factor of 10."""
    if not run_times:
        return []
    low, high = max(min(run_times)[0], 1e-4), max(max(run_times)[0], 1e-4)
    fractions = [number / _BIN_COUNT for number in range(_BIN_COUNT + 1)] if high > low else [0, 1]
    edges = [
        low * (high / low) ** fraction if high > 10 * low else low + (high - low) * fraction
        for fraction in fractions
    ]
    counts: list[Counter[str]] = [Counter() for _ in edges[1:]]
    for seconds, state in run_times:
        counts[bisect_right(edges, seconds, 1, len(counts)) - 1][state] += 1
    max_count = max(bin_counts.total() for bin_counts in counts)
    return [
        Bin(*bounds, bin_counts, bin_counts.total() / max_count)
        for bounds, bin_counts in zip(pairwise(edges), counts, strict=True)
    ]


class Throughput(NamedTuple):
    """The recent rate in tasks per second, and its history as SVG polyline points in a 100 x 100 view box."""

    rate: float | None
    points: str


def compute_throughput(history: Sequence[tuple[float, int]]) -> Throughput:
    """Compute the throughput from pairs of a monotonic time and a cumulative task count."""
    now = time.monotonic()
    history = [sample for sample in history if now - sample[0] <= HISTORY_SECONDS]
    if len(history) < 2:
        return Throughput(None, "")

    def compute_rate(end: int, window: int) -> float:
        (start_time, start_count), (end_time, end_count) = history[max(0, end - window)], history[end]
        return (end_count - start_count) / (end_time - start_time)

    rates = [compute_rate(end, 3) for end in range(1, len(history))]
    peak, step = max(rates) or 1, 100 / max(len(rates) - 1, 1)
    line = " ".join(f"{index * step:.1f},{98 - 90 * rate / peak:.1f}" for index, rate in enumerate(rates))
    return Throughput(compute_rate(len(history) - 1, 10), line)


class Box(NamedTuple):
    """A step of this job or, if `step` is None, a dependency in another job."""

    name: str
    step: StepStatus | None
    x: int
    y: int


class Arrow(NamedTuple):
    """A dependency, as an SVG path with a label that ends at (x, y)."""

    path: str
    label: str
    x: float
    y: float


class Graph(NamedTuple):
    """A job's steps, each to the right of its dependencies."""

    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int


def _build_arrow(option: str, source: Box, target: Box) -> Arrow:
    x1, y1, x2, y2 = source.x + BOX_WIDTH, source.y + BOX_HEIGHT / 2, target.x, target.y + BOX_HEIGHT / 2
    bend, label = (_COLUMN_WIDTH - BOX_WIDTH) / 2, option.removeprefix("after").replace("_", " ")
    if x2 - x1 < _COLUMN_WIDTH:
        path = f"M{x1},{y1} C{x1 + bend},{y1} {x2 - bend},{y2} {x2 - 2},{y2}"
        return Arrow(path, label, x2 - 12, y2 - 7)
    # An arrow that skips a column runs below its row, so that it does not appear to end at a box in between.
    gap_y = source.y + (BOX_HEIGHT + _ROW_HEIGHT) / 2
    path = (
        f"M{x1},{y1} C{x1 + bend},{y1} {x1 + bend},{gap_y} {x1 + 2 * bend},{gap_y} H{x2 - 2 * bend}"
        f" C{x2 - bend},{gap_y} {x2 - bend},{y2} {x2 - 2},{y2}"
    )
    return Arrow(path, label, x2 - 12, y2 - 7)


def build_graph(job: JobStatus) -> Graph:
    """Lay out a job's steps, and up to `_MAX_EXTERNAL_BOXES` of their dependencies in other jobs."""
    steps = {f"{job.job}:{step.name}": step for step in job.steps}
    sources = (source for step in job.steps for _, source in step.after if source not in steps)
    box_names = dict.fromkeys([*list(dict.fromkeys(sources))[:_MAX_EXTERNAL_BOXES], *steps])
    edges = [
        (option, upstream, name)
        for name, step in steps.items()
        for option, upstream in step.after
        if upstream in box_names
    ]
    parents: dict[str, list[str]] = {name: [] for name in box_names}
    for _, upstream, name in edges:
        parents[name].append(upstream)
    columns: dict[str, int] = {}
    for name in TopologicalSorter(parents).static_order():
        columns[name] = max((columns[upstream] + 1 for upstream in parents[name]), default=0)
    rows: Counter[int] = Counter()
    boxes = {}
    for name in box_names:
        boxes[name] = Box(
            name, steps.get(name), columns[name] * _COLUMN_WIDTH, rows[columns[name]] * _ROW_HEIGHT
        )
        rows[columns[name]] += 1
    arrows = [_build_arrow(option, boxes[upstream], boxes[name]) for option, upstream, name in edges]
    return Graph(
        list(boxes.values()), arrows, max(rows) * _COLUMN_WIDTH + BOX_WIDTH, max(rows.values()) * _ROW_HEIGHT
    )
