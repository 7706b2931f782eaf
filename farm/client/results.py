"""`Results`: the table of results, with sorting and filtering."""

import heapq
import marshal
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import cached_property
from itertools import batched, islice

from farm.client.arguments import Words
from farm.client.transport import Transport
from farm.errors import InputError
from farm.model.result_ordering import compile_condition, compile_sort_key
from farm.model.result_values import (
    BUILT_IN_COLUMNS,
    CODE_COLUMNS,
    ERROR_COLUMN,
    IDENTITY_COLUMNS,
    OUTCOME_COLUMNS,
    CodeVersions,
    Row,
)
from farm.model.values import make_unknown_name_error
from farm.protocol.query import TaskQuery
from farm.protocol.results import GetResultLayout, ListResultColumns, ListResultRows

_SPOOL_BATCH_ROWS = 250
_SPOOL_MEMORY_BYTES = 8 << 20


def _as_strings(value: Words) -> Iterable[str]:
    return [value] if isinstance(value, str) else value


def split_names(value: Words) -> list[str]:
    """Return the column names in one or several comma-separated lists."""
    return [name.strip() for text in _as_strings(value) for name in text.split(",")]


def parse_sort(sort: Words) -> list[tuple[str, bool]]:
    """Return each sort column, and whether it is descending."""
    return [(name.removeprefix("-"), name.startswith("-")) for name in split_names(sort)]


class Results:
    """A lazy iterable of dicts, which `pandas.DataFrame(results)` accepts.

    A row omits the columns for which its task has no value. A parameter with the name of a built-in column
    becomes `param.NAME`, a result with the name of either becomes `result.NAME`, and a nested result
    becomes `OUTER.INNER`.
    """

    def __init__(
        self, transport: Transport, query: TaskQuery, sort: Words, filter: Words, limit: int | None
    ) -> None:
        if limit is not None and limit < 0:
            raise InputError(f"--limit {limit} is below zero; give a number of rows")
        self._transport, self._query, self._limit = transport, query, limit
        self._sort = parse_sort(sort)
        self._conditions = [compile_condition(text) for text in _as_strings(filter)]
        self._compared_columns = list(dict.fromkeys(name for name, _ in (*self._sort, *self._conditions)))
        layout = transport.send(GetResultLayout(query))
        self._step_selectors = layout.step_selectors
        self.parameters = layout.parameters
        """The columns that hold parameters."""
        self._fixed_columns = BUILT_IN_COLUMNS.union(self.parameters)
        self.nan_counts: Counter[str] = Counter()
        """For each column in `sort` or `filter`, the number of rows with NaN in the latest iteration."""
        self.versions = CodeVersions()
        """The code versions of the rows that have been read."""
        self.check_columns(self._compared_columns)

    def __iter__(self) -> Iterator[Row]:
        return self._select_rows(self._transport.stream(ListResultRows(self._query)))

    def format_selector(self, row: Row) -> str:
        """Return the selector of the task of `row`."""
        return f"{self._step_selectors[row['job']][row['step']]}.{row['index']}"

    @cached_property
    def values(self) -> list[str]:
        """The columns that hold results, in the order of first occurrence. This reads every result once."""
        return list(self._transport.stream(ListResultColumns(self._query)))

    @property
    def columns(self) -> list[str]:
        """The columns in display order, with the code's version if it varies in the rows read so far."""
        leading = *IDENTITY_COLUMNS, *self.parameters, *OUTCOME_COLUMNS
        return [*leading, *self.values, ERROR_COLUMN, *self.versions.list_varying_columns()]

    def check_columns(self, names: Iterable[str]) -> None:
        """Raise InputError if one of `names` is not a column. Reading stops once all have been found."""
        missing = [name for name in names if name not in self._fixed_columns]
        with closing(self._transport.stream(ListResultColumns(self._query))) as columns:
            while missing:
                if (column := next(columns, None)) is None:
                    raise make_unknown_name_error("column", missing[0], self.columns)
                missing = [name for name in missing if name != column]

    def spool_rows(self) -> Iterator[Row]:
        """Read all rows into a temporary file, set `values` from the same pass, and iterate over them."""
        names: Row = {}

        def record_names(row: Row) -> Row:
            names.update(row)
            return row

        rows = self._select_rows(map(record_names, self._transport.stream(ListResultRows(self._query))))
        file = tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES)  # noqa: SIM115
        sizes = [file.write(marshal.dumps(batch)) for batch in batched(rows, _SPOOL_BATCH_ROWS, strict=False)]
        if self._limit != 0:
            self.values = [name for name in names if name not in self._fixed_columns]

        def read_spool() -> Iterator[Row]:
            with file:
                file.seek(0)
                for size in sizes:
                    yield from marshal.loads(file.read(size))

        return read_spool()

    def _count_nans(self, rows: Iterable[Row]) -> Iterator[Row]:
        self.nan_counts.clear()
        for row in rows:
            for name in self._compared_columns:
                if (value := row.get(name)) != value:
                    self.nan_counts[name] += 1
            yield row

    def _select_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Apply the conditions, the sort order and the limit."""
        rows = map(self.versions.record, rows)
        if self._compared_columns:
            rows = self._count_nans(rows)
        if self._conditions:
            rows = (row for row in rows if all(accepts(row.get(name)) for name, accepts in self._conditions))
        if not self._sort:
            return islice(rows, self._limit)
        # Sorting by a result or a measurement ranks tasks, and a task that failed must not rank as best.
        descriptive_columns = {
            *IDENTITY_COLUMNS,
            *self.parameters,
            "state",
            "reason",
            ERROR_COLUMN,
            *CODE_COLUMNS,
        }
        key = compile_sort_key(self._sort, any(name not in descriptive_columns for name, _ in self._sort))
        return iter(sorted(rows, key=key) if self._limit is None else heapq.nsmallest(self._limit, rows, key))
