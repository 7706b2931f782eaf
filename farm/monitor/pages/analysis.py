"""A step's failure groups and result plot. They are fetched separately, being slower than the job's page."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from farm.model.result_groups import COUNT_COLUMN, STATISTICS, get_key_column, group_rows
from farm.model.result_ordering import compile_sort_key
from farm.model.result_values import ERROR_COLUMN, CodeVersions, Row, parse_number
from farm.model.selectors import format_step_selector
from farm.monitor.pages.base import TemplateVariables
from farm.monitor.pages.job import StepPage
from farm.monitor.plot import Plot, Point, build_plot, parse_coordinate
from farm.monitor.queries import read_job
from farm.monitor.rows import format_task_url
from farm.monitor.summary import COMPLETED_STATES, count_completed
from farm.monitor.task_map import TaskMap
from farm.protocol.monitoring import GroupSampledFailures, ReadSampledResults

_MAX_AXIS_OPTIONS = 100
_MAX_RANKED_ROWS = 8
_MAX_GROUPS = 20


class Axis(NamedTuple):
    """The column that an axis shows, and the columns that the user can select."""

    column: str
    options: list[str]


class ResultGroups(NamedTuple):
    """Statistics of the plotted result for each value of some parameters, in the order of the ranking."""

    keys: Axis
    """Its options are comma-separated lists, as `farm results --group-by` takes them."""
    columns: list[str]
    rows: list[Row]
    total: int


@dataclass(frozen=True)
class ResultAnalysis:
    """The plot and the ranking of sampled results. Each row is paired with the URL of its task."""

    x_axis: Axis
    y_axis: Axis
    is_descending: bool
    plot: Plot | None
    columns: list[str]
    ranked_rows: list[tuple[str, Row]]
    malformed_rows: list[tuple[str, Row]]
    exclusion_counts: Counter[str]
    sample_size: int
    completed_count: int
    groups: ResultGroups | None


def _is_numeric(value: object) -> bool:
    return isinstance(value, float) or parse_number(value) is not None


def _find_exclusion_reason(row: Row, column: str) -> str | None:
    """Return why the value of `row` in `column` is neither plotted nor ranked, or None if it is."""
    value = row.get(column)
    if row["state"] != "succeeded":
        return "failed"
    if parse_coordinate(value) is not None:
        return None
    if value != value:
        return "with NaN"
    return "with an infinite or too large value" if _is_numeric(value) else "without a number"


class AnalysisFragment(StepPage):
    template = "farm-analysis.html"

    def _get_axis(self, argument: str, options: list[str]) -> Axis:
        column = self.get_text_argument(argument)
        return Axis(column if column in options else options[0], options)

    def _group_results(
        self,
        rows: list[Row],
        parameters: list[str],
        column: str,
        version_columns: list[str],
        descending: bool,
    ) -> ResultGroups | None:
        varying = [name for name in parameters if len({row[name] for row in rows}) > 1][:_MAX_AXIS_OPTIONS]
        # Omitting one parameter averages over it. The default omits the last, which is typically a seed.
        all_but_one = [",".join(name for name in varying if name != omitted) for omitted in reversed(varying)]
        options = list(dict.fromkeys(filter(None, (*all_but_one, *varying, *version_columns))))
        if not options:
            return None
        axis = self._get_axis("group", options)
        keys = axis.column.split(",")
        groups = group_rows(rows, keys, {name for row in rows for name in row} - {column})
        groups.sort(key=compile_sort_key([(f"{column}.mean", descending)], succeeded_first=False))
        statistics = (f"{column}.{name}" for name in STATISTICS)
        columns = list(
            dict.fromkeys([*map(get_key_column, keys), COUNT_COLUMN, *statistics, *version_columns])
        )
        return ResultGroups(axis, columns, groups[:_MAX_GROUPS], len(groups))

    def _analyze_results(self, task_map: TaskMap) -> ResultAnalysis | None:
        results = self.client.transport.send(ReadSampledResults(task_map.select_sample(COMPLETED_STATES)))
        rows = {
            format_task_url(task_map.job, task_map.step.name, ordinal): row
            for ordinal, row in results.rows.items()
            if row["state"] in COMPLETED_STATES
        }
        value_columns = results.value_columns[:_MAX_AXIS_OPTIONS]
        malformed_rows = [(url, row) for url, row in rows.items() if ERROR_COLUMN in row]
        if not (rows and (value_columns or malformed_rows)):
            return None
        numeric_columns = [
            name for name in value_columns if any(_is_numeric(row.get(name)) for row in rows.values())
        ]
        x_options = [*results.parameter_columns[:_MAX_AXIS_OPTIONS], "index"]
        # The first option is the default, so constant parameters go last.
        x_options.sort(key=lambda name: len({row[name] for row in rows.values()}) == 1)
        x_axis = self._get_axis("x", x_options)
        y_axis = self._get_axis("y", [*numeric_columns, "seconds", "max_rss_bytes"])
        is_descending = self.get_text_argument("order") == "highest"
        exclusions = {url: _find_exclusion_reason(row, y_axis.column) for url, row in rows.items()}
        points = [
            Point(url, str(row[x_axis.column]), value)
            for url, row in rows.items()
            if not exclusions[url] and (value := parse_coordinate(row.get(y_axis.column))) is not None
        ]
        ranked_points = sorted(points, key=lambda point: point.value, reverse=is_descending)
        versions = CodeVersions()
        for row in rows.values():
            versions.record(row)
        version_columns = versions.list_varying_columns()
        return ResultAnalysis(
            x_axis=x_axis,
            y_axis=y_axis,
            is_descending=is_descending,
            plot=build_plot(points) if points else None,
            columns=list(
                dict.fromkeys(
                    [
                        "index",
                        *results.parameter_columns[:4],
                        y_axis.column,
                        *value_columns[:3],
                        *version_columns,
                    ]
                )
            ),
            ranked_rows=[(point.url, rows[point.url]) for point in ranked_points[:_MAX_RANKED_ROWS]],
            malformed_rows=malformed_rows,
            exclusion_counts=Counter(filter(None, exclusions.values())),
            sample_size=len(rows),
            completed_count=count_completed(task_map.step.counts),
            groups=self._group_results(
                list(rows.values()), results.parameter_columns, y_axis.column, version_columns, is_descending
            ),
        )

    def read_variables(self, job_id: str) -> TemplateVariables:
        job = read_job(self.client, int(job_id))
        task_map = self.read_task_map(job)
        step = task_map.step
        groups = self.client.transport.send(GroupSampledFailures(task_map.select_sample(["failed"])))
        failed_count = step.counts.get("failed", 0)
        return {
            "job": job,
            "step": step,
            "selector": format_step_selector(job.job, step.name, len(job.steps)),
            "results": self._analyze_results(task_map),
            "groups": groups,
            "failed_count": failed_count,
            # A group's retry command is correct only if the sample contains every failure of the step.
            "has_all_failures": sum(group.count for group in groups) >= failed_count,
        }
