"""A job's page: its steps, and the map, run times and task table of one step."""

import json

from farm.client.job import Job
from farm.display.steps import describe_dependencies, describe_scheduling
from farm.model.records import JobStatus, StepStatus
from farm.monitor import charts
from farm.monitor.pages.base import Action, Page, TemplateVariables, apply_action
from farm.monitor.queries import get_step, read_job
from farm.monitor.summary import COMPLETED_STATES
from farm.monitor.task_map import TaskMap
from farm.protocol.monitoring import (
    MAX_TASK_STATES,
    DescribeStep,
    ExplainPendingSteps,
    ReadRunTimes,
    ReadTaskRecords,
)

_MAX_EXPLAINED_STEPS = 8
_TASKS_PER_PAGE = 15


def _choose_default_step(job: JobStatus) -> StepStatus:
    """Return the first step that has failures, or else the first that is in progress."""
    for state in ("failed", "unknown", "running", "queued", "held"):
        for step in job.steps:
            if state in step.counts:
                return step
    return job.steps[0]


class StepPage(Page):
    """A page about the tasks that the query arguments `step`, `from` and `count` select."""

    def read_task_map(self, job: JobStatus) -> TaskMap:
        step_name = self.get_text_argument("step")
        step = get_step(job, step_name) if step_name else _choose_default_step(job)
        start = self.get_integer_argument("from", 1, step.total) - 1
        count = self.get_integer_argument("count", MAX_TASK_STATES, MAX_TASK_STATES)
        return TaskMap.read_states(self.client, job.job, step, range(start, min(start + count, step.total)))


class JobPage(StepPage):
    template = "farm-job.html"

    def read_variables(self, job_id: str) -> TemplateVariables:
        job, transport = read_job(self.client, int(job_id)), self.client.transport
        task_map = self.read_task_map(job)
        step, counts = task_map.step, task_map.counts
        state = self.get_text_argument("state") if self.get_text_argument("state") in counts else None
        pagination = self.get_pagination(counts[state] if state else len(task_map.ordinals), _TASKS_PER_PAGE)
        [records] = transport.send(ReadTaskRecords([task_map.select_rows(state, pagination.rows)]))
        run_times = transport.send(ReadRunTimes(task_map.select_sample(COMPLETED_STATES)))
        explained_steps = job.steps if len(job.steps) <= _MAX_EXPLAINED_STEPS else [step]
        description = transport.send(DescribeStep(job.job, step.name))
        details = [
            ("sweep", description.sweep),
            ("directory", description.directory),
            *describe_scheduling(description.scheduling),
            *describe_dependencies(step.after[:_MAX_EXPLAINED_STEPS]),
        ]
        return {
            "job": job,
            "summary": self.context.summary.jobs.get(job.job),
            "graph": charts.build_graph(job),
            "pending_reasons": transport.send(
                ExplainPendingSteps(job.job, [step.name for step in explained_steps])
            ),
            "can_retry": not description.is_calls,
            "is_hidden": description.is_hidden,
            "step": step,
            "command": description.command,
            "details": [(name, value) for name, value in details if value],
            "ordinals": task_map.ordinals,
            "max_map_size": MAX_TASK_STATES,
            "map_data": json.dumps(task_map.build_map_data(self.client)._asdict(), separators=(",", ":")),
            "counts": counts,
            "run_times": sorted(run_time.seconds for run_time in run_times),
            "bins": charts.build_histogram(run_times),
            "state": state,
            "pagination": pagination,
            "tasks": records.tasks,
        }


class JobAction(Action):
    def perform_action(self, job_id: str, action: str) -> str:
        return apply_action(Job(self.client.transport, read_job(self.client, int(job_id)).job), action)
