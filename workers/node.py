"""A node's identity, capacity and state directory."""

import fcntl
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from farm import capacity
from farm.errors import RefusedError
from farm.model.hosts import check_name
from farm.model.node import NodeOptions
from farm.store import nodes
from farm.store.connection import StoreConnection
from farm.store.nodes import NodeRegistration
from workers.cgroups import create_node_cgroup, remove_cgroup
from workers.script_copy import remove_script
from workers.shared_state import SharedState


def try_lock(path: Path) -> int | None:
    """Lock `path` and return the descriptor that holds the lock, or None if another process holds it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def write_text_atomically(path: Path, text: str) -> None:
    """Replace the content of `path` atomically."""
    temporary_file = path.with_suffix(".new")
    temporary_file.write_text(text)
    temporary_file.replace(path)


@dataclass
class Node:
    """The state that all processes of a node inherit.

    `directory` contains `instance` (a random id), `queues` (the queues to consume), `logs/`, and `runners/`
    with one directory per runner, which is locked while the runner or any of its descendants may be alive.
    """

    url: str
    options: NodeOptions
    registration: NodeRegistration
    directory: Path
    identity: str
    shared_state: SharedState
    expires_at: float | None
    """The monotonic time at which --lifetime expires."""
    cgroup: Path | None = field(default=None, kw_only=True)
    """The parent of its tasks' cgroups, or None if it enforces limits by sampling."""

    @classmethod
    def start(cls, url: str, options: NodeOptions) -> Node:
        """Lock the node's directory, detect its capacity and read the identity of the store at `url`."""
        host = os.uname().nodename
        name = options.name or re.sub(r"[^\w-]", "-", host.partition(".")[0], flags=re.ASCII)
        for kind, text in [("node", name), *(("group", group) for group in options.groups)]:
            check_name(kind, text)
        if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
            raise RefusedError("a node needs /proc/PID/task/TID/children (the kernel's CONFIG_PROC_CHILDREN)")
        os.umask(0o077)
        connection = StoreConnection(url)
        connection.open()
        if connection.is_shared and os.geteuid():
            raise RefusedError("a node of a shared farm runs tasks as their submitters: start it as root")
        directory = Path(options.home, "nodes", name).absolute()
        try:
            instance = _lock_directory(directory, name)
            logs = directory / "logs" / f"{connection.identity}-{instance}"
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise RefusedError(
                f"cannot write {directory}: {error.strerror}. Set FARM_HOME elsewhere."
            ) from None
        cgroup = create_node_cgroup(f"farm-{name}-{instance}")
        registration = NodeRegistration(
            name=name,
            instance=instance,
            host=host,
            pid=os.getpid(),
            logs=str(logs),
            slots=options.slots or capacity.detect_cpu_count(),
            mem=options.mem or capacity.detect_memory(),
            gpus=list(dict.fromkeys(capacity.detect_gpus() if options.gpus is None else options.gpus)),
            resources=options.resources,
            groups=options.groups,
            uses_cgroups=cgroup is not None,
            switches_user=connection.is_shared,
            version=metadata.version("farm"),
        )
        expires_at = None if options.lifetime is None else time.monotonic() + options.lifetime
        connection.close()
        return cls(
            url,
            options,
            registration,
            directory,
            connection.identity,
            SharedState.create_shared(),
            expires_at,
            cgroup=cgroup,
        )

    def register(self, connection: StoreConnection) -> None:
        """Register the node with the store, and record the queues that it must consume."""
        lifetime = None if self.expires_at is None else self.expires_at - time.monotonic()
        self.write_queues(nodes.register_node(connection, self.registration, lifetime))

    def connect(self, timeout: float = 5, retry_timeout: float = 0) -> StoreConnection:
        """Return a connection that accepts only this node's store. By default it does not retry."""
        connection = StoreConnection(self.url, retry_timeout=retry_timeout, timeout=timeout)
        connection.identity = self.identity
        return connection

    @property
    def runners_directory(self) -> Path:
        """The directory that contains one directory for each runner."""
        return self.directory / "runners"

    def read_queues(self) -> list[str]:
        """Return the names of the queues to consume, starting with the node's own."""
        return (self.directory / "queues").read_text().split()

    def write_queues(self, queues: list[str]) -> None:
        """Write the names of the queues for the Celery worker to consume."""
        with suppress(FileNotFoundError):
            if self.read_queues() == queues:
                return
        try:
            write_text_atomically(self.directory / "queues", "\n".join(queues))
        except OSError as error:
            self.shared_state.report_fault(f"cannot write its state: {error.strerror}")

    def remove_runner_directory(self, runner: str) -> None:
        """Delete the directory and script copy of a runner that has no uncommitted reports."""
        remove_cgroup(self.cgroup and self.cgroup / runner)
        remove_script(self.runners_directory / runner)
        shutil.rmtree(self.runners_directory / runner, ignore_errors=True)


def _lock_directory(directory: Path, name: str) -> str:
    """Lock a node's `directory` for the lifetime of this process, and return its instance id."""
    directory.mkdir(parents=True, exist_ok=True)
    if try_lock(directory) is None:
        raise RefusedError(f"node {name} is already running here: choose another --name")
    runners, legacy_runners = directory / "runners", directory / "shepherds"
    if legacy_runners.is_dir() and not runners.exists():
        # Version 0.1 kept its spools there. It is linked, not renamed, since its tasks may still be running.
        runners.symlink_to(legacy_runners.name)
    runners.resolve().mkdir(exist_ok=True)
    path = directory / "instance"
    if not (path.exists() and path.read_text()):
        write_text_atomically(path, os.urandom(6).hex())
    if not (directory / "queues").exists():
        write_text_atomically(directory / "queues", f"node.{name}")
    return path.read_text()
