"""`farm results`."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any

import typer

from farm.cli.listing import (
    Column,
    OutputFormat,
    format_csv_lines,
    format_table_lines,
    get_json_encoder,
    with_output_format,
    write_lines,
)
from farm.cli.selection import FilterOptions, Selectors, with_filters
from farm.display.text import format_bytes, format_count, format_seconds
from farm.display.warnings import print_warning
lazy from farm.client.grouped_results import GroupedResults
lazy from farm.client.results import Results, split_names
lazy from farm.model.result_values import CPU_COLUMN, Row


@with_output_format
@with_filters
def list_results(
    filters: FilterOptions,
    output_format: OutputFormat,
    selectors: Selectors = None,
    sort: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN,...", help="Sort columns; `-accuracy` sorts in descending order."),
    ] = None,
    conditions: Annotated[
        list[str] | None,
        typer.Option("--filter", metavar="TEST", help="Only rows that pass, as in 'loss<0.5'. Repeatable."),
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Only the first N rows.")] = None,
    columns: Annotated[str | None, typer.Option(metavar="COLUMN,...", help="Only these columns.")] = None,
    group_by: Annotated[
        str | None,
        typer.Option(metavar="KEY,...", help="One row per value, with statistics over its succeeded tasks."),
    ] = None,
) -> None:
    """List each task's parameters, outcome and results.

    A task's results are the JSON object that it wrote to the file `$FARM_RESULT`. If that is malformed, the
    column `result_error` gives the reason. Sorting by a result, time or memory lists the succeeded tasks
    first. A running task shows its usage and result so far. If the tasks ran different code, the columns
    `code.digest` and `code.commit` identify the versions.

    Examples:
        farm results last
        farm results sweep --filter 'loss<0.5' --sort -accuracy --limit 10
        farm results sweep --group-by lr --sort loss.mean
        farm results sweep --csv > sweep.csv
    """
    selection, selected_columns = filters.select_required(selectors), split_names(columns or ())
    if group_by is not None:
        groups = selection.results(sort or (), conditions or (), limit, group_by=group_by)
        _write_groups(groups, selected_columns, output_format)
        if "code.digest" not in split_names(group_by):
            _warn_of_versions(groups.tasks, f"--group-by {group_by},code.digest separates them")
        return
    table = selection.results(sort or (), conditions or (), limit)
    table.check_columns(selected_columns)
    malformed_count = 0

    # The header needs all rows, since the last one may introduce a column.
    source_rows = iter(table) if selected_columns or output_format == "json" else table.spool_rows()

    def iterate_rows() -> Iterator[Row]:
        nonlocal malformed_count
        for row in source_rows:
            malformed_count += "result_error" in row
            yield row

    if output_format == "json":
        projected = (
            ({name: row.get(name) for name in selected_columns} for row in iterate_rows())
            if selected_columns
            else iterate_rows()
        )
        write_lines(map(_format_json_line, projected))
    elif output_format == "csv":
        names = selected_columns or table.columns
        write_lines(format_csv_lines(names, (map(row.get, names) for row in iterate_rows())))
    else:
        layout = [Column(name, partial(_format_cell, name)) for name in selected_columns] or _build_columns(
            table
        )
        write_lines(format_table_lines(layout, iterate_rows()))
    if malformed_count:
        column = "result_error" if selected_columns or output_format in ("json", "csv") else "PROBLEM"
        print_warning(
            f"{format_count(malformed_count, 'task')} left a malformed result; the column {column} says how"
        )
    _warn_of_versions(table, "the column code.digest identifies each")
    for name, count in table.nan_counts.items():
        print_warning(
            f"{format_count(count, 'task')} left NaN in {name}; NaN sorts last and passes only != filters"
        )


def _warn_of_versions(table: Results, remedy: str) -> None:
    if "code.digest" in table.versions.list_varying_columns():
        print_warning(f"the tasks ran different versions of their code; {remedy}")


def _write_groups(groups: GroupedResults, selected_columns: list[str], output_format: OutputFormat) -> None:
    groups.check_columns(selected_columns)
    names = selected_columns or groups.columns
    if output_format == "json":
        write_lines(_format_json_line({name: row.get(name) for name in names}) for row in groups)
    elif output_format == "csv":
        write_lines(format_csv_lines(names, (map(row.get, names) for row in groups)))
    else:
        layout = [Column(name, partial(_format_cell, name), right=True) for name in names]
        write_lines(format_table_lines(layout, groups))


def _quote_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return get_json_encoder()(value)
    if isinstance(value, dict):
        return {name: _quote_non_finite(each) for name, each in value.items()}
    return list(map(_quote_non_finite, value)) if isinstance(value, list) else value


def _format_json_line(row: Row) -> str:
    """Encode `row`. NaN and Infinity become strings, because strict JSON parsers reject them as numbers."""
    line = get_json_encoder()(row)
    return get_json_encoder()(_quote_non_finite(row)) if "NaN" in line or "Infinity" in line else line


def _format_cell(name: str, row: Row) -> str:
    value = row.get(name)
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:.6g}" if isinstance(value, float) else get_json_encoder()(value)


def _build_columns(table: Results) -> list[Column]:
    def create_formatter(name: str) -> Callable[[Row], str]:
        return partial(_format_cell, name)

    return [
        Column("TASK", table.format_selector),
        *(Column(name, create_formatter(name)) for name in table.parameters),
        Column("STATE", create_formatter("state")),
        Column("TIME", lambda row: format_seconds(row["seconds"]), right=True, optional=True),
        Column("CPU", lambda row: format_seconds(row.get(CPU_COLUMN)), right=True),
        Column("MEMORY", lambda row: format_bytes(row["max_rss_bytes"]), right=True, optional=True),
        *(Column(name, create_formatter(name), right=True) for name in table.values),
        *(Column(name, create_formatter(name)) for name in table.versions.list_varying_columns()),
        Column("PROBLEM", lambda row: row.get("result_error") or row["reason"] or ""),
    ]
