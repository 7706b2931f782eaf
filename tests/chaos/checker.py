"""Compare the execution log that the tasks wrote with the records in the store."""

import re
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from farm.store import claims
from farm.store.connection import StoreConnection
from tests.chaos.calls import outcome_matches_record
from tests.chaos.testbed import list_task_processes
from workers import processes

JOBS = "no acknowledged job lost, and none duplicated"
RECORDS = "no false or missing record"
OUTPUT = "no output lost by a task that succeeded"
CANCELLATION = "no cancelled task started or continued"
EXCLUSIVITY = "no two copies running at once"
ORDER = "no task started before its dependencies ended"
FUTURES = "no future with a wrong value, or inconsistent with its record"
CLEANUP = "nothing left running or stuck"
INVARIANTS = (JOBS, RECORDS, OUTPUT, CANCELLATION, EXCLUSIVITY, ORDER, FUTURES, CLEANUP)

CLOCK_TOLERANCE_SECONDS = 0.25
MAX_RERUNS = 3


@dataclass(slots=True)
class Execution:
    """An attempt according to the execution log."""

    node: str
    runner: str
    first_line: int
    started_at: float
    last_line: int = 0
    last_logged_at: float = 0
    ended: bool = False


@dataclass
class Report:
    """The violations by invariant, and counts of what was checked."""

    violations: dict = field(default_factory=dict)
    tasks: Counter = field(default_factory=Counter)
    attempts: Counter = field(default_factory=Counter)
    futures: Counter = field(default_factory=Counter)
    started_count: int = 0

    def expect(self, condition, invariant, *detail):
        if not condition:
            self.violations.setdefault(invariant, []).append(" ".join(map(str, detail)))


def read_execution_log(path, report):
    """Return each task's executions by attempt number, and the line number of each job's cancellation."""
    executions, cancelled = defaultdict(dict), {}
    for line_number, line in enumerate(path.read_text().splitlines(), 1):
        event, *fields = line.split()
        if event == "cancelled":
            cancelled[int(fields[0])] = line_number
        elif event != "fault":
            job, step, index, number, node, runner, timestamp = fields
            task_executions = executions[int(job), step, int(index)]
            if event == "start":
                report.expect(int(number) not in task_executions, RECORDS, "an attempt ran twice:", line)
                task_executions[int(number)] = Execution(node, runner, line_number, float(timestamp))
            execution = task_executions[int(number)]
            execution.last_line, execution.last_logged_at = line_number, float(timestamp)
            execution.ended = event == "end"
            report.expect(
                int(number) == max(task_executions),
                EXCLUSIVITY,
                f"line {line_number} overlaps a later attempt:",
                line,
            )
    return executions, cancelled


def check_attempt(report, name, attempt, execution, exit_code, killed_runners):
    def expect(condition, message):
        report.expect(condition, RECORDS, name, message, attempt, execution)

    exited = attempt.state == "succeeded" or attempt.reason == "exit"
    expect(attempt.reason in (None, "exit", "lost"), "has an unexpected reason:")
    if exited:
        expect(
            execution and execution.ended and attempt.exit_code == exit_code,
            "has an exit that is not in the log:",
        )
        expect((attempt.state == "succeeded") == (attempt.exit_code == 0), "has the wrong state:")
    if execution is None:
        return
    expect(attempt.node == execution.node, "has the wrong node:")
    if attempt.ended_at is None:
        expect(
            attempt.reason == "lost" and execution.runner in killed_runners,
            "has no end time although its runner was not killed:",
        )
    else:
        start_error = attempt.started_at.timestamp() - execution.started_at
        end_error = execution.last_logged_at - attempt.ended_at.timestamp()
        expect(max(start_error, end_error) < CLOCK_TOLERANCE_SECONDS, "has the wrong start or end time:")


def check_task(report, plan, task, executions, killed_runners):
    name = f"{task.job}:{task.step}.{task.index}"
    report.tasks[task.state] += 1
    report.expect(task.final, CLEANUP, name, "is", task.state)
    numbers = [attempt.number for attempt in task.attempts]
    report.expect(executions.keys() <= set(numbers), RECORDS, name, "has no record of", executions)
    for attempt in task.attempts:
        report.attempts[attempt.reason or attempt.state] += 1
        check_attempt(
            report,
            name,
            attempt,
            executions.get(attempt.number),
            plan.get_exit_code(task.index),
            killed_runners,
        )
    loss_count = sum(attempt.reason == "lost" for attempt in task.attempts[:-1])
    last = task.attempts[-1] if task.attempts else None
    if task.state == "succeeded":
        is_valid_state = last and last.state == "succeeded"
    elif task.reason == "lost":
        output_failed = "output" in (task.message or "")
        is_valid_state = output_failed or "no_rerun" in plan.options or len(numbers) > MAX_RERUNS
    elif task.state == "cancelled":
        is_valid_state = task.index in plan.cancelled
    else:
        is_valid_state = task.state != "failed" or task.reason == "exit"
    report.expect(
        is_valid_state and loss_count <= MAX_RERUNS + 1, RECORDS, name, "should not be", task, task.attempts
    )
    if "no_rerun" in plan.options:
        report.expect(len(executions) <= 1, EXCLUSIVITY, name, "was rerun:", executions)


def check_job(report, plan, job, executions, cancel_line, last_lines, killed_runners):
    tasks = {(task.step, task.index): task for task in job.tasks()}
    report.expect(
        len(tasks) == plan.size * (1 + plan.has_downstream_step), JOBS, plan, "has", len(tasks), "tasks"
    )
    output = defaultdict(bytes)
    for chunk in job.filter(state="succeeded").output():
        output[chunk.task.step, chunk.task.index] += chunk.data
    for (step, index), task in tasks.items():
        task_executions, name = executions.pop((job.id, step, index), {}), f"{job.id}:{step}.{index}"
        report.started_count += bool(task_executions)
        check_task(report, plan, task, task_executions, killed_runners)
        if task.state == "succeeded":
            expected = f"{job.id} {step} {index} {task.attempt}".encode()
            report.expect(output[step, index].strip() == expected, OUTPUT, name, output[step, index])
        dependency = (job.id, index) if step == "down" else plan.after
        unmet = step == "down" and tasks["up", index].state != "succeeded"
        report.expect(
            unmet or task.state != "skipped", RECORDS, name, "was skipped although its dependency succeeded"
        )
        for execution in task_executions.values():
            report.expect(
                not unmet and execution.first_line > last_lines.get(dependency, 0), ORDER, name, execution
            )
            if index in plan.cancelled and cancel_line:
                report.expect(
                    execution.last_line < cancel_line,
                    CANCELLATION,
                    name,
                    execution,
                    "after line",
                    cancel_line,
                )
            for key in (job.id, (job.id, index))[: 1 + (step == "up")]:
                last_lines[key] = max(last_lines.get(key, 0), execution.last_line)


def check_executor(report, plan, job, outcomes, executions, killed_runners):
    tasks = {task.index: task for task in job.tasks()}
    report.expect(job.status().final, CLEANUP, "the executor of job", job, "has not ended")
    for task in tasks.values():
        task_executions = executions.pop((job.id, task.step, task.index), {})
        report.started_count += bool(task_executions)
        check_task(report, plan, task, task_executions, killed_runners)
    for index, outcome_kind, detail in outcomes or ():
        report.futures[outcome_kind] += 1
        task = tasks.pop(index, None)
        report.expect(
            outcome_matches_record(outcome_kind, detail, task),
            FUTURES,
            f"{job}.{index}",
            outcome_kind,
            detail,
            task,
        )
    report.expect(not tasks, FUTURES, "job", job, "has calls whose futures never ended:", *list(tasks)[:5])


def find_leftovers(testbed, connection):
    found = []
    for node in testbed.nodes:
        found += [
            f"{node.name} holds {claim}" for claim in claims.read_node_claims(connection, node.name).values()
        ]
        node_pids = {
            node.supervisor.pid,
            *node.find_processes("agent"),
            *node.find_processes("celery"),
            *processes.list_process_trees(node.find_processes("runner")),
        }
        found += [f"{node.name} runs process {pid}" for pid in node.list_pids() if pid not in node_pids]
        found += [
            f"{node.name} runs a task" for pid in node.find_processes("runner") if list_task_processes(pid)
        ]
    call_keys = testbed.redis.keys("farm:calls:*") + testbed.redis.keys("farm:call_results:*")
    found += [f"no TTL on key {key.decode()}" for key in call_keys if testbed.redis.ttl(key) == -1]
    found += [
        f"{node.name} is {node.state}"
        for node in testbed.client.nodes()
        if node.state not in ("up", "drained")
    ]
    return found


def check_invariants(testbed, workload, calls, faults):
    report, connection = Report(), StoreConnection(testbed.url)
    deadline = time.monotonic() + 30
    while (leftovers := find_leftovers(testbed, connection)) and time.monotonic() < deadline:
        time.sleep(0.2)
    report.expect(not leftovers, CLEANUP, *leftovers)
    for problem in testbed.client.check():
        report.expect(False, RECORDS, problem)
    for node in testbed.nodes:
        log = node.log.read_text()
        report.expect(testbed.password not in log, CLEANUP, node.log.name, "shows the password")
        # A child process of the supervisor that crashes logs its name, as in "farm-runner failed".
        report.expect(not re.search(r"farm-\w+ failed", log), CLEANUP, node.log.name, "shows a crash")

    executions, cancelled = read_execution_log(testbed.execution_log, report)
    job_ids_by_name, last_lines = defaultdict(list), {}
    for status in testbed.client.select().jobs():
        job_ids_by_name[status.name].append(status.job)
    for plan in workload.plans:
        ids = job_ids_by_name[plan.name]
        report.expect(ids == [plan.job] if plan.job else len(ids) <= 1, JOBS, plan, "is stored as", ids)
        for job in map(testbed.client.job, ids):
            check_job(report, plan, job, executions, cancelled.get(job.id), last_lines, faults.killed_runners)
    status = calls.process.poll()
    report.expect(status == 0, CLEANUP, f"the submitter's status is {status}: see {calls.log.name}")
    for plan, outcomes in calls.read_executor_reports():
        check_executor(
            report, plan, testbed.client.job(plan.job), outcomes, executions, faults.killed_runners
        )
    report.expect(not executions, JOBS, "tasks ran that the store does not have:", *list(executions)[:5])
    return report
