"""qdel, qhold, qrls, qalter and qmod. They also accept PBS ids, and print nothing for PBS jobs."""

import re
from dataclasses import dataclass, field

from farm import Client, Selection
from farm.dialects import rows
from farm.dialects.commands import print_error
from farm.dialects.formatting import format_task_ranges
from farm.dialects.pbs.ids import parse_id
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError
from farm.model.records import JobStatus
lazy from farm.dialects.alter import alter_job
lazy from farm.dialects.builder import JobBuilder
lazy from farm.dialects.gridengine import resources as gridengine
lazy from farm.dialects.pbs import resources as pbs
lazy from farm.dialects.site import Site

QDEL = Syntax("words", "-u= -t=", ignored="-f -W= -x -p")
QHOLD = Syntax("words", "-u= -t=", ignored="-h=")
QALTER = Syntax(
    "words",
    "-l= -q= -pe== -p= -tc= -h= -u=",
    ignored="-m= -M= -A= -P= -R= -js= -w=",
    rejected={
        "-N= -o= -e= -hold_jid= -hold_jid_ad= -W=": "that is fixed at submission; submit the job again"
    },
)
QMOD = Syntax(
    "words",
    "-cj/-c -rj/-r",
    ignored="-f",
    rejected={
        "-sj -usj": "use qhold, or -rj to requeue",
        "-d -e": "use `farm node drain` and `farm node resume`",
    },
)
_ID = re.compile(r"([0-9]{1,15})(?:\.([0-9][0-9:-]*))?")
_ATTRIBUTE_NAMES = {
    "-l": "hard resource list",
    "-q": "hard queue list",
    "-pe": "slot range",
    "-tc": "task concurrency",
}


@dataclass
class Targets:
    """The unfinished jobs and tasks that a command selects. `failed` is set if an operand matches none.

    For a whole job only its status is read, so that listing its tasks does not delay a cancel.
    """

    client: Client
    jobs: dict[str, JobStatus] = field(default_factory=dict)
    """Each selector, mapped to the status of its job."""
    task_rows: dict[str, list[rows.Row]] = field(default_factory=dict)
    """The unfinished rows of each selector that has task indices."""
    failed: bool = False

    @classmethod
    def resolve(cls, parsed: ParsedOptions) -> Targets:
        """Look up the operands, `-u` and `-t`, and print a message for each that matches nothing."""
        targets, users, tasks = cls(Client()), parsed.reject_empty_values().get_list("-u"), parsed.get("-t")
        operands = [
            item for operand in parsed.operands for item in re.findall(r"(?:\[[^]]*]|[^,])+", operand)
        ]
        if not operands and not users:
            raise UsageError("no job is named; give ids, names or -u USER")
        if len(parsed.get_all("-t")) > 1 or (tasks and not re.fullmatch("[0-9][0-9:,-]*", tasks)):
            raise UsageError("give one -t, as in -t 2-5; for tasks of several jobs write 1.2-5 3.4")
        ids = {operand: operand if _ID.fullmatch(operand) else parse_id(operand) for operand in operands}
        job_ids = {int(selector.partition(".")[0]) for selector in ids.values() if selector}
        selection = rows.select_existing(targets.client, job_ids)
        statuses = {job.job: job for job in selection.jobs()} if selection else {}
        for operand, selector in (ids or {"*": None}).items():
            if selector:
                job_id, _, id_tasks = selector.partition(".")
                targets._add_id(operand, statuses.get(int(job_id)), id_tasks or tasks)
            elif jobs := rows.find_jobs_by_name(targets.client, operand, users, live=True):
                if not sum(targets._add_job(job, tasks) for job in jobs):
                    targets._report_missing(f'job "{operand}" task "{tasks}" does not exist')
            elif operands:
                targets._report_missing(
                    f"The job {operand} of user(s) {','.join(users) or targets.client.owner} does not exist"
                )
            else:
                targets._report_missing(
                    f"There is no job registered for the following users: {','.join(users)}"
                )
        return targets

    def _add_job(self, job: JobStatus, tasks: str | None) -> bool:
        selector = f"{job.job}.{tasks}" if tasks else str(job.job)
        if job.final:
            return False
        if tasks:
            selection = rows.try_select(self.client, selector)
            if not (live_rows := list(rows.list_rows(selection)) if selection else []):
                return False
            self.task_rows[selector] = live_rows
        self.jobs[selector] = job
        return True

    def _add_id(self, operand: str, job: JobStatus | None, tasks: str | None) -> None:
        if job and self._add_job(job, tasks):
            return
        job_id = operand.partition(".")[0]
        if not _ID.fullmatch(operand):
            print_error(f"Unknown Job Id {operand}")
            self.failed = True
        elif job and tasks:
            self._report_missing(f'job "{job_id}" task "{tasks}" does not exist')
        else:
            self._report_missing(f'denied: job "{job_id}" does not exist')

    def _report_missing(self, message: str) -> None:
        print(message)
        self.failed = True

    def select_all(self) -> Selection | None:
        """Return one selection of all targets, so that a change applies to them atomically."""
        return rows.select_existing(self.client, self.jobs)

    def get_reported_jobs(self) -> dict[str, JobStatus]:
        """Return the jobs for which a confirmation is printed. PBS commands are silent on success."""
        return {key: job for key, job in self.jobs.items() if job.labels.get("dialect") != "pbs"}


def qdel(args: list[str]) -> int:
    """Cancel all selected jobs and tasks atomically."""
    targets = Targets.resolve(QDEL.parse(args, interspersed=True))
    client, reported_jobs = targets.client, targets.get_reported_jobs()
    running_job_ids = {
        job.job for job in reported_jobs.values() if not job.counts.keys().isdisjoint(rows.RUNNING)
    }
    nodes = client.nodes() if running_job_ids else []
    if selection := targets.select_all():
        selection.cancel(wait=False)
    running, user = rows.find_running_rows(client, running_job_ids, nodes), client.owner
    for selector, job in reported_jobs.items():
        if job.state == "cancelling":
            print(f"job {job.job} is already in deletion")
            continue
        task_rows = targets.task_rows.get(selector, [])
        running_rows = (
            [row for row in task_rows if row.state in rows.RUNNING] if task_rows else running.get(job.job, [])
        )
        for row in running_rows:
            description = (
                f"job-array task {job.job}.{row.indices[0][0]}" if row.is_array else f"job {job.job}"
            )
            print(f"{user} has registered the {description} for deletion")
        pending = [span for row in task_rows if row.state in rows.PENDING for span in row.indices]
        if sum(map(len, pending)) == 1:
            print(f"{user} has deleted job-array task {job.job}.{pending[0][0]}")
        elif pending:
            print(f"{user} has deleted job-array tasks {format_task_ranges(pending)} of job {job.job}")
        elif not task_rows and not (running_rows and job.counts.keys().isdisjoint(rows.PENDING)):
            print(f"{user} has deleted job {job.job}")
    return int(targets.failed)


def _change_hold(targets: Targets, *, hold: bool) -> None:
    if selection := targets.select_all():
        (selection.hold if hold else selection.release)()
    for selector in targets.get_reported_jobs():
        print(f"modified hold of job{'-array task' * ('.' in selector)} {selector}")


def qhold(args: list[str], *, hold: bool = True) -> int:
    """Hold jobs or, if `hold` is False, release them."""
    targets = Targets.resolve(QHOLD.parse(args, interspersed=True))
    _change_hold(targets, hold=hold)
    return 3 * targets.failed


def qrls(args: list[str]) -> int:
    """Release held jobs."""
    return qhold(args, hold=False)


def qalter(args: list[str]) -> int:
    """Change the scheduling options of tasks that have not started."""
    parsed = QALTER.parse(args, interspersed=True)
    targets = Targets.resolve(parsed)
    if not parsed.options:
        raise UsageError("there is nothing to alter; give an option such as -l or -p")
    site = Site(targets.client)
    if any(flag in parsed for flag in (*_ATTRIBUTE_NAMES, "-p")):
        for selector, job in targets.jobs.items():
            builder, is_pbs = JobBuilder("gridengine"), job.labels.get("dialect") == "pbs"
            (pbs if is_pbs else gridengine).apply_options(parsed, builder, site)
            # Grid Engine reports success for a started job too. PBS reports an error.
            if not alter_job(targets.client, selector, builder) and is_pbs:
                print_error(f"qalter: job {selector} has started and cannot be modified")
                targets.failed = True
    for selector in targets.get_reported_jobs():
        for flag in filter(parsed.__contains__, _ATTRIBUTE_NAMES):
            print(f"modified {_ATTRIBUTE_NAMES[flag]} of job {selector}")
        if "-p" in parsed:
            print(f"{targets.client.owner} sets scheduling priority of job {selector} to {parsed.get('-p')}")
    if letters := parsed.get("-h"):
        _change_hold(targets, hold=letters.islower() and letters != "n")
    return int(targets.failed)


def qmod(args: list[str]) -> int:
    """Release tasks held by exit code 100 (`-cj`), or requeue running tasks (`-rj`)."""
    parsed = QMOD.parse(args, interspersed=True)
    if "-cj" not in parsed and "-rj" not in parsed:
        raise UsageError("give -cj or -rj, and the jobs")
    targets = Targets.resolve(parsed)
    client = targets.client
    for selector in targets.jobs:
        live_rows = targets.task_rows.get(selector) or list(rows.list_rows(client.select(selector)))
        if "-rj" in parsed:
            client.select(selector).requeue()
            for row in live_rows:
                if row.state in rows.RUNNING:
                    print(f"Pushed rescheduling of job {selector} on host {row.node}")
        elif error_tasks := [f"{row.job.job}.{row.indices[0][0]}" for row in live_rows if row.in_error]:
            client.select(*error_tasks).release()
            print(f"{client.owner} cleared error state of job {selector}")
        else:
            print(f"Job {selector} is not in error state")
            targets.failed = True
    return int(targets.failed)
