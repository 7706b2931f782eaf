"""A task's page: its attempts, resource usage, result and output."""

import shlex
from concurrent.futures import ThreadPoolExecutor

from farm.errors import NotFoundError
from farm.model.records import Attempt, Task
from farm.model.result_values import ERROR_COLUMN
from farm.monitor.pages.base import Action, Page, TemplateVariables, apply_action
from farm.monitor.queries import get_step, read_job, read_task, select_task
from farm.monitor.rows import TaskLocator
from farm.protocol.monitoring import PENDING_STATES, DescribeTask, ReadSampledResults, TaskSet


def _parse_locator(job_id: str, step: str, position: str) -> TaskLocator:
    return TaskLocator(int(job_id), step, int(position) - 1)


class TaskPage(Page):
    template = "farm-task.html"

    def get_selected_attempt(self, task: Task) -> Attempt | None:
        """Return the attempt that the query argument `attempt` selects, or else the latest."""
        number = self.get_text_argument("attempt")
        matches = (attempt for attempt in task.attempts if str(attempt.number) == number)
        return next(matches, task.attempts[-1] if task.attempts else None)

    def read_variables(self, *path_arguments: str) -> TemplateVariables:
        locator = _parse_locator(*path_arguments)
        job = read_job(self.client, locator.job)
        step, task = get_step(job, locator.step), read_task(self.client, locator)
        description = self.client.transport.send(DescribeTask(*locator))
        results = self.client.transport.send(ReadSampledResults(TaskSet.from_ordinal(*locator)))
        row = results.rows[task.ordinal]
        details = {name: getattr(description, name) for name in ("directory", "stdin", "stdout", "stderr")}
        if attempt := self.get_selected_attempt(task):
            details |= {"code digest": attempt.code_digest, "git commit": attempt.git_commit}
        return {
            "job": job,
            "total": step.total,
            "task": task,
            "selected_attempt": attempt,
            "command": shlex.join(description.argv),
            "details": {name: value for name, value in details.items() if value},
            "result": {name: row[name] for name in (*results.value_columns, ERROR_COLUMN) if name in row},
            "pending_reasons": select_task(self.client, task).why() if task.state in PENDING_STATES else [],
            "can_retry": not description.is_call,
        }


class OutputFragment(TaskPage):
    """The output is fetched separately, so that an unresponsive node does not delay the task's page."""

    template = "farm-output.html"
    thread_pool = ThreadPoolExecutor(16)

    def read_variables(self, *path_arguments: str) -> TemplateVariables:
        locator = _parse_locator(*path_arguments)
        attempt = self.get_selected_attempt(read_task(self.client, locator))
        if attempt is None:
            raise NotFoundError("this task has not started")
        return {
            "view": self.context.log_cache.read_tail(self.client, locator, attempt.number),
            "attempt": attempt,
        }


class TaskAction(Action):
    def perform_action(self, job_id: str, step: str, position: str, action: str) -> str:
        task = read_task(self.client, _parse_locator(job_id, step, position))
        return apply_action(select_task(self.client, task), action)
