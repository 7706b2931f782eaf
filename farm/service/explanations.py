"""Explains why tasks are pending or why they failed, for `farm why`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from farm.display.text import describe_failure, expand_reason
from farm.model.selectors import parse_selector
from farm.model.states import FINAL_STATES
from farm.model.values import MAX_LISTED_NAMES, format_names
from farm.protocol.query import Filters
from farm.service import failures, forecast, lookup, selection_reader
from farm.service.audit import describe_cancellation
from farm.service.placement import explain_placement
from farm.service.selection_reader import StepSelection
from farm.store import jobs, tasks
from farm.store.jobs import JobState

_DEPENDENCIES_PER_READ = 200


def _describe_dependencies(selection: StepSelection) -> Iterator[str]:
    if selection.step.begin:
        yield f"--begin {datetime.fromtimestamp(selection.step.begin):%Y-%m-%d %H:%M:%S}"
    after, owner = selection.step.status.after, selection.job.status.owner
    for start in range(0, len(after), _DEPENDENCIES_PER_READ):
        part = after[start : start + _DEPENDENCIES_PER_READ]
        resolved = [
            lookup.resolve_selector(selection.connection, parse_selector(target), owner) for _, target in part
        ]
        jobs_by_id = {
            job.status.job: job
            for job in jobs.read_jobs(selection.connection, sorted({ids[0] for ids, _ in resolved}))
        }
        for (option, target), (ids, job_part) in zip(part, resolved, strict=True):
            if ids[0] not in jobs_by_id:
                continue
            if option == "after_first_start" and jobs_by_id[ids[0]].status.started_at:
                continue
            upstream_steps = selection_reader.select_steps(
                selection.connection, jobs_by_id[ids[0]], [job_part], Filters()
            )
            counts = sum((upstream.count_states() for upstream in upstream_steps), Counter[str]())
            met_states = (*FINAL_STATES, "running", "unknown") if option == "after_start" else FINAL_STATES
            unfinished = ", ".join(f"{n} {state}" for state, n in counts.items() if state not in met_states)
            if unfinished or (not job_part.step and not upstream_steps[0].job.status.final):
                subject = "partners in job" if option.startswith("after_each") else "job"
                yield f"{subject} {target} ({unfinished or 'finishing'})"


def _describe_failures(selection: StepSelection) -> str:
    groups = failures.group_failures([selection])
    parts = []
    for group in groups[:MAX_LISTED_NAMES]:
        outcome = (
            f"{group.count:,} {describe_failure(group.reason, group.how)}"
            if len(groups) > 1
            else expand_reason(group.how)
        )
        message, common = (
            f" ({group.message})" * bool(group.message),
            f", {group.common}" * bool(group.common),
        )
        remedy = f"; `{group.retry}` runs them again" if group.retry else ""
        parts.append(f"{outcome}{message}{common}{remedy}")
    return "; ".join(parts + ["`farm failures` lists the rest"] * (len(groups) > MAX_LISTED_NAMES))


def _explain_state(selection: StepSelection, state: str, name: str) -> str:
    cause = selection.step.status.cause
    match state:
        case "queued":
            return explain_placement(selection.connection, selection.step.id, selection.detail.terms)
        case "held":
            return f"{cause or 'on hold'}; `farm release {name}` lets them go"
        case "waiting":
            if dependencies := list(islice(_describe_dependencies(selection), 100)):
                return f"for {format_names(dependencies)}"
            if codes := selection.detail.terms.requeue_codes:
                return f"to run again, a few seconds after exit code {' or '.join(map(str, codes))}"
            return "for a dependency that has just ended"
        case "unknown":
            return (
                "the node is silent; they go on or run again when it reports, its lease ends or it is removed"
            )
        case "cancelled":
            cancellation = describe_cancellation(selection.connection, selection.job.status.job)
            return f"last cancelled by {cancellation}" if cancellation else ""
        case "failed":
            return _describe_failures(selection)
        case "skipped" if selection.step.sealed:
            return (
                f"{selection.describe_skip_cause()}; no retry revives those that a cancel has reached since"
            )
        case "skipped":
            retry_hint = (
                "" if selection.detail.launch.calls else "; if that was a failure, its retry revives them"
            )
            return selection.describe_skip_cause() + retry_hint
    return ""


def explain_job(job: JobState, selected: Sequence[StepSelection]) -> Iterator[str]:
    """Yield a line for each state that the selected tasks of each step are in."""
    job_id = job.status.job
    for selection in selected:
        name = selection.step.selector
        if selection.step.open and selection.whole_job:
            yield f"{name}: open for more calls, until its Executor shuts down or is silent for a lease"
        for state, count in selection.count_states().items():
            explanation = _explain_state(selection, state, name)
            yield f"{name}: {count:,} {state}{': ' * bool(explanation)}{explanation}"
        if (expected := forecast.forecast_step(selection)) and expected.left:
            yield f"{name}: {expected}"
    if job.status.state == "finishing":
        yield f"{job_id}: finishing: its --node-release has yet to end on {format_names(sorted(job.hosts))}"
    for hook in tasks.read_hook_attempts(selected[0].connection, job_id) if selected and job.hooks else ():
        if hook.state == "failed":
            detail = hook.message or (
                expand_reason(hook.reason or "") if hook.exit_code is None else f"exit code {hook.exit_code}"
            )
            yield f"{job_id}: --node-{hook.kind} failed on {hook.node}: {detail}"
