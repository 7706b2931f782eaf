"""`farm show` and `farm why`."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Annotated, Any

import typer

from farm.cli.job_columns import JOBS
from farm.cli.listing import get_json_encoder, write_lines
from farm.cli.selection import FilterOptions, Selectors, connect, with_filters
from farm.cli.tasks import TASKS
from farm.display.steps import (
    Detail,
    SourceText,
    describe_dependencies,
    describe_environment,
    describe_invocation,
    describe_paths,
    describe_scheduling,
    write_details,
)
from farm.display.text import (
    describe_reason,
    escape_control_characters,
    format_bytes,
    format_count,
    format_elapsed,
    format_pairs,
    format_seconds,
    format_state_counts,
    format_timestamp,
)
from farm.model.records import Attempt, Task
from farm.protocol.audit import GetCancellation
from farm.protocol.blobs import ListLostOutput
lazy from farm import Job, Selection

type _LostOutput = dict[tuple[int, str, int], dict[int, str]]
"""By job, step and ordinal, the reason for each attempt number."""


@with_filters
def show_details(
    filters: FilterOptions,
    selectors: Selectors = None,
    json: Annotated[bool, typer.Option("--json", help="Write one JSON line per job or task.")] = False,
) -> None:
    """Show a job or a task in full, with every attempt.

    Examples:
        farm show 12
        farm show 12.5
        farm show sweep --where lr=3e-4 --where seed=1
    """
    client = connect()
    selection = filters.select_required(selectors, client)
    if selection.is_whole_jobs:
        jobs = (client.job(job_id) for job_id in selection.job_ids)
        if json:
            write_lines(get_json_encoder()(_build_job_json(job)) for job in jobs)
            return
        for position, job in enumerate(jobs):
            print(end="\n" if position else "")
            _write_job(job)
    elif json:
        losses = _read_lost_output(selection)
        write_lines(get_json_encoder()(_build_task_json(task, losses)) for task in selection.tasks())
    else:
        losses = _read_lost_output(selection)
        steps = lru_cache(maxsize=1)(lambda job_id: client.job(job_id).steps())
        for position, task in enumerate(selection.tasks()):
            print(end="\n" if position else "")
            launch = next(step.launch for step in steps(task.job) if step.name == task.step)
            _write_task(
                task,
                losses,
                describe_invocation(launch.compile_invocation(task.job)(task.index, task.params)),
            )


@with_filters
def explain_state(filters: FilterOptions, selectors: Selectors = None) -> None:
    """Explain why a job or task is pending, or why it failed.

    Examples:
        farm why last
        farm why 12:align.5
    """
    write_lines(map(escape_control_characters, filters.select_required(selectors).why()))


def _read_cancellation(job: Job) -> str | None:
    return job.transport.send(GetCancellation(job.id))


def _read_lost_output(selection: Selection) -> _LostOutput:
    losses: _LostOutput = {}
    for loss in selection.transport.stream(ListLostOutput(selection.query)):
        losses.setdefault((loss.job, loss.step, loss.ordinal), {})[loss.attempt] = loss.message
    return losses


def _build_task_json(task: Task, losses: _LostOutput) -> dict[str, Any]:
    fields = {name: getattr(task, name) for name in (*TASKS.fields, "message", "attempts")}
    return fields | {"attempts_with_lost_output": list(losses.get((task.job, task.step, task.ordinal), ()))}


def _build_job_json(job: Job) -> dict[str, Any]:
    status = job.status()
    steps = [
        {
            "name": step.name,
            "total": step.total,
            "counts": step.counts,
            "command": detail.launch.text,
            "cwd": detail.launch.cwd,
            "stdin": detail.launch.stdin,
            "stdout": detail.launch.stdout,
            "stderr": detail.launch.stderr,
            "parameters": list(detail.sweep.names),
            "after": step.after,
            "cause": step.cause,
            "canary": step.canary,
            "revision": step.revision,
            "terms": detail.terms.to_dict(),
        }
        for step, detail in zip(status.steps, job.steps(), strict=True)
    ]
    fields = {name: getattr(status, name) for name in (*JOBS.fields, "labels")}
    fields |= {"cancelled_by": _read_cancellation(job), "steps": steps, "hooks": job.hooks()}
    if status.total == 1:
        fields["task"] = _build_task_json(next(job.tasks()), _read_lost_output(job))
    return fields


def _write_job(job: Job) -> None:
    status = job.status()
    write_details(
        f"Job {status.job}: {status.state}",
        [
            ("name", status.name),
            ("owner", status.owner),
            ("tasks", format_state_counts(status.counts)),
            ("cancelled by", _read_cancellation(job)),
            ("submitted", format_timestamp(status.submitted_at)),
            ("started", format_timestamp(status.started_at)),
            ("ended", format_timestamp(status.ended_at)),
            ("time", format_elapsed(status.started_at, status.ended_at)),
            ("labels", format_pairs(status.labels)),
            *((f"node {kind}", SourceText(line)) for kind, line in job.get_hook_commands().items()),
        ],
    )
    for step, detail in zip(status.steps, job.steps(), strict=True):
        print()
        write_details(
            f"Step {step.name}: {format_count(step.total, 'task')}",
            [
                ("tasks", format_state_counts(step.counts) if len(status.steps) > 1 else None),
                ("command", SourceText(detail.launch.text)),
                ("parameters", ", ".join(detail.sweep.names)),
                *describe_paths(detail.launch),
                describe_environment(detail.launch),
                *describe_scheduling(detail.terms),
                *describe_dependencies(step.after),
                ("canary", step.canary),
                ("stopped by", step.cause),
            ],
        )
    for hook in job.hooks():
        print()
        write_details(f"Node {hook.kind}: {hook.state}", _describe_attempt(hook))
    if status.total == 1:
        print()
        _write_task(next(job.tasks()), _read_lost_output(job))


def _write_task(task: Task, losses: _LostOutput, invocation: Iterable[Detail] = ()) -> None:
    write_details(
        f"Task {task.selector}: {task.state}",
        [
            ("parameters", format_pairs(task.params)),
            *invocation,
            ("submitted", format_timestamp(task.submitted_at)),
            ("cause", task.message if task.state == "skipped" else None),
        ],
    )
    for attempt in task.attempts:
        loss = losses.get((task.job, task.step, task.ordinal), {}).get(attempt.number)
        write_details(
            f"Attempt {attempt.number}: {attempt.state}", [*_describe_attempt(attempt), ("output", loss)]
        )


def _describe_attempt(attempt: Attempt) -> Iterator[Detail]:
    running = attempt.state == "running"
    yield "reused from", attempt.reused_from and f"job {attempt.reused_from}"
    yield "node", attempt.node
    yield "reason", describe_reason(attempt.reason, attempt.exit_code, attempt.signal)
    yield "message", attempt.message
    yield "started", format_timestamp(attempt.started_at)
    yield "ended", format_timestamp(attempt.ended_at)
    yield "time", format_elapsed(attempt.started_at, None) if running else format_seconds(attempt.seconds)
    yield "code digest", attempt.code_digest
    yield "git commit", attempt.git_commit
    yield "CPUs", attempt.cpus
    yield "GPUs", ",".join(attempt.gpus) or None
    yield "CPU time", format_seconds(attempt.cpu_seconds)
    yield "peak memory", format_bytes(attempt.max_rss_bytes)
