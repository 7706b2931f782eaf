"""`GroupedResults`: statistics of the results for each value of some columns."""

from collections.abc import Iterable, Iterator

from farm.client.arguments import Words
from farm.client.results import Results, parse_sort, split_names
from farm.client.transport import Transport
from farm.errors import InputError
from farm.model.result_groups import COUNT_COLUMN, STATISTICS, get_key_column, group_rows
from farm.model.result_ordering import compile_condition, compile_sort_key
from farm.model.result_values import BUILT_IN_COLUMNS, CODE_COLUMNS, Row
from farm.model.values import make_unknown_name_error
from farm.protocol.query import TaskQuery


class GroupedResults:
    """An iterable of dicts with the keys, `count`, and `NAME.mean`, `.std`, `.min` and `.max` of each result.

    A condition on a statistic or on `count` selects groups. Any other selects tasks before they are grouped.
    """

    def __init__(
        self,
        transport: Transport,
        query: TaskQuery,
        keys: Words,
        sort: Words,
        filter: Words,
        limit: int | None,
    ) -> None:
        if limit is not None and limit < 0:
            raise InputError(f"--limit {limit} is below zero; give a number of rows")
        task_conditions, group_conditions = [], []
        for text in [filter] if isinstance(filter, str) else filter:
            name, accepts = compile_condition(text)
            if name == COUNT_COLUMN or ("." in name and name.rpartition(".")[2] in STATISTICS):
                group_conditions.append((name, accepts))
            else:
                task_conditions.append(text)
        self.tasks = Results(transport, query, (), task_conditions, None)
        """The ungrouped table."""
        self.tasks.check_columns(key_names := split_names(keys))
        rows = group_rows(self.tasks, key_names, (*BUILT_IN_COLUMNS, *self.tasks.parameters))
        names = (*map(get_key_column, key_names), COUNT_COLUMN, *(name for row in rows for name in row))
        self.columns = [
            *(name for name in dict.fromkeys(names) if name not in CODE_COLUMNS or name in key_names),
            *(name for name in self.tasks.versions.list_varying_columns() if name not in key_names),
        ]
        """The columns in display order."""
        order = parse_sort(sort)
        # Until a task has succeeded, the names of the statistics are unknown.
        if any(row[COUNT_COLUMN] for row in rows):
            self.check_columns(name for name, _ in (*order, *group_conditions))
        rows = [row for row in rows if all(accepts(row.get(name)) for name, accepts in group_conditions)]
        self._rows = sorted(rows, key=compile_sort_key(order, succeeded_first=False))[:limit]

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    def check_columns(self, names: Iterable[str]) -> None:
        """Raise InputError if one of `names` is not a column."""
        for name in names:
            if name not in self.columns and name not in CODE_COLUMNS:
                raise make_unknown_name_error("column", name, self.columns)
