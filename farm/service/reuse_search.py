"""`--skip-done`: finds the tasks of a new job that an earlier job of the same name has completed.

The latest attempt of a task decides. As with make, a task runs again if one of its dependencies has to run
or ended after the task started. The search runs twice: `find_candidates` tells the client which attempts'
files to check, and `apply_reuse` selects the attempts again and accepts those that the client confirmed.
"""

import heapq
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from itertools import batched, groupby, repeat

from farm.errors import InputError
from farm.model.command.launch import Launch
from farm.model.command.named_paths import INDEX_VARIABLES
from farm.model.records import JobStatus
from farm.protocol.query import WHOLE_JOB, Filters
from farm.protocol.reuse import ReuseCandidate, StepCandidates
from farm.protocol.submission import Submission
from farm.service.provenance import NEVER, StepInputs, get_attempt_end
from farm.service.selection_reader import StepSelection, prefetch_pages, read_selected_jobs
from farm.service.staleness import ContextCheck, FileHistory
from farm.store import attempts, jobs, tasks
from farm.store.attempts import AttemptEntry
from farm.store.connection import StoreConnection
from farm.store.packing import create_packer
from farm.store.reuse import Reused
from farm.store.scripts import PAGE_SIZE
from farm.store.submission import BoundStep

type Point = tuple[int, dict[str, str]]
type EarlierSteps = dict[str, list[StepSelection]]
"""The steps of earlier jobs by step name, newest first."""

_ORDINAL_LIMIT = 1 << 32
_UPSTREAM_CHANGED = "a task that it depends on has to run, or has run since"
_OUTPUT_WAS_SHARED = "its output file was appended to, and must now start empty"
_COMMAND_CHANGED = "its command, submitted script, directory, --env or redirections have changed"
_FILES_UNCHECKED = "it ran again while its files were being checked"


def _compile_fingerprint(launch: Launch, job_id: int) -> Callable[[Point], object]:
    """Compile a function whose values are equal for two attempts that run the same invocation."""
    expand = launch.compile_invocation(job_id, "script")
    outputs = [launch.compile_file_path(path) for path in (launch.stdout, launch.stderr)]
    constants = launch.script_digest, launch.merge_stderr, launch.clean_env

    def fingerprint(point: Point) -> object:
        invocation, values = expand(*point), {**point[1], "index": str(point[0]), "job": "0"}
        # A new output path requires a new attempt, unless it differs only by the job id.
        paths = [locate and locate(values) for locate in outputs]
        return constants, invocation.argv, invocation.cwd, invocation.env, invocation.stdin, paths

    return fingerprint


def _compile_truncated_paths(launch: Launch) -> Callable[[int, Point], list[str]] | None:
    """Compile a function that lists the files which a task truncates, or return None if there are none."""
    paths = (launch.own_stdout and launch.stdout, launch.own_stderr and launch.stderr)
    locators = [locate for path in paths if (locate := launch.compile_file_path(path or None))]

    def list_paths(job_id: int, point: Point) -> list[str]:
        return [locate({**point[1], "index": str(point[0]), "job": str(job_id)}) for locate in locators]

    return list_paths if locators else None


def _hash_values(values: Iterable[str]) -> bytes:
    return blake2b("\0".join(values).encode("utf-8", "surrogatepass"), digest_size=16).digest()


def _iter_upstream_numbers(step: BoundStep) -> Iterator[int]:
    """Yield the numbers of the steps of the same job whose output `step` may read."""
    return (edge.step for edge in step.edges if edge.job is None and edge.step and edge.condition != "fail")


class _StepSearch:
    """Finds the latest attempt of each task of one new step, and decides whether it is reusable.

    Mappings and arrays are indexed by the new task's ordinal, and times are in microseconds.
    """

    def __init__(
        self,
        connection: StoreConnection,
        submission: Submission,
        step: BoundStep,
        previous: Sequence[_StepSearch],
    ) -> None:
        self._connection, self._step, self._previous = connection, step, previous
        self._launch, self._sweep = step.spec.launch, step.spec.sweep
        self._fingerprint, self._names = _compile_fingerprint(self._launch, 0), sorted(self._sweep.names)
        self._first_point = _, params = self._sweep.get_point(0)
        self._reuse_input = submission.reuse_inputs[len(previous)]
        programs, identifiers = submission.programs[len(previous)], self._reuse_input.identifiers
        self._context = ContextCheck(submission.spec, step.spec, programs, identifiers)
        self._history = FileHistory()
        # An array's index identifies a task. A table's row number does so only if the command uses it.
        self._uses_index = (
            self._sweep.array is not None
            or self._fingerprint((1, params)) != self._fingerprint((2, params))
            or not identifiers.isdisjoint(INDEX_VARIABLES)
        )
        self._reusable: dict[int, tuple[StepSelection, AttemptEntry]] = {}
        self._run_reasons: dict[int, str] = {}
        self._context_changes: dict[int, str | None] = {}
        """By job id: the reason why none of its attempts can be reused, if there is one."""
        self._unmatched_count = len(self._sweep)
        self._conflicting_claims: dict[int, tuple[int, ...]] = {}
        """The claim times of a task's attempts that had another command or other inputs."""
        self._truncation_times: dict[str, int] = {}
        self._outdated: set[int] = set()
        self.end_times = array("d", [NEVER]) * len(self._sweep)

    @cached_property
    def _inputs(self) -> StepInputs:
        upstream = (self._previous[number - 1] for number in _iter_upstream_numbers(self._step))
        superseded = {
            search.end_times[ordinal]: claimed
            for search in upstream
            for ordinal, claimed in search.find_superseded().items()
        }
        return StepInputs(
            self._connection, self._step, [each.end_times for each in self._previous], superseded
        )

    @cached_property
    def _claim_times(self) -> array[int]:
        """The claim time of each task's latest attempt found so far."""
        return array("q", [0]) * len(self._sweep)

    @cached_property
    def _heaps(self) -> dict[bytes, list[int]]:
        """For each distinct point, a heap of `claim_time * _ORDINAL_LIMIT + ordinal`.

        Duplicate rows each need an attempt of their own, so a newer attempt replaces the oldest in the heap.
        """
        heaps: dict[bytes, list[int]] = {}
        indices = map(str, self._sweep.iter_indices()) if self._uses_index else repeat("", len(self._sweep))
        for ordinal, values in enumerate(
            zip(indices, *map(self._sweep.iter_column, self._names), strict=True)
        ):
            heaps.setdefault(_hash_values(values), []).append(ordinal)
        return heaps

    def _get_heap(self, index: int, params: dict[str, str]) -> list[int] | None:
        values = str(index) if self._uses_index else "", *map(params.__getitem__, self._names)
        return self._heaps.get(_hash_values(values))

    def read_sources(self, sources: Iterable[StepSelection]) -> None:
        """Search earlier steps, newest first. After a retry, an older job can have the latest attempt."""
        oldest_claim = 0
        for source in prefetch_pages(sources, "own"):
            ended = source.job.status.ended_at
            # The store truncates a job's end time to milliseconds.
            if (
                not ended
                or ended.timestamp() * 1e6 + 1000 > oldest_claim
                or self._history.needs_older_attempts()
            ):
                self._read_source(source)
                oldest_claim = 0 if self._unmatched_count else min(self._claim_times)
        list_paths = _compile_truncated_paths(self._launch)
        for ordinal, (source, _) in list(self._reusable.items()):
            job_id = source.job.status.job
            if job_id not in self._context_changes:
                self._context_changes[job_id] = self._context.find_change(source)
            paths = list_paths(job_id, self._sweep.get_point(ordinal)) if list_paths else ()
            if any(self._truncation_times.get(path, 0) > self._claim_times[ordinal] for path in paths):
                self.reject_task(ordinal, "a later run has truncated its output file")
            elif reason := self._context_changes[job_id]:
                self.reject_task(ordinal, reason)

    def _read_source(self, source: StepSelection) -> None:
        """Process the attempts that an earlier step ran itself. Reused ones are read from their job."""
        job_id, launch, sweep = source.job.status.job, source.detail.launch, source.detail.sweep
        descriptors = (1, 2) if self._launch.own_stdout or self._launch.own_stderr else ()
        list_paths = _compile_truncated_paths(launch) if descriptors else None
        is_comparable = sorted(sweep.names) == self._names and (sweep.array is None) == (
            self._sweep.array is None
        )
        if not (is_comparable or list_paths):
            return
        fingerprint = _compile_fingerprint(launch, job_id)
        # Equal launches need no comparison for each task, unless they contain the job id.
        is_same_launch = launch.to_dict() == self._launch.to_dict()
        is_same_launch = is_same_launch and fingerprint(self._first_point) == self._fingerprint(
            self._first_point
        )
        has_same_inputs = self._inputs.compile_check(source) if self._step.edges and is_comparable else None
        for page, _ in source.read_pages("own"):
            for old_ordinal, entry in sorted(page.latest.items()):
                point, claimed = sweep.get_point(old_ordinal), entry[0].claimed
                for path in list_paths(job_id, point) if list_paths else ():
                    self._truncation_times[path] = max(claimed, self._truncation_times.get(path, 0))
                succeeded = page.get_state(old_ordinal) == "succeeded"
                if entry[1].files:
                    task = point[0] if sweep.array is not None else None, *sorted(point[1].items())
                    self._history.add_attempt(hash(task), entry[1].files, succeeded=succeeded)
                heap = self._get_heap(*point) if is_comparable else None
                if heap is None or claimed * _ORDINAL_LIMIT <= heap[0]:
                    continue
                ordinal, start = heap[0] % _ORDINAL_LIMIT, attempts.get_start_time(*entry) or 0
                if not is_same_launch and fingerprint(point) != self._fingerprint(
                    self._sweep.get_point(ordinal)
                ):
                    self._add_conflict(ordinal, claimed, _COMMAND_CHANGED)
                    continue
                if succeeded and has_same_inputs and not has_same_inputs(old_ordinal, start, ordinal):
                    self._add_conflict(ordinal, claimed, _UPSTREAM_CHANGED)
                    self._outdated.add(ordinal)
                    continue
                self._unmatched_count -= (
                    heapq.heapreplace(heap, claimed * _ORDINAL_LIMIT + ordinal) == ordinal
                )
                self._claim_times[ordinal] = claimed
                if not succeeded:
                    self.reject_task(ordinal, "its latest run did not succeed")
                elif descriptors and any(
                    self._launch.owns_output(descriptor, ordinal)
                    > launch.owns_output(descriptor, old_ordinal)
                    for descriptor in descriptors
                ):
                    self.reject_task(ordinal, _OUTPUT_WAS_SHARED)
                else:
                    self._reusable[ordinal], self.end_times[ordinal] = (source, entry), get_attempt_end(entry)

    def _add_conflict(self, ordinal: int, claimed: int, reason: str) -> None:
        self._conflicting_claims[ordinal] = (claimed, *self._conflicting_claims.get(ordinal, ()))
        self._run_reasons.setdefault(ordinal, reason)

    def reject_task(self, ordinal: int, reason: str) -> None:
        """Make a task run, for `reason`."""
        self._run_reasons[ordinal] = reason
        self._reusable.pop(ordinal, None)
        self.end_times[ordinal] = NEVER

    def list_candidates(self, job_intervals: list[tuple[float, float]]) -> StepCandidates:
        """Return the attempts that are reusable if their files are unchanged."""
        candidates = []
        for ordinal, (source, entry) in self._reusable.items():
            claimed, job_id = entry[0].claimed, source.job.status.job
            start = attempts.get_start_time(*entry) or claimed
            end = attempts.get_end_time(*entry) or start
            candidates.append(ReuseCandidate(ordinal, job_id, claimed, start, end, entry[1].files or ()))
        history = self._history
        return StepCandidates(
            candidates,
            frozenset(history.created),
            history.get_outputs(),
            frozenset(history.shared),
            job_intervals,
        )

    def apply_file_checks(self) -> None:
        """Reject each attempt whose files the client found stale or did not check."""
        for ordinal in list(self._reusable):
            claimed, reason = self._reuse_input.file_checks.get(ordinal, (None, None))
            if claimed != self._claim_times[ordinal]:
                self.reject_task(ordinal, _FILES_UNCHECKED)
            elif reason:
                self.reject_task(ordinal, reason)

    def find_superseded(self) -> dict[int, int]:
        """Map each reusable task that has a later conflicting attempt to the first such claim time."""
        return {
            ordinal: min(claimed for claimed in claims if claimed > self._claim_times[ordinal])
            for ordinal, claims in self._conflicting_claims.items()
            if ordinal in self._reusable and max(claims) > self._claim_times[ordinal]
        }

    def read_reused(self) -> Reused:
        """Read the results of the reusable attempts, and pack them as records of the new step."""
        entries: dict[int, tuple[bytes, ...]] = {}
        job_ids, packer, reusable = set(), create_packer(), self._reusable
        ordered = sorted(reusable, key=lambda ordinal: reusable[ordinal][0].step.id)
        for step_id, ordinals in groupby(ordered, lambda ordinal: reusable[ordinal][0].step.id):
            for batch in batched(ordinals, PAGE_SIZE, strict=False):
                job_ids.add(job_id := reusable[batch[0]][0].job.status.job)
                old_ordinals = [reusable[ordinal][1][1].ordinal for ordinal in batch]
                results = tasks.read_results(self._connection, step_id, old_ordinals)
                for ordinal, result in zip(batch, results, strict=True):
                    record = attempts.pack_reused_attempt(reusable[ordinal][1], job_id, ordinal, packer)
                    entries[ordinal] = (record,) if result is None else (record, result)
        reasons = {ordinal: reason for ordinal, reason in self._run_reasons.items() if ordinal not in entries}
        return Reused(entries, job_ids, len(self._outdated - entries.keys()), reasons)


def _read_earlier_jobs(
    connection: StoreConnection, submission: Submission, owner: str
) -> tuple[list[JobStatus], EarlierSteps]:
    if len(submission.reuse_inputs) != len(submission.spec.steps):
        raise InputError("with skip_done, the submission needs an entry in `reuse_inputs` for each step")
    job_ids = reversed(jobs.find_jobs_by_name(connection, owner, submission.spec.name))
    statuses: list[JobStatus] = []
    earlier: EarlierSteps = {}
    for job, selections in read_selected_jobs(
        connection, {job_id: [WHOLE_JOB] for job_id in job_ids}, Filters()
    ):
        statuses.append(job.status)
        for selection in selections if job.status.started_at else ():
            if not selection.step.calls:
                earlier.setdefault(selection.step.status.name, []).append(selection)
    return statuses, earlier


def find_candidates(
    connection: StoreConnection, submission: Submission, steps: Sequence[BoundStep], owner: str
) -> list[StepCandidates]:
    """Return, for each step, the attempts that would be reusable if no file had changed."""
    statuses, earlier = _read_earlier_jobs(connection, submission, owner)
    intervals = [
        (
            job.started_at.timestamp() * 1e6,
            job.ended_at.timestamp() * 1e6 + 1000 if job.ended_at else math.inf,
        )
        for job in statuses
        if job.started_at
    ]
    searches: list[_StepSearch] = []
    for step in steps:
        searches.append(_StepSearch(connection, submission, step, tuple(searches)))
        searches[-1].read_sources(earlier.get(step.spec.name, ()))
    return [search.list_candidates(intervals) for search in searches]


def apply_reuse(
    connection: StoreConnection, submission: Submission, steps: Sequence[BoundStep], owner: str
) -> list[BoundStep]:
    """Return `steps` with the tasks that each reuses from earlier jobs of `owner`."""
    _, earlier = _read_earlier_jobs(connection, submission, owner)
    strict_numbers: set[int] = set()
    while True:
        searches: list[_StepSearch] = []
        for number, step in enumerate(steps, 1):
            search = _StepSearch(connection, submission, step, tuple(searches))
            search.read_sources(earlier.get(step.spec.name, ()))
            search.apply_file_checks()
            for ordinal in search.find_superseded() if number in strict_numbers else ():
                search.reject_task(
                    ordinal, "another command has run since, and a dependent step needs its files"
                )
            searches.append(search)
        # A step that runs reads the files that its upstream tasks wrote last. If a conflicting attempt wrote
        # them, those tasks must run again too, which can make further steps run.
        running = (step for step, search in zip(steps, searches, strict=True) if NEVER in search.end_times)
        upstream = {number for step in running for number in _iter_upstream_numbers(step)}
        stale_numbers = {number for number in upstream if searches[number - 1].find_superseded()}
        if not stale_numbers:
            return [
                replace(step, reused=search.read_reused())
                for step, search in zip(steps, searches, strict=True)
            ]
        strict_numbers |= stale_numbers
