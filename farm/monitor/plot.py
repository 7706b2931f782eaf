"""Lays out the plot of a result against a parameter. Coordinates are percentages from the top left."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from farm.model.result_values import parse_number

_MAX_LABELS = 12
_MAX_MAGNITUDE = 1e300


class Point(NamedTuple):
    """A task's URL, its parameter value as the user wrote it, and its result."""

    url: str
    parameter: str
    value: float


class Plot(NamedTuple):
    """The points' coordinates, the median line if parameter values repeat, and the axes' tick labels."""

    markers: list[tuple[float, float, Point]]
    medians: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def parse_coordinate(cell: object) -> float | None:
    """Return `cell` as a float, or None if it is not a number that can be plotted."""
    number = parse_number(cell)
    return float(number) if number is not None and abs(number) < _MAX_MAGNITUDE else None


def _build_linear_axis(values: Sequence[float]) -> tuple[list[float], list[tuple[float, str]]]:
    """Return the values' positions from 0 to 100, and about five round ticks that enclose them."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-7, abs_tol=1 / _MAX_MAGNITUDE):
        margin = max(abs(low) / 2, 1)
        low, high = low - margin, high + margin
    min_step = (high - low) / 5
    unit = 10.0 ** math.floor(math.log10(min_step))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= min_step)
    first, last = math.floor(low / step), math.ceil(high / step)
    ticks = [(100 * (n - first) / (last - first), f"{n * step:.10g}") for n in range(first, last + 1)]
    return [100 * (value / step - first) / (last - first) for value in values], ticks


def _build_x_axis(parameters: Sequence[str]) -> tuple[dict[str, float], list[tuple[float, str]]]:
    """Return the position of each parameter value, and the ticks.

    Text and up to `_MAX_LABELS` numbers are evenly spaced, which suits logarithmic grids.
    """
    numbers = {text: number for text in parameters if (number := parse_coordinate(text)) is not None}
    if len(numbers) == len(parameters):
        if len(parameters) > _MAX_LABELS:
            linear_positions, ticks = _build_linear_axis(list(numbers.values()))
            return dict(zip(numbers, linear_positions, strict=True)), ticks
        parameters = sorted(parameters, key=numbers.__getitem__)
    positions = {text: 100 * (index + 0.5) / len(parameters) for index, text in enumerate(parameters)}
    return positions, [(positions[text], text) for text in parameters[:: -(-len(parameters) // _MAX_LABELS)]]


def build_plot(points: Sequence[Point]) -> Plot:
    """Lay out `points`, which must not be empty."""
    positions, x_ticks = _build_x_axis(list(dict.fromkeys(point.parameter for point in points)))
    heights, y_ticks = _build_linear_axis([point.value for point in points])
    columns: dict[float, list[float]] = defaultdict(list)
    markers = []
    for index, (point, height) in enumerate(zip(points, heights, strict=True)):
        x = positions[point.parameter]
        columns[x].append(100 - height)
        # Horizontal jitter keeps points with the same parameter value from overlapping.
        jitter = (index * 0.618 % 1 - 0.5) * 20 / len(positions) if len(positions) < len(points) else 0
        markers.append((x + jitter, 100 - height, point))
    medians = [(x, median(ys)) for x, ys in sorted(columns.items())] if len(columns) < len(points) else []
    return Plot(markers, medians, x_ticks, [(100 - position, label) for position, label in y_ticks])
