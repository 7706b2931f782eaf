"""Builds a flat row for each task from its parameters, its outcome and what it wrote to FARM_RESULT."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain

from farm.model.result_ordering import compile_condition
from farm.model.result_values import (
    BUILT_IN_COLUMNS,
    CODE_COLUMNS,
    CPU_COLUMN,
    ERROR_COLUMN,
    Row,
    parse_result,
)
from farm.model.states import FINAL_STATES
from farm.model.sweep.axes import group_into_ranges
from farm.service.selection_reader import StepSelection, prefetch_pages
from farm.store import attempts, tasks

_RESULTS_PER_READ = 1000


class ResultReader:
    """Reads the rows of the selected tasks. `parameters` lists the columns that hold parameters."""

    def __init__(self, selections: Iterable[StepSelection]) -> None:
        self._selections = [selection for selection in selections if selection.has_tasks()]
        self._parameter_columns = {
            name: f"param.{name}" if name in BUILT_IN_COLUMNS else name
            for selection in self._selections
            for name in selection.detail.sweep.names
        }
        self.parameters = list(self._parameter_columns.values())
        self._reserved = BUILT_IN_COLUMNS.union(self.parameters)

    def iter_value_columns(self) -> Iterator[str]:
        """Yield each column that holds results once, in the order of first occurrence."""
        seen = {ERROR_COLUMN}
        for selection in self._selections:
            for batch in batched(
                chain.from_iterable(selection.read_ordinals()), _RESULTS_PER_READ, strict=False
            ):
                for raw in filter(None, tasks.read_results(selection.connection, selection.step.id, batch)):
                    if not seen.issuperset(cells := parse_result(raw, self._reserved)):
                        yield from (name for name in cells if name not in seen)
                        seen.update(cells)

    def iter_rows(self) -> Iterator[Row]:
        """Yield the rows in the order of the tasks."""
        return (row for step in prefetch_pages(self._selections) for _, row in self._read_step_rows(step))

    def select_matching(self, conditions: Sequence[str]) -> Iterator[StepSelection]:
        """Yield each step's tasks whose rows pass all `conditions`, such as `loss>2`."""
        predicates = list(map(compile_condition, conditions))
        for selection in self._selections:
            if ordinals := [
                ordinal
                for ordinal, row in self._read_step_rows(selection)
                if all(accepts(row.get(name)) for name, accepts in predicates)
            ]:
                yield selection.with_ordinals(group_into_ranges(ordinals))

    def _read_step_rows(self, selection: StepSelection) -> Iterator[tuple[int, Row]]:
        sweep, job_id, step = selection.detail.sweep, selection.job.status.job, selection.step
        columns = [self._parameter_columns[name] for name in sweep.names]
        for page, ordinals in selection.read_pages("all"):
            latest = page.latest
            results = (
                tasks.read_results(selection.connection, step.id, ordinals)
                if latest
                else [None] * len(ordinals)
            )
            for ordinal, raw in zip(ordinals, results, strict=True):
                (index, params), state = sweep.get_point(ordinal), page.get_state(ordinal)
                row: Row = {"job": job_id, "step": step.status.name, "index": index}
                row.update(zip(columns, params.values(), strict=False))
                header, record = latest.get(ordinal, (None, None))
                row["state"] = state
                row["reason"] = attempts.get_reason(record) if record and state == "failed" else None
                row["seconds"] = record and attempts.get_duration(record)
                row["max_rss_bytes"] = record and attempts.get_peak_memory(record)
                if header and record and state == "running":
                    row["seconds"] = max(0, time.time() - header.claimed / 1e6)
                if record and record.cpu is not None:
                    row[CPU_COLUMN] = record.cpu / 1e6
                if record and record.code:
                    row.update(zip(CODE_COLUMNS, attempts.get_code_version(record), strict=True))
                # A requeued task still has the result of its previous attempt, which must not be shown.
                if raw and (state in FINAL_STATES or ordinal in page.with_live_results):
                    row.update(parse_result(raw, self._reserved))
                yield ordinal, row
