"""Build a step's sweep from its sources, then apply `--where`, `--sample` and `--group-by` in that order."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from farm.errors import InputError
from farm.model.sweep.axes import Axis, TableAxis, Where
from farm.model.sweep.parameters import normalize_parameter_name
from farm.model.sweep.product import Sweep
from farm.model.values import format_names, make_unknown_name_error, prefix_errors
lazy from farm.model.sweep.captures import expand_globs
lazy from farm.model.sweep.grouping import group_axes
lazy from farm.model.sweep.sampling import is_distribution, sample_axes

type SweepReader = Callable[[str], Sweep]
"""A function that returns the sweep of the existing step that a selector names."""

_sweep_reader: ContextVar[SweepReader] = ContextVar("sweep_reader")
_TEMPLATE_OPTIONS = ("shell", "cwd", "stdin", "stdout", "stderr")
_NAME_REFERENCE = re.compile(r"\{([^\W\d][\w -]*)[.:}]|FARM_PARAM_(\w+)")
_TABLE_OPTIONS = ("columns", "encoding", "sheet")


@contextmanager
def use_sweep_reader(reader: SweepReader) -> Iterator[None]:
    """Let the job specifications that are built in this block take their points from existing jobs."""
    with _sweep_reader.set(reader):
        yield


class SweepBuilder:
    """Builds the sweeps of one job's steps, in topological order.

    An option such as `--where` reaches every step of a job file, so a step that it does not apply to ignores
    it. `check_options` rejects it if no step used it.
    """

    def __init__(self) -> None:
        self._sweeps: dict[str, Sweep] = {}
        self._names: set[str] = set()
        self._where_names: set[str] = set()
        self._given_options: set[str] = set()
        self._used_options: set[str] = set()

    def build_sweep(self, step_name: str, options: Mapping[str, Any], directory: str) -> Sweep:
        """Return the sweep of a step. Relative glob patterns are matched in `directory`."""
        self._given_options.update(options)
        self._where_names.update(options.get("where", ()))
        tables = [self._read_table(source, options) for source in options.get("each", ())]
        if "glob" in options:
            tables = expand_globs(tables, options["glob"], directory)
        axes: list[Axis] = [*tables, *options.get("grid", ())]
        warnings = [message for axis in axes if isinstance(axis, TableAxis) for message in axis.warnings]
        axes = self._filter_axes(axes, options.get("where", {}), warnings)
        if "sample" in options and axes:
            self._used_options.update(("sample", "seed"))
            with prefix_errors("--sample"):
                axes = [sample_axes(axes, options["sample"], options.get("seed", 0))]
        elif "sample" not in options:
            warnings += (
                f"--grid {axis.names[0]} is passed to tasks as text; add --sample N to draw values from it"
                for axis in options.get("grid", ())
                if axis.count == 1 and is_distribution(axis)
            )
        if "group_by" in options:
            with prefix_errors("--group-by"):
                axes += self._filter_axes(
                    self._get_upstream_axes(options, axes), options.get("where", {}), warnings
                )
                axes = [group_axes(axes, options["group_by"], _find_used_names(options))]
        sweep = self._sweeps[step_name] = Sweep(options.get("array"), axes)
        sweep.warnings = warnings
        return sweep

    def check_options(self) -> None:
        """Reject the options that had no effect on any step."""
        for name in sorted(self._where_names - self._names):
            if name + "_" not in self._names:
                with prefix_errors("--where"):
                    raise make_unknown_name_error("parameter", name, self._names)
        requirements = {"sample": "--grid, --each or --glob", "seed": "--sample"}
        requirements |= dict.fromkeys(_TABLE_OPTIONS, "--each with a file")
        for name, requirement in requirements.items():
            if name in self._given_options and name not in self._used_options:
                raise InputError(f"--{name} requires {requirement}; add that option or omit --{name}")

    def _read_table(self, source: Any, options: Mapping[str, Any]) -> TableAxis:
        if isinstance(source, TableAxis):
            return source
        self._used_options.update(_TABLE_OPTIONS)
        with prefix_errors("--each"):
            table: TableAxis = source.read_table(*map(options.get, _TABLE_OPTIONS))
        return table

    def _filter_axes(self, axes: Sequence[Axis], where: Where, warnings: list[str]) -> list[Axis]:
        self._names.update(name for axis in axes for name in axis.names)
        return [_filter_axis(axis, where, warnings) for axis in axes]

    def _get_upstream_axes(self, options: Mapping[str, Any], own_axes: Sequence[Axis]) -> list[Axis]:
        """Return the axes of the first `--after-each` target that defines the keys which `own_axes` lack."""
        own_names = {name for axis in own_axes for name in axis.names}
        missing_keys = {key for key in options["group_by"] if own_names.isdisjoint((key, key + "_"))}
        targets = [*options.get("after_each", ()), *options.get("after_each_any", ())]
        if not (own_axes or targets):
            raise InputError("there is nothing to group; add --each, --glob, --grid or --after-each")
        axes: list[Axis] = []
        for target in targets if missing_keys else ():
            upstream = self._sweeps[target] if target in self._sweeps else _read_existing_sweep(target)
            axes = [axis for axis in upstream.axes if not own_names.issuperset(axis.names)]
            if missing_keys <= set(upstream.names):
                break
        return axes


def _read_existing_sweep(selector: str) -> Sweep:
    if (reader := _sweep_reader.get(None)) is None:
        raise InputError(
            f"the points of job {selector} are in the store; submit with Client.submit, submit_steps or "
            "submit_file, which can read them"
        )
    return reader(selector)


def _filter_axis(axis: Axis, where: Where, warnings: list[str]) -> Axis:
    """Return the rows of `axis` that `where` accepts, and warn about each value that matches no row."""
    conditions = {name if name in axis.names else name + "_": texts for name, texts in where.items()}
    conditions = {name: texts for name, texts in conditions.items() if name in axis.names}
    if not conditions:
        return axis
    rows = [axis.get_row(position) for span in axis.find_positions(conditions) for position in span]
    if not rows:
        text = " and ".join(f"{name}={format_names(texts)}" for name, texts in conditions.items())
        raise InputError(f"--where: no point has {text}, so there would be no tasks")
    filtered = TableAxis.from_rows(axis.names, rows, axis.list_names)
    for name, texts in conditions.items():
        values = set(filtered.iter_column(name))
        parts = (part for text in texts if text not in values for part in text.split(","))
        if unmatched := [p for p in parts if p not in values and not filtered.find_positions({name: [p]})]:
            warnings.append(f"--where: no selected point has {name}={format_names(unmatched)}")
    return filtered


def _find_used_names(options: Mapping[str, Any]) -> set[str]:
    """Return the names that the step refers to, as placeholders or as FARM_PARAM_ variables."""
    texts = [
        *options.get("command", ()),
        *options.get("env", {}).values(),
        *options.get("input_file", ()),
        *options.get("output_file", ()),
        *(options.get(name, "") for name in _TEMPLATE_OPTIONS),
    ]
    return {
        normalize_parameter_name(placeholder or variable)
        for text in texts
        for placeholder, variable in _NAME_REFERENCE.findall(text)
    }
