"""`farm logs`."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Annotated

import typer

from farm.cli.selection import FilterOptions, Selectors, connect, with_filters
from farm.display.text import escape_control_characters, format_pairs
from farm.errors import MissingOutputError
from farm.model.records import Output, Task
lazy from farm import Client
lazy from farm.cli.log_tail import read_tail


@with_filters
def print_logs(
    filters: FilterOptions,
    selectors: Selectors = None,
    follow: Annotated[
        bool, typer.Option("-f", "--follow", help="Follow until the tasks have ended.")
    ] = False,
    stderr: Annotated[bool, typer.Option("--stderr", help="Print their stderr, not their stdout.")] = False,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Print this attempt, not the latest.")
    ] = None,
    label: Annotated[bool, typer.Option("--label", help="Begin each line with its task and a tab.")] = False,
    tail: Annotated[
        int | None,
        typer.Option(
            "-n", "--tail", metavar="N", min=0, max=10**9, help="Start at each task's last N lines."
        ),
    ] = None,
) -> None:
    """Print the output of tasks.

    The output is printed unmodified, one task after another. On a terminal, each task gets a heading if there
    are several.

    Examples:
        farm logs 12.5
        farm logs -f last
        farm logs 12 --tail 5
        farm logs 12 --state failed --stderr --label
    """
    client = connect()
    selection = filters.select_required(selectors, client)
    stream = "stderr" if stderr else "stdout"
    if tail is None:
        outputs = selection.output((stream,), attempt, follow)
    else:
        outputs = read_tail(selection, stream, attempt, tail, follow=follow)
    is_terminal = sys.stdout.isatty()
    if label or (is_terminal and selection.progress().total > 1):
        chunks = _label_output(outputs, _create_labeler(client) if label else None)
    else:
        chunks = (output.data for output in outputs)
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        if follow or is_terminal:
            sys.stdout.buffer.flush()


def _format_task_name(task: Task, *, with_params: bool) -> str:
    params = format_pairs(task.params) if with_params else ""
    return escape_control_characters(f"{task.selector} {params}") if params else task.selector


def _create_labeler(client: Client) -> Callable[[Task], str]:
    """Return a function that labels a task: its selector, plus its parameters if its step has an array."""

    @lru_cache
    def get_array_steps(job: int) -> set[str]:
        return {step.name for step in client.job(job).steps() if step.sweep.array is not None}

    return lambda task: _format_task_name(
        task, with_params=bool(task.params) and task.step in get_array_steps(task.job)
    )


def _label_output(outputs: Iterable[Output], label: Callable[[Task], str] | None) -> Iterator[bytes]:
    """Yield the output with `label` before each line or, if that is None, with a heading for each task."""
    current, prefix, missing_newline = None, b"", b""
    try:
        for output in outputs:
            task = output.task
            if (key := (task.job, task.step, task.ordinal)) != current:
                yield missing_newline + (
                    b"" if label else f"==> {_format_task_name(task, with_params=True)} <==\n".encode()
                )
                current, prefix, missing_newline = key, f"{label(task)}\t".encode() if label else b"", b""
            for line in io.BytesIO(output.data) if label else filter(None, [output.data]):
                yield line if missing_newline else prefix + line
                missing_newline = b"" if line.endswith(b"\n") else b"\n"
    except MissingOutputError:
        yield missing_newline
        raise
    yield missing_newline
