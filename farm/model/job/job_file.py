"""Load job files: TOML whose keys are option names, with one table under `steps` for each step."""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from farm.errors import InputError
from farm.model import limits
from farm.model.job.options import OPTIONS, SubmitOptions, parse_keys, parse_options
from farm.model.job.spec import JobSpec, ParsedOptions, check_steps, merge_options, parse_command
from farm.model.toml_files import read_toml
from farm.model.values import prefix_errors


def load_job_file(path: str | os.PathLike[str], **overrides: Unpack[SubmitOptions]) -> JobSpec:
    """Load the job file at `path`. `overrides` take precedence over its top-level and step options."""
    path = os.fspath(path)
    parsed_overrides = parse_options(overrides)
    with prefix_errors(path):
        document = read_toml(path)
        tables = document.pop("steps", None)
        stem = "".join(filter(str.isprintable, os.path.splitext(os.path.basename(path))[0]))
        job_options = {"name": stem[: limits.NAME_LENGTH]} | _parse_table(document, "steps")
        if tables is None:
            return JobSpec.from_parsed_options(_apply_overrides([job_options], parsed_overrides)[0], None)
        if "command" in job_options:
            raise InputError("command is outside the steps; move it under [steps.NAME]")
        check_steps(tables)
        step_defaults = {key: value for key, value in job_options.items() if OPTIONS[key].scope == "step"}
        steps = []
        for name, table in tables.items():
            with prefix_errors(f"steps.{name}"):
                steps.append(merge_options(step_defaults, _parse_table(table)))
        step_overrides = {
            key: value for key, value in parsed_overrides.items() if OPTIONS[key].scope == "step"
        }
        job_options = {
            key: value
            for key, value in merge_options(job_options, parsed_overrides).items()
            if _applies_to_job(key)
        }
        return JobSpec.from_parsed_options(
            job_options, dict(zip(tables, _apply_overrides(steps, step_overrides), strict=True))
        )


def _applies_to_job(key: str) -> bool:
    return OPTIONS[key].scope == "job" or key in ("env", "clean_env")


def _parse_table(table: Mapping[str, Any], *extra_keys: str) -> ParsedOptions:
    with prefix_errors("command"):
        command = parse_command(table.get("command"))
    options = {key: value for key, value in table.items() if key != "command"}
    return parse_keys(options, ("command", *extra_keys)) | command


def _apply_overrides(steps: list[ParsedOptions], overrides: ParsedOptions) -> list[ParsedOptions]:
    """Apply `overrides` to each of `steps`.

    An overriding grid parameter replaces the values in the steps that have it. If no step has it, it is added
    to all.
    """
    axes = {axis.names: axis for axis in overrides.get("grid", ())}
    present = {axis.names for step in steps for axis in step.get("grid", ())}
    added = [axis for axis in overrides.get("grid", ()) if axis.names not in present]
    return [
        merge_options(step, overrides)
        | {"grid": [axes.get(axis.names, axis) for axis in step.get("grid", ())] + added}
        for step in steps
    ]
