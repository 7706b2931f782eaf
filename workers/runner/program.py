"""Precompute everything that the tasks of a step share, to minimize the work for each task."""

import os
from collections.abc import Callable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from farm.capacity import get_gpu_variables
from farm.model.command.launch import Invocation, Launch
from farm.model.job.context import Submitter
from farm.model.job.scheduling import SchedulingOptions
from farm.store import blobs, specs
from farm.store.claims import Claim
from farm.store.packing import unpack
from workers.processes import RUNNER_VARIABLE
from workers.runner.code_version import list_code_paths
from workers.runner.environment import (
    TEMPORARY_VARIABLES,
    get_cpu_defaults,
    is_usable_directory,
    localize_environment,
)
from workers.runner.process_limits import ProcessLimits
from workers.script_copy import install_script, remove_script
lazy from farm.store.connection import StoreConnection
lazy from farm.store.nodes import NodeRegistration
lazy from workers.node import Node

_MAX_CACHED_PROGRAMS = 16


class Site(NamedTuple):
    """What tasks may know about their node and runner."""

    registration: NodeRegistration
    variables: dict[str, str]

    @classmethod
    def from_node(cls, node: Node, runner: str) -> Site:
        """Return the site of one runner of `node`."""
        variables = {"FARM_NODE": node.registration.name, RUNNER_VARIABLE: runner}
        if node.registration.switches_user:
            variables["FARM_SOCKET"] = os.environ.get("FARM_SOCKET") or "/run/farm/farm.sock"
        else:
            variables["FARM_URL"] = node.url
        return cls(node.registration, variables)


@dataclass(slots=True)
class PendingAttempt:
    """An attempt that has not started yet."""

    ordinal: int
    number: int
    index: int
    invocation: Invocation
    spawn: Callable[[], int] | None = None
    """A function that spawns the command, if it could be prepared with the rest of the batch."""
    code: list[int] | None = None
    """The version of the code, as `AttemptRecord.code` stores it."""


@dataclass(frozen=True, slots=True)
class Program:
    """One revision of a step, on this node."""

    launch: Launch
    scheduling: SchedulingOptions
    umask: int
    get_point: Callable[[int], tuple[int, dict[str, str]]]
    expand: Callable[[int, dict[str, str]], Invocation]
    environment: list[bytes]
    """NAME=VALUE entries for all variables except those that differ between tasks."""
    search_path: bytes
    script: bytes | None
    submitter: Submitter
    preexec: Callable[[], None] | None
    """Sets the limits that a task cannot inherit from the runner."""
    temporary_directories: tuple[str, ...]
    """The directories that TMPDIR, TMP and TEMP name in the inherited environment."""
    tmpdir_parent: str | None
    """Where `--tmpdir` creates directories, in preference to the node's TMPDIR."""
    code_paths: tuple[str, ...]

    def create_attempt(self, ordinal: int, number: int) -> PendingAttempt:
        """Expand the command of the task `ordinal`. This may read part of the sweep from the store."""
        index, params = self.get_point(ordinal)
        return PendingAttempt(ordinal, number, index, self.expand(index, params))


class ProgramCache:
    """The programs of the steps that this runner has run most recently, and their files on disk."""

    def __init__(self, site: Site, connection: StoreConnection, directory: Path) -> None:
        self._registration, self._connection = site.registration, connection
        self._programs: dict[tuple[object, ...], Program] = {}
        self._environment: tuple[str, dict[str, str]] = ("", {})
        self._limits = ProcessLimits()
        self._has_script = False
        self._directory = directory
        self._input_prefix = f"{self._directory}/input-"
        self._input_digests: set[str] = set()
        self._constants = site.variables | {"FARM_RESULT": str(directory / "result")}

    def get(self, claim: Claim) -> Program:
        """Return the program for a claim's tasks, with its limits and script in place until `release`."""
        key = claim.job, claim.spec, claim.cpus, tuple(claim.gpus), tuple(claim.limits or ())
        program = self._programs.get(key)
        if program is None or not all(map(is_usable_directory, program.temporary_directories)):
            if len(self._programs) >= _MAX_CACHED_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            program = self._programs[key] = self._load_program(claim)
        self._limits.apply(program.submitter)
        self._install_inputs(program.launch)
        if program.script is None:
            return program
        self._has_script, launch = True, program.launch
        original = launch.script_name and os.path.join(launch.origin, launch.script_name)
        path = install_script(program.script, original, self._directory)
        return replace(program, expand=launch.compile_invocation(claim.job, path, self._input_prefix))

    def release(self) -> None:
        """Remove the script of the claim that has ended."""
        if self._has_script:
            self._has_script = False
            remove_script(self._directory)

    def remove_inputs(self, keep: Set[str] = frozenset()) -> None:
        """Delete the copies of piped input, except those whose digests are in `keep`.

        They outlast a claim, so that consecutive claims of a step fetch them only once.
        """
        for digest in self._input_digests - keep:
            self._input_digests.remove(digest)
            with suppress(OSError):
                os.unlink(self._input_prefix + digest)

    def _install_inputs(self, launch: Launch) -> None:
        """Keep only the stored inputs of `launch` on disk. They are read-only, as tasks share them."""
        digests = set(filter(None, (launch.stdin_digest, *launch.input_digests.values())))
        self.remove_inputs(keep=digests)
        for digest in digests:
            # A task may have moved or deleted the file, as gzip does.
            if digest not in self._input_digests or not os.path.exists(self._input_prefix + digest):
                path = Path(self._input_prefix + digest)
                content = blobs.fetch_blob(self._connection, digest)
                self._input_digests.add(digest)
                try:
                    path.write_bytes(content)
                except OSError:
                    self.remove_inputs()  # A partial copy must not be used by a later claim.
                    raise
                path.chmod(0o400)

    def _fetch_environment(self, digest: str) -> dict[str, str]:
        if digest != self._environment[0]:
            self._environment = digest, unpack(blobs.fetch_blob(self._connection, digest))
        return self._environment[1]

    def _load_program(self, claim: Claim) -> Program:
        detail = specs.unpack_step(
            self._connection, claim.packed_spec or blobs.fetch_blob(self._connection, claim.spec)
        )
        launch, stored, registration = detail.launch, detail.stored, self._registration
        submitter = Submitter(**stored.get("submitter", {}))
        submit_host = submitter.host or registration.host
        inherited = localize_environment(
            self._fetch_environment(stored["environment"]), submit_host, registration.host
        )
        step_variables = {"FARM_JOB": str(claim.job), "FARM_STEP": detail.name, "FARM_CPUS": str(claim.cpus)}
        scheduling = apply_claim(detail.terms, claim, registration.mem)
        step_variables["FARM_MEM"] = str(scheduling.mem)
        if registration.gpus:
            step_variables |= get_gpu_variables(claim.gpus)
            # Under another order, the task's indices would name the cards of other tasks.
            launch.env.pop("CUDA_DEVICE_ORDER", None)
        environment = (
            get_cpu_defaults(claim.cpus, registration.slots) | inherited | self._constants | step_variables
        )
        for name in _list_task_variables(launch):
            environment.pop(name, None)
        temporary = {environment.get(name, "") for name in TEMPORARY_VARIABLES}
        script = blobs.fetch_blob(self._connection, stored["script"]) if stored["script"] else None
        programs = (identity["path"] for identity in stored.get("programs", {}).values())
        return Program(
            launch=launch,
            scheduling=scheduling,
            umask=stored["umask"],
            get_point=detail.sweep.get_point,
            expand=launch.compile_invocation(claim.job, None, self._input_prefix),
            environment=[os.fsencode(f"{name}={value}") for name, value in environment.items()],
            search_path=os.fsencode(environment.get("PATH", "/usr/bin:/bin")),
            script=script,
            submitter=submitter,
            preexec=self._limits.get_preexec(submitter),
            temporary_directories=tuple(path for path in temporary if path.startswith("/")),
            tmpdir_parent=inherited.get("TMPDIR") if submit_host == registration.host else None,
            code_paths=list_code_paths(launch, script, programs),
        )


def apply_claim(scheduling: SchedulingOptions, claim: Claim, node_mem: int) -> SchedulingOptions:
    """Return a step's options with the limits that apply to the tasks of `claim`."""
    if claim.limits:
        scheduling = replace(scheduling, mem=claim.limits[0], time=claim.limits[1] / 1000 or None)
    return scheduling.apply_allocation(claim.cpus, node_mem)


def _list_task_variables(launch: Launch) -> list[str]:
    """Return the names of the variables that are set for each task, or left unset for a Python call."""
    names = ["FARM_INDEX", "FARM_ATTEMPT", "PWD", *launch.env]
    names += [f"FARM_PARAM_{name}" for name in launch.names or ()]
    return names + ["TMPDIR"] * launch.tmpdir + ["FARM_RESULT"] * bool(launch.calls)
