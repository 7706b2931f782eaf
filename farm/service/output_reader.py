"""Reads tasks' output from their nodes' logs, and locates their `--stdout` and `--stderr` files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from farm.errors import InputError, MissingOutputError
from farm.model.records import Attempt, Task
from farm.protocol.output import OutputFile, OutputItem
from farm.service.access import Principal
from farm.service.output_loss import LossDetector
from farm.service.selection_reader import StepSelection
from farm.store import logs
from farm.store.connection import StoreConnection

_STREAM_NAMES = {1: "stdout", 2: "stderr"}
_LOG = 0
"""The key of the runner's log in a mapping of offsets. The other keys are file descriptors."""


class FileAccess(Enum):
    """How the files that a job names for its output are read."""

    CLIENT = auto()
    """The client opens a file on its own host, and the node sends any other."""
    NODE = auto()
    """The node sends every file."""
    DIRECT = auto()
    """This process opens a file on its own host, and the node sends any other."""


@dataclass
class _Cursor:
    """How much of one attempt's output has been read."""

    attempt: int
    offsets: dict[int, int] = field(default_factory=dict)
    is_complete: bool = False


class OutputReader:
    """Reads output incrementally, with a cursor for each task."""

    def __init__(
        self, connection: StoreConnection, principal: Principal, streams: Sequence[str], attempt: int | None
    ) -> None:
        if not set(streams) <= set(_STREAM_NAMES.values()):
            raise InputError(f"the streams are stdout and stderr, not {', '.join(streams)}")
        self._connection, self._streams, self._attempt = connection, streams, attempt
        self._principal = principal
        self.files = logs.NodeFiles(connection)
        self._losses = LossDetector(connection, self.files)
        self._cursors: dict[tuple[str, int], _Cursor] = {}

    def close(self) -> None:
        """Unsubscribe from the nodes' replies."""
        self.files.close()

    def _find_output_paths(self, selection: StepSelection, task: Task, attempt: Attempt) -> dict[int, str]:
        """Return, by descriptor, the files that contain the output of `attempt` and nothing else."""
        launch = selection.detail.launch
        if not (launch.own_stdout or launch.own_stderr) or attempt.reason == "launch" or not attempt.log:
            return {}
        paths = {
            descriptor: launch.resolve_path(path, attempt.log.job, task.index, task.params)
            for descriptor, path in ((1, launch.stdout), (2, launch.stderr))
            if path
            and _STREAM_NAMES[descriptor] in self._streams
            and launch.owns_output(descriptor, task.ordinal)
        }
        if attempt.number == task.attempt:
            return paths
        return {key: logs.get_previous_attempt_path(path, attempt.number) for key, path in paths.items()}

    def _is_owners_client(self, selection: StepSelection) -> bool:
        """Return True if the kernel has identified the client as a process of the job's owner."""
        uid = self._principal.uid
        return uid is not None and uid == selection.job.uid and self._principal.actor is None

    def _choose_block_reader(
        self, selection: StepSelection, access: FileAccess
    ) -> Callable[[str, str, int], bytes | None]:
        """On a shared farm, only the node reads a path that a user named, and it does so as that user."""
        job = selection.job
        if self._connection.is_shared:
            account = None if job.uid is None else (job.status.owner, job.uid)
            return partial(self.files.request_block, account=account)
        return self.files.read_block if access is FileAccess.DIRECT else self.files.request_block

    def read_attempt(
        self,
        selection: StepSelection,
        task: Task,
        attempt: Attempt,
        offsets: dict[int, int],
        access: FileAccess,
    ) -> Iterator[OutputItem]:
        """Yield the output of `attempt` from `offsets` on, advancing `offsets` before each item of data."""
        location, node = attempt.log, attempt.node
        if location is None:
            return
        start = max(offsets.get(_LOG, 0), location.start)
        ordinal = task.ordinal if location.ordinal is None else location.ordinal
        try:
            for descriptor, data, offsets[_LOG] in self.files.read_frames(node, location, ordinal, start):
                if _STREAM_NAMES[descriptor] in self._streams:
                    yield OutputItem(task, _STREAM_NAMES[descriptor], data)
        except MissingOutputError as missing_log:
            raise MissingOutputError(self._losses.describe_loss(attempt) or str(missing_log)) from None
        if (
            location.end is None
            and attempt.reason == "lost"
            and (loss := self._losses.describe_loss(attempt))
        ):
            raise MissingOutputError(loss)
        if self._connection.is_shared and not self._is_owners_client(selection):
            # An administrator's client must not open a path that another user named.
            access = FileAccess.NODE
        read_block = self._choose_block_reader(selection, access)
        # Only an attempt whose command is known to have exited is certain to have created its files.
        has_exited = attempt.exit_code is not None or attempt.signal is not None
        error = None
        for descriptor, path in self._find_output_paths(selection, task, attempt).items():
            stream = _STREAM_NAMES[descriptor]
            missing = (
                f"the output file {path} on node {node} has been moved or deleted" if has_exited else None
            )
            if access is FileAccess.CLIENT and self.files.is_local(node):
                offset = offsets.get(descriptor, 0)
                yield OutputItem(task, stream, file=OutputFile(path, offset, None if offset else missing))
                continue
            try:
                while block := read_block(node, path, offsets.get(descriptor, 0)):
                    offsets[descriptor] = offsets.get(descriptor, 0) + len(block)
                    yield OutputItem(task, stream, block)
            except MissingOutputError as unreachable:
                # A host that shares the node's directory may share this path too.
                # A shared farm's server cannot read that directory, so it compares the hostnames.
                may_share_path = self.files.shares_directory(node) or (
                    self._connection.is_shared and self.files.shares_hostname(node)
                )
                if access is not FileAccess.CLIENT or not may_share_path:
                    raise
                yield OutputItem(
                    task, stream, file=OutputFile(path, offsets.get(descriptor, 0), str(unreachable))
                )
                continue
            if block is None and descriptor not in offsets:
                error = missing
        if error:
            raise MissingOutputError(error)

    def read_new_output(
        self, selection: StepSelection, task: Task, access: FileAccess
    ) -> Iterator[OutputItem]:
        """Yield the unread output of the attempt at the task's cursor, and that of any later attempts."""
        key = selection.step.id, task.ordinal
        cursor = self._cursors.get(key)
        first = self._attempt or (cursor.attempt if cursor else task.attempt) or 1
        for attempt in task.attempts:
            if attempt.number == first or (attempt.number > first and not self._attempt):
                if cursor is None or cursor.attempt != attempt.number:
                    cursor = self._cursors[key] = _Cursor(attempt.number)
                if cursor.is_complete:
                    continue
                # Missing output of a superseded attempt is not an error.
                is_required = attempt.number == (self._attempt or task.attempt)
                try:
                    for item in self.read_attempt(selection, task, attempt, cursor.offsets, access):
                        if item.file and not is_required:
                            item = OutputItem(
                                task, item.stream, file=OutputFile(item.file.path, item.file.offset, None)
                            )
                        yield item
                except MissingOutputError:
                    if is_required:
                        raise
                # The client does not report how far it has read a file, so that file is offered only once.
                cursor.is_complete = access is FileAccess.CLIENT and attempt.state not in (
                    "running",
                    "unknown",
                )

    def finish_task(self, selection: StepSelection, task: Task) -> Iterator[OutputItem]:
        """Yield a task's remaining output, and an item with `error` if some of it is unavailable."""
        try:
            yield from self.read_new_output(selection, task, FileAccess.CLIENT)
        except MissingOutputError as error:
            yield OutputItem(task, error=str(error))
        # The cursor of a retried task is kept, since the task can be reported as ended more than once.
        if task.final and task.attempt == 1:
            self._cursors.pop((selection.step.id, task.ordinal), None)
