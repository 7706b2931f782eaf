"""Handlers of `farm.protocol.monitoring`."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import chain

from farm.errors import InputError, NotFoundError
from farm.model.result_values import BUILT_IN_COLUMNS
from farm.model.states import VIEWS
from farm.protocol.monitoring import (
    MAX_TASK_STATES,
    PENDING_STATES,
    STATE_LETTERS,
    CodeChange,
    DescribeStep,
    DescribeTask,
    EventPosition,
    ExplainPendingSteps,
    GetEventPosition,
    GetStoreClock,
    GroupSampledFailures,
    ListQueues,
    ListRecentJobs,
    OutputBatch,
    QueueStatus,
    ReadOutputBatch,
    ReadRunTimes,
    ReadSampledResults,
    ReadStateChanges,
    ReadTaskIndices,
    ReadTaskRecords,
    ReadTaskStates,
    RecentJobs,
    RunTime,
    SearchJobs,
    StateChanges,
    StepDescription,
    StepKey,
    TaskDescription,
    TaskRecords,
    TaskResults,
    TaskSet,
    TaskStates,
)
from farm.protocol.query import Filters
from farm.protocol.reports import FailureGroup
from farm.service.access import HIDDEN
from farm.service.dispatch import Access, Principal, handles
from farm.service.explanations import explain_job
from farm.service.failures import group_failures
from farm.service.monitoring_tasks import read_steps, select_task, select_task_set, select_task_sets
from farm.service.output_reader import FileAccess, OutputReader
from farm.service.result_reader import ResultReader
from farm.service.selection_reader import StepSelection
from farm.store import events, indexes, jobs, nodes
from farm.store.claims import read_store_time
from farm.store.connection import StoreConnection
from farm.store.scripts import PAGE_SIZE

# Beyond this many reads of the event stream, rereading the jobs is cheaper than catching up.
_MAX_EVENT_READS = 5
_OUTPUT_BATCH_BYTES = 4 << 20
_OUTPUT_BATCH_SECONDS = 0.15
_LETTER_TABLES = {
    view: str.maketrans({code: STATE_LETTERS[state] for code, state in states.items()})
    for view, states in VIEWS.items()
}


@handles(SearchJobs, Access.ANYONE)
def search_jobs(connection: StoreConnection, principal: Principal, request: SearchJobs) -> list[int]:
    words = request.text.casefold().split()
    job_ids: list[int] = []
    for owner in jobs.list_owners(connection):
        if not words:
            job_ids += jobs.list_owned_jobs(connection, owner)
            continue
        job_ids += (
            job_id
            for name, job_id in jobs.list_job_names(connection, owner)
            if all(word in name.casefold() or word in (owner.casefold(), str(job_id)) for word in words)
        )
    return sorted(job_ids, reverse=True)


@handles(ListRecentJobs, Access.ANYONE)
def list_recent_jobs(
    connection: StoreConnection, principal: Principal, request: ListRecentJobs
) -> RecentJobs:
    # Live jobs are read first, so a job that ends between the two reads is in at least one list.
    return RecentJobs(
        jobs.list_live_jobs(connection), indexes.find_jobs_ended_since(connection, request.since)
    )


@handles(GetStoreClock, Access.ANYONE)
def get_store_clock(connection: StoreConnection, principal: Principal, request: GetStoreClock) -> float:
    return read_store_time(connection)


@handles(GetEventPosition, Access.ANYONE)
def get_event_position(
    connection: StoreConnection, principal: Principal, request: GetEventPosition
) -> EventPosition:
    return EventPosition(*events.read_last_position(connection))


def _parse_step_id(step_id: str) -> StepKey:
    job_id, _, step_number = step_id.partition(":")
    return StepKey(int(job_id), int(step_number) - 1)


@handles(ReadStateChanges, Access.ANYONE)
def read_state_changes(
    connection: StoreConnection, principal: Principal, request: ReadStateChanges
) -> StateChanges:
    position, job_ids, code_changes = request.after, set[int](), list[CodeChange]()
    for _ in range(_MAX_EVENT_READS):
        if (entries := events.read_events(connection, position, 0)) is None:
            break
        for entry in entries:
            for step_id, first, codes in entry.codes:
                step, offset = _parse_step_id(step_id), first % PAGE_SIZE
                code_changes.append(CodeChange(step, entry.node, first - offset, offset, codes))
                job_ids.add(step.job)
            job_ids.update(_parse_step_id(step_id).job for step_id, _ in entry.views)
            job_ids.update(job_id for job_id, _ in entry.jobs)
        position = EventPosition(*entries[-1].position) if entries else position
        if len(entries) < events.MAX_ENTRIES_PER_READ:
            return StateChanges(position, sorted(job_ids), code_changes)
    return StateChanges(EventPosition(*events.read_last_position(connection)), has_gap=True)


@handles(ListQueues, Access.ANYONE)
def list_queues(connection: StoreConnection, principal: Principal, request: ListQueues) -> list[QueueStatus]:
    consumers = Counter({"group.all": 0})
    for node in nodes.read_node_records(connection):
        if (state := nodes.get_node_state(node)) != "stopped":
            consumers.update(dict.fromkeys(node["queues"], int(state not in ("silent", "starting"))))
    lengths = nodes.read_queue_lengths(connection, sorted(consumers))
    return [QueueStatus(name, length, consumers[name]) for name, length in lengths.items()]


def _read_state_letters(selection: StepSelection) -> Iterator[str]:
    counts = selection.step.status.counts
    if len(counts) <= 1:
        # All tasks of the step have the same state, so no page needs to be read.
        yield from (STATE_LETTERS[state] * sum(map(len, selection.iter_points())) for state in counts)
        return
    for page, ordinals in selection.read_pages():
        letters = page.codes.translate(_LETTER_TABLES[page.view])
        for ordinal in page.unknown:
            offset = ordinal - page.first
            letters = letters[:offset] + STATE_LETTERS["unknown"] + letters[offset + 1 :]
        yield letters[ordinals[0] - page.first : ordinals[-1] + 1 - page.first]


@handles(ReadTaskStates, Access.ANYONE)
def read_task_states(
    connection: StoreConnection, principal: Principal, request: ReadTaskStates
) -> TaskStates:
    tasks = TaskSet(request.job, request.step, [request.ordinals])
    selection = select_task_set(connection, tasks, MAX_TASK_STATES)
    return TaskStates("".join(_read_state_letters(selection)), PAGE_SIZE)


@handles(ReadTaskIndices, Access.ANYONE)
def read_task_indices(
    connection: StoreConnection, principal: Principal, request: ReadTaskIndices
) -> list[list[int]]:
    return [
        [selection.detail.sweep.get_point(ordinal)[0] for ordinal in chain(*selection.iter_points())]
        if selection
        else []
        for selection in select_task_sets(connection, request.task_sets)
    ]


@handles(ReadRunTimes, Access.ANYONE)
def read_run_times(connection: StoreConnection, principal: Principal, request: ReadRunTimes) -> list[RunTime]:
    return [
        RunTime((task.ended_at - task.started_at).total_seconds(), task.state)
        for task in select_task_set(connection, request.tasks).read_tasks(with_attempts=False)
        if task.state in ("succeeded", "failed") and task.started_at and task.ended_at
    ]


def _read_records(selection: StepSelection | None) -> TaskRecords:
    # The job may be purged while its tasks are being read.
    with suppress(NotFoundError):
        if selection:
            sweep = selection.detail.sweep
            return TaskRecords(list(selection.read_tasks()), sweep.array is not None and bool(sweep.axes))
    return TaskRecords([])


@handles(ReadTaskRecords, Access.ANYONE)
def read_task_records(
    connection: StoreConnection, principal: Principal, request: ReadTaskRecords
) -> list[TaskRecords]:
    return [_read_records(selection) for selection in select_task_sets(connection, request.task_sets)]


@handles(DescribeStep, Access.ANYONE)
def describe_step(
    connection: StoreConnection, principal: Principal, request: DescribeStep
) -> StepDescription:
    selection = select_task_set(connection, TaskSet(request.job, request.step, []))
    detail, is_calls = selection.detail, selection.step.calls
    if not principal.can_access(selection.job):
        return StepDescription(HIDDEN, "", "", detail.terms, is_calls, is_hidden=True)
    # The sweep of a step of calls is a placeholder that has every possible index.
    sweep = "" if is_calls else detail.sweep.text
    return StepDescription(detail.launch.text, detail.launch.cwd, sweep, detail.terms, is_calls)


@handles(DescribeTask, Access.OWNER)
def describe_task(
    connection: StoreConnection, principal: Principal, request: DescribeTask
) -> TaskDescription:
    selection = select_task(connection, request.job, request.step, request.ordinal)
    index, params = selection.detail.sweep.get_point(request.ordinal)
    invocation = selection.detail.launch.compile_invocation(request.job)(index, params)
    return TaskDescription(
        list(invocation.argv),
        invocation.cwd,
        invocation.stdin,
        invocation.stdout,
        invocation.stderr,
        selection.step.calls,
    )


@handles(ExplainPendingSteps, Access.ANYONE)
def explain_pending_steps(
    connection: StoreConnection, principal: Principal, request: ExplainPendingSteps
) -> list[str]:
    pending = [
        replace(step, filters=Filters(states=PENDING_STATES))
        for (_, name), step in read_steps(connection, {request.job}).items()
        if name in request.steps and principal.can_access(step.job)
    ]
    return list(explain_job(pending[0].job, pending)) if pending else []


@handles(GroupSampledFailures, Access.OWNER)
def group_sampled_failures(
    connection: StoreConnection, principal: Principal, request: GroupSampledFailures
) -> list[FailureGroup]:
    return group_failures([select_task_set(connection, request.tasks)])


@handles(ReadSampledResults, Access.OWNER)
def read_sampled_results(
    connection: StoreConnection, principal: Principal, request: ReadSampledResults
) -> TaskResults:
    selection = select_task_set(connection, request.tasks)
    reader = ResultReader([selection])
    rows = dict(zip(chain(*selection.iter_points()), reader.iter_rows(), strict=True))
    names = dict.fromkeys(name for row in rows.values() for name in row)
    values = [name for name in names if name not in BUILT_IN_COLUMNS and name not in reader.parameters]
    return TaskResults(rows, reader.parameters, values)


@handles(ReadOutputBatch, Access.OWNER)
def read_output_batch(
    connection: StoreConnection, principal: Principal, request: ReadOutputBatch
) -> OutputBatch:
    if any(offset < 0 for offset in request.offsets.values()):
        raise InputError("output offsets must not be negative")
    selection = select_task(connection, request.job, request.step, request.ordinal)
    [task] = selection.read_tasks()
    attempt = next((attempt for attempt in task.attempts if attempt.number == request.attempt), None)
    if attempt is None:
        raise NotFoundError(f"task {task.selector} has no attempt {request.attempt}")
    chunks, offsets, size = list[tuple[str, bytes]](), dict(request.offsets), 0
    deadline = time.monotonic() + _OUTPUT_BATCH_SECONDS
    with closing(OutputReader(connection, principal, ("stdout", "stderr"), attempt.number)) as reader:
        for output in reader.read_attempt(selection, task, attempt, offsets, FileAccess.DIRECT):
            chunks.append((output.stream, output.data))
            size += len(output.data)
            if size >= _OUTPUT_BATCH_BYTES or time.monotonic() > deadline:
                return OutputBatch(chunks, offsets, has_more=True, is_complete=False)
    return OutputBatch(
        chunks, offsets, has_more=False, is_complete=attempt.state not in ("running", "unknown")
    )
