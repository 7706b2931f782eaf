"""Aggregate result rows by the values of some columns, as `farm results --group-by` shows them."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from farm.model.result_values import CODE_COLUMNS, Row, parse_number

STATISTICS = ("mean", "std", "min", "max")
COUNT_COLUMN = "count"


@dataclass(slots=True)
class _Accumulator:
    """Running statistics by Welford's method. A NaN makes all of them NaN, as a diverged run must show."""

    count: int = 0
    mean: float = 0.0
    squared_deviations: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf

    def add(self, value: float) -> None:
        self.count += 1
        if value != value:
            self.minimum = self.maximum = value
        self.minimum, self.maximum = min(self.minimum, value), max(self.maximum, value)
        try:
            value = float(value)
        except OverflowError:
            value = math.inf if value > 0 else -math.inf
        if math.isfinite(value) and math.isfinite(self.mean):
            deviation = value - self.mean
            self.mean += deviation / self.count
            self.squared_deviations += deviation * (value - self.mean)
        else:
            self.mean, self.squared_deviations = self.mean + value, math.nan

    def get_statistics(self) -> tuple[float | None, ...]:
        """Return the values of STATISTICS. The sample standard deviation of one value is None."""
        std = math.sqrt(abs(self.squared_deviations) / (self.count - 1)) if self.count > 1 else None
        return self.mean, std, self.minimum, self.maximum


@dataclass(slots=True)
class _Group:
    keys: Row
    count: int = 0
    accumulators: dict[str, _Accumulator] = field(default_factory=dict)
    versions: dict[str, dict[str, None]] = field(default_factory=dict)

    def add(self, row: Row, excluded: frozenset[str]) -> None:
        self.count += 1
        for name, value in row.items():
            if name in CODE_COLUMNS and value:
                self.versions.setdefault(name, {})[value] = None
            elif name not in excluded and (
                (number := value if isinstance(value, float) else parse_number(value)) is not None
            ):
                self.accumulators.setdefault(name, _Accumulator()).add(number)

    def build_row(self) -> Row:
        row = {**self.keys, COUNT_COLUMN: self.count}
        for name, accumulator in self.accumulators.items():
            row.update(
                zip((f"{name}.{each}" for each in STATISTICS), accumulator.get_statistics(), strict=True)
            )
        return row | {name: ",".join(values) for name, values in self.versions.items()}


def get_key_column(key: str) -> str:
    """Return the column of a grouped row that holds `key`."""
    return f"key.{key}" if key == COUNT_COLUMN else key


def group_rows(rows: Iterable[Row], keys: Sequence[str], excluded: Iterable[str]) -> list[Row]:
    """Return a row for each distinct value of `keys`, with statistics over the tasks that succeeded.

    The numeric columns that are not in `excluded` are aggregated. A code column lists the group's versions.
    """
    groups: dict[str, _Group] = {}
    excluded = frozenset((*excluded, *keys))
    for row in rows:
        values = {get_key_column(key): row.get(key) for key in keys}
        group = groups.setdefault(json.dumps(values, sort_keys=True), _Group(values))
        if row["state"] == "succeeded":
            group.add(row, excluded)
    return [group.build_row() for group in groups.values()]
