"""`Client`: the entry point of the Python API, which every front end uses."""

import getpass
import os
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, Unpack

from farm.client.arguments import Where, Words, parse_filters
from farm.client.job import Job
from farm.client.selection import Selection
from farm.client.transport import Transport
from farm.embedded import settings
from farm.errors import FarmError, InputError
from farm.model.job.parent import get_parent_task
from farm.model.records import NodeStatus, Purge, ServerInfo, StepPreview, Usage
from farm.model.selectors import parse_selector
from farm.protocol.query import TaskQuery
lazy from farm.client import node_control
lazy from farm.client.archive import purge_jobs, write_backup
lazy from farm.client.in_process import InProcessTransport
lazy from farm.client.socket_transport import SocketTransport
lazy from farm.client.submission import prepare_submission
lazy from farm.embedded import lifecycle
lazy from farm.embedded.inherited_limits import find_higher_limits
lazy from farm.model.accounts import get_account_name
lazy from farm.model.config import Config
lazy from farm.model.job.job_file import load_job_file
lazy from farm.model.job.options import SubmitOptions
lazy from farm.model.job.spec import JobSpec
lazy from farm.model.job.sweep_builder import use_sweep_reader
lazy from farm.model.sweep.product import Sweep
lazy from farm.protocol.admin import CheckStore, GetServerInfo
lazy from farm.protocol.config import ApplyConfig, GetConfig
lazy from farm.protocol.nodes import ListNodes
lazy from farm.protocol.selection import FindJobs, ListJobNames, ResolveSelectors
lazy from farm.protocol.submission import PreviewJob, SubmitJobs


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        return str(os.getuid())


class Client:
    """A thread-safe and fork-safe client of one farm. It connects on first use.

    The farm is the one at `url`, FARM_URL or the `url` of the user's farm.toml. Without any of them it is
    the shared farm at FARM_SOCKET, or else the embedded farm, which a submission starts if necessary. Jobs
    belong to `owner`, by default this user. On a shared farm, only an administrator may name another user.
    """

    def __init__(self, url: str | None = None, *, owner: str | None = None) -> None:
        url = url or settings.get_configured_url()
        socket_path = None if url else settings.find_server_socket()
        self._is_embedded = not (url or socket_path)
        self._limits_checked = False
        self.transport: Transport
        if socket_path:
            self.url, self.owner = "", owner or get_account_name()
            self.transport = SocketTransport(socket_path, owner)
            return
        self.url = url or settings.get_embedded_url()
        self.owner = owner or _get_user_name()
        remedy = "start it with `farm up`, or set FARM_URL" if self._is_embedded else None
        self.transport = InProcessTransport(self.url, self.owner, remedy=remedy)

    def __repr__(self) -> str:
        return f"<farm.Client of {self.transport.address}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. Submitted jobs continue."""
        self.transport.close()

    def submit(self, command: Sequence[object] | None = None, **options: Unpack[SubmitOptions]) -> Job:
        """Submit a job of one step. The options are those of `farm submit`, with underscores."""
        with use_sweep_reader(self.read_sweep):
            return self.submit_spec(JobSpec.single(command, **options))

    def submit_steps(self, steps: Mapping[str, Mapping[str, Any]], **options: Unpack[SubmitOptions]) -> Job:
        """Submit a job of named steps, each a mapping of `command` and options, as in a job file."""
        with use_sweep_reader(self.read_sweep):
            return self.submit_spec(JobSpec.of_steps(steps, **options))

    def submit_file(self, path: str | os.PathLike[str], **options: Unpack[SubmitOptions]) -> Job:
        """Submit a job file. `options` override those in the file."""
        with use_sweep_reader(self.read_sweep):
            return self.submit_spec(load_job_file(path, **options))

    def read_sweep(self, selector: str) -> Sweep:
        """Return the sweep of the one step that `selector` names."""
        self.start_embedded()
        steps = list(self.select(selector).read_step_details())
        if len(steps) != 1:
            raise InputError(f"{selector} selects {len(steps):,} steps; name one, as in 12:align")
        return steps[0].detail.sweep

    def resubmit(self, selection: object, **options: Unpack[SubmitOptions]) -> Job:
        """Submit a new job with the tasks of one old job. `selection` is a Selection or a selector."""
        selected = selection if isinstance(selection, Selection) else self.select(selection)
        return self.submit_spec(selected.build_spec(**options))

    def submit_spec(self, spec: JobSpec) -> Job:
        """Submit a job atomically."""
        return self.submit_many([spec])[0]

    def submit_many(self, specs: Iterable[JobSpec]) -> list[Job]:
        """Submit several jobs in order. All are validated before the first is submitted."""
        specs = list(specs)
        self.start_embedded()
        submissions = [prepare_submission(self.transport, spec) for spec in specs]
        try:
            submitted = self.transport.send(SubmitJobs(submissions, get_parent_task()))
        except FarmError as error:
            if count := len(error.submitted):
                error.add_note(
                    f"The first {count:,} of the jobs exist: this error's `submitted` has their ids."
                )
            raise
        # The embedded farm's server may still be starting.
        for job in () if self._is_embedded else submitted:
            if job.lacks_server:
                job.warnings.append("notifications wait until a server runs; see `farm server start`")
        return [
            Job(
                self.transport,
                job.job_id,
                job.warnings if job.existed else spec.warnings + job.warnings,
                job.completion_position,
            )
            for spec, job in zip(specs, submitted, strict=True)
        ]

    def preview(self, spec: JobSpec) -> list[StepPreview]:
        """Validate a job and describe what each step would run, without submitting or starting anything."""
        offline = self._is_embedded and not self.transport.is_reachable()
        return self.transport.send(
            PreviewJob(prepare_submission(self.transport, spec, offline=offline), offline)
        )

    def start_embedded(self, *, quietly: bool = False) -> None:
        """Start the embedded farm if it is down, or restart it if its limits are below this process's."""
        if not self._is_embedded:
            return
        if self.transport.is_reachable():
            if not self._limits_checked and find_higher_limits(settings.get_host_home()):
                lifecycle.start_farm(explicit=False)
            self._limits_checked = True
        elif lifecycle.start_farm(explicit=False) and not quietly:
            print("farm: started the embedded farm; `farm down` stops it", file=sys.stderr)

    def select(
        self,
        *selectors: object,
        user: str | None = None,
        where: Where = (),
        state: Words = (),
        reason: Words = (),
        ran_on: Words = (),
        cause: Words = (),
        live: bool = False,
    ) -> Selection:
        """Return the tasks that `selectors` match, such as `12`, `"12:align.1-9"`, `"last"` or `"sweep-*"`.

        Names and patterns match the jobs of `user` (`"all"` for everybody). A selector that matches nothing
        raises NotFoundError. Without selectors, all jobs of `user` are selected, or with `live` those that
        have not ended.
        """
        filters = parse_filters(where, state, reason, ran_on, cause)
        if not selectors:
            job_parts = self.find_jobs(user, live=live).query.job_parts
            return Selection(self.transport, TaskQuery(job_parts, filters), new_jobs_of=user or self.owner)
        texts = [parse_selector(selector).text for selector in selectors]
        selection = Selection(self.transport, self.transport.send(ResolveSelectors(texts, user, filters)))
        if not selection.is_whole_jobs:
            selection.report_wait()  # Resolving the selectors has read the tasks' states.
        return selection

    def find_jobs(
        self,
        user: str | None = None,
        names: Collection[str] | Callable[[str], bool] = (),
        *,
        live: bool = False,
        since: datetime | None = None,
    ) -> Selection:
        """Select every job of `user` whose name is in `names` or satisfies it, reading only indexes.

        `live` omits the jobs that have ended. With `since`, jobs that ended earlier may be omitted.
        """
        since = since and since.astimezone()
        if callable(names):
            names_by_id = self.transport.send(ListJobNames(user, live, since))
            job_ids = [job_id for job_id, name in names_by_id.items() if names(name)]
        else:
            job_ids = self.transport.send(FindJobs(user, tuple(names), live, since))
        return Selection(self.transport, TaskQuery.from_job_ids(job_ids))

    def job(self, selector: object) -> Job:
        """Return the one job that an id, a name or `"last"` selects."""
        selection = self.select(selector)
        if not selection.is_whole_jobs:
            raise InputError(f"{selector} is a part of a job: use select for steps and tasks")
        if len(job_ids := selection.job_ids) > 1:
            raise InputError(f"{selector} means {len(job_ids)} jobs: give an id, or use select")
        return Job(self.transport, job_ids[0])

    def nodes(self) -> list[NodeStatus]:
        """Return every node with its allocations. Each batch of 2,000 running tasks is read atomically."""
        return self.transport.send(ListNodes())

    def drain(
        self,
        name: str,
        reason: str | None = None,
        *,
        at: object = None,
        until: object = None,
        wait: bool = False,
    ) -> None:
        """Let nodes finish their running tasks and start no others until they are resumed.

        In every method for nodes, `name` may be a host range such as `calc[1-3]`. The times `at` and `until`
        schedule a maintenance window. With `wait`, this returns once the nodes are drained and idle.
        """
        node_control.drain_nodes(self.transport, name, reason, at, until, wait=wait)

    def restart_node(self, name: str, wait: bool = True) -> None:
        """Make nodes restart with their options and the installed version. Their tasks keep running."""
        node_control.restart_nodes(self.transport, name, wait=wait)

    def resume(self, name: str) -> None:
        """Let a drained node start tasks again."""
        node_control.set_node_states(self.transport, name, "resume")

    def stop_node(self, name: str, now: bool = False, wait: bool = True) -> None:
        """Make a node exit after its running tasks or, with `now`, requeue them and exit."""
        node_control.stop_nodes(self.transport, name, now=now, wait=wait)

    def remove_node(self, name: str) -> None:
        """Remove a stopped or silent node. The attempts that it was running are recorded as lost."""
        node_control.set_node_states(self.transport, name, "remove")

    def config(self) -> Config:
        """Return the farm-wide groups, templates, limits and settings."""
        return self.transport.send(GetConfig())[1]

    def apply_config(self, config: Config) -> None:
        """Replace the farm-wide configuration. Running nodes apply it without a restart."""
        self.transport.send(ApplyConfig(config))

    def set_config(self, key: str, value: object) -> None:
        """Change one setting, such as `lease` or `groups.fast`, without undoing a concurrent change."""
        while True:
            revision, config = self.transport.send(GetConfig())
            if self.transport.send(ApplyConfig(config.with_setting(key, value), revision)):
                return

    def usage(self, by: str = "owner", since: object = None, until: object = None) -> list[Usage]:
        """Return the resource usage of all users' jobs. `Selection.usage` describes the arguments."""
        return self.select(user="all").usage(by, since, until, purged_user="all")

    def backup(self, path: str | os.PathLike[str], *, with_output: bool = False) -> int:
        """Write a consistent snapshot of the store to a new private file, and return its size.

        `with_output` makes it a ZIP file that also has the output in the head's blob store.
        """
        return write_backup(self.transport, path, with_output=with_output)

    def purge(
        self,
        *selectors: object,
        user: str | None = None,
        older_than: object = None,
        export: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
    ) -> Purge:
        """Delete ended jobs and their logs, except those that a live job depends on.

        `older_than` counts from a job's end. The jobs' records are first written to the new file `export`.
        """
        if not selectors and older_than is None:
            raise InputError("say which jobs to purge: a selector, --older-than, or '*' for all yours")
        return purge_jobs(self.select(*selectors, user=user), older_than, export, dry_run)

    def check(self) -> list[str]:
        """Return a message for each invariant that the store violates. The list should be empty."""
        return self.transport.send(CheckStore())

    def server(self) -> ServerInfo:
        """Return the Redis server's version and the settings that affect durability."""
        return self.transport.send(GetServerInfo())
