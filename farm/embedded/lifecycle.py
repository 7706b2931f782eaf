"""`farm up` and `farm down`: start and stop this user's store, node and supervisor on this host."""

import contextlib
import fcntl
import re
import signal
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Literal

lazy import redis

from farm.embedded import nodes, storage
from farm.embedded.address import ListenAddress
from farm.embedded.background import (
    build_daemon_environment,
    build_module_command,
    read_last_log_line,
    read_log_tail,
    start_daemon,
)
from farm.embedded.certificate import read_fingerprint
from farm.embedded.disk import DiskMonitor
from farm.embedded.inherited_limits import InheritedLimits, find_higher_limits, get_current_limits
from farm.embedded.migration import MigrationOptions, open_migrator
from farm.embedded.options import FarmOptions
from farm.embedded.processes import POLL_SECONDS, Process
from farm.embedded.settings import (
    get_embedded_password,
    get_embedded_socket,
    get_embedded_url,
    get_host_home,
    open_private,
)
from farm.embedded.supervisor import NODE_STOP_TIMEOUT, SERVER_STOP_TIMEOUT, STORE_STOP_TIMEOUT, stop_children
from farm.errors import (
    FarmError,
    InputError,
    RefusedError,
    TasksRunningError,
    UnconfirmedError,
    UnreachableError,
)
lazy from farm.embedded import recovery, sharing
lazy from farm.embedded.servers import check_blob_port

_REPLY_TIMEOUT_SECONDS = 60
_LOCK_TIMEOUT_SECONDS = 3
_NO_TLS_SUPPORT = "This Redis was built without TLS: install one with TLS, or add --no-tls"


def is_up() -> bool:
    """Return True if the embedded store is running and has loaded its data."""
    return storage.ping() in ("PONG", "BUSY")


def get_public_url() -> str:
    """Return the TCP URL if the farm listens on a port, and otherwise the URL of its Unix socket."""
    options = FarmOptions.load(get_host_home())
    if not options.listen:
        return get_embedded_url()
    location = f":{get_embedded_password()}@{ListenAddress.parse(options.listen).to_public()}/0"
    return (
        f"rediss://{location}?ssl_fingerprint={read_fingerprint()}" if options.tls else f"redis://{location}"
    )


def start_farm(
    slots: int | None = None,
    node: bool | None = None,
    listen: str | None = None,
    tls: bool = True,
    *,
    gpus: list[str] | None = None,
    blob_port: int | None = None,
    shared: bool = False,
    explicit: bool = True,
    migration: MigrationOptions | None = None,
) -> bool:
    """Start or reconfigure the farm. Return True if anything was started or changed.

    An option that is None keeps its current value, until `stop_farm` resets it. `tls` applies to `listen`.
    `explicit` is False when a submission starts the farm, so that its CPU affinity and visible GPUs do not
    restrict later submissions. A store of an older format is migrated, with the options in `migration`.
    `shared` converts the farm to a shared one, permanently.
    """
    nodes.require_linux()
    if slots is not None and slots < 1:
        raise InputError(f"--slots must be at least 1, not {slots}. For a store alone, use --no-node.")
    if slots is not None and node is False:
        raise InputError("--slots cannot be combined with --no-node. Give only one of them.")
    if gpus is not None and node is False:
        raise InputError("--gpus cannot be combined with --no-node. Give only one of them.")
    if not tls and listen is None:
        raise InputError("--no-tls applies to the address of --listen. Give both.")
    address = None if listen is None else str(ListenAddress.parse(listen))

    if shared or storage.is_marked_shared():
        sharing.check_host()
    if migration and migration.drain and storage.is_outdated():
        _wait_for_old_nodes(drain=True)  # Without the control lock, which `farm down --now` needs.
    with _hold_control_lock() as home:
        if storage.is_outdated():
            # The fence comes first: it refuses while tasks are running, and lets no other task start.
            with open_migrator(get_embedded_url(), migration) as migrator:
                migrator.fence_store()
            _stop_processes(home)
        previous = FarmOptions.load(home)
        options = FarmOptions(
            slots=slots or previous.slots,
            gpus=previous.gpus if gpus is None else gpus,
            node=(previous.node or slots is not None or gpus is not None) if node is None else node,
            listen=address or previous.listen,
            tls=tls if address else previous.tls,
            blob_port=blob_port or previous.blob_port,
        )
        if options.blob_port != previous.blob_port:
            check_blob_port(options)
        if shared and not storage.is_marked_shared():
            if is_up():
                _stop_nodes(None)
            _stop_processes(home)
            sharing.mark_shared(home)
        limits = get_current_limits(explicit=explicit)
        if (supervisor := Process.from_pid_file(home, "supervisor")).alive:
            changed = _update_running_farm(home, previous, options)
            if not (higher_limits := find_higher_limits(home)):
                return changed
            # Unlike SIGTERM, SIGKILL leaves the node and its tasks running.
            supervisor.stop(signal.SIGKILL, STORE_STOP_TIMEOUT)
            previous, limits = options, higher_limits
        _start_supervisor(home, previous, options, limits, migration)
        return True


def stop_farm(mode: Literal["drain", "now"] | None = None) -> bool:
    """Stop the farm and all its nodes, keeping its data. Return True if anything was running.

    `mode` "drain" waits for running tasks and "now" requeues them. With None, they cause a RefusedError.
    """
    drained = mode == "drain" and is_up()
    if drained:
        # Draining can take days, so it runs without the control lock, which `farm down --now` needs.
        with contextlib.suppress(UnreachableError):
            _stop_nodes(mode)
    with _hold_control_lock() as home:
        running = [
            role
            for role in ("supervisor", "store", "node", "server")
            if Process.from_pid_file(home, role).alive
        ]
        if running not in ([], ["server"]) and _is_store_available(home):
            try:
                _stop_nodes(mode)
            except UnconfirmedError as error:
                if mode != "now":
                    raise UnconfirmedError(f"{error}\n`farm down --now` stops the farm without it.") from None
                _stop_processes(home, stuck=True)
                FarmOptions.delete(home)
                raise UnconfirmedError(f"{error}\nThe rest of the farm is down.") from None
        elif "node" in running and mode != "now":
            raise UnreachableError(
                "the store is unreachable, so tasks may be running. "
                "Start it with `farm up`, or stop them with `farm down --now`."
            )
        _stop_processes(home)
        FarmOptions.delete(home)
    return drained or bool(running)


def _stop_nodes(mode: Literal["drain", "now"] | None) -> None:
    if not storage.is_outdated():
        nodes.stop_all_nodes(get_embedded_url(), mode)
    elif mode != "now":
        # With "now", the SIGTERM that ends the local node requeues its tasks.
        _wait_for_old_nodes(drain=mode == "drain")


def _wait_for_old_nodes(*, drain: bool) -> None:
    with open_migrator(get_embedded_url(), MigrationOptions(drain=drain)) as migrator:
        migrator.wait_for_old_nodes()


def restore_backup(backup: str) -> Path | None:
    """Replace the stopped store's data with `backup`. Return the directory that has the previous data."""
    with _open_stopped_store() as store:
        return recovery.restore_backup(store, Path(backup))


def repair_store(*, empty: bool = False) -> recovery.Repair | None:
    """Recover a damaged store, or with `empty` discard its data. Return None if it is undamaged."""
    with _open_stopped_store() as store:
        return recovery.Repair(recovery.reset_store(store), False) if empty else recovery.repair_store(store)


@contextlib.contextmanager
def _open_stopped_store() -> Iterator[storage.EmbeddedStore]:
    with _hold_control_lock() as home:
        store = storage.EmbeddedStore(home)
        if Process.from_pid_file(home, "store").alive and is_up():
            raise RefusedError("the embedded farm is up. Stop it first, with `farm down`.")
        if Process.from_pid_file(home, "supervisor").alive:
            raise RefusedError("the store is being restarted. Stop the farm first, with `farm down --now`.")
        store.choose_server()
        yield store


@contextlib.contextmanager
def _hold_control_lock() -> Iterator[Path]:
    """Hold the lock that serializes `up`, `down`, `restore` and `repair`, and yield the host's home."""
    home = get_host_home()
    with open_private(home / "control.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield home


def _start_supervisor(
    home: Path,
    previous: FarmOptions,
    options: FarmOptions,
    limits: InheritedLimits,
    migration: MigrationOptions | None,
) -> None:
    store = storage.EmbeddedStore(home)
    store.choose_server()
    if storage.is_marked_shared():
        sharing.ensure_runnable_redis(store)
    # On a full disk, this deletes the reserve file so that the files below can be written.
    DiskMonitor(store.directory).check()
    # Stop the children of a killed supervisor, so that the new one can start its own. Tasks keep running.
    old_node, old_store = Process.from_pid_file(home, "node"), Process.from_pid_file(home, "store")
    if old_node.alive and is_up():
        _check_node_change(home, options)
    old_node.stop(signal.SIGUSR2, NODE_STOP_TIMEOUT)
    (old_server := Process.from_pid_file(home, "server")).stop(signal.SIGTERM, SERVER_STOP_TIMEOUT)
    old_store.stop(signal.SIGTERM, STORE_STOP_TIMEOUT)
    _wait_for_lock(store)
    store.aof.verify()
    get_embedded_password()  # This raises for a damaged password file, which the supervisor could only log.
    # This creates the certificate, so that the long-lived supervisor does not import `cryptography`.
    storage.build_listener_settings(options)

    options.save(home)
    environment = build_daemon_environment()
    environment.pop("FARM_URL", None)
    command = build_module_command("farm.embedded.supervisor")
    limits.save(home)
    with limits.apply_to_children(environment) as environment:
        supervisor = Process.from_pid(start_daemon(command, environment, home / "supervisor.log"))
    try:
        _wait_for_store(home, supervisor, old_store)
        if storage.is_outdated():
            with open_migrator(get_embedded_url(), migration) as migrator:
                migrator.migrate_store()
        if storage.is_marked_shared():
            _wait_for_shared_farm(home, supervisor, old_server)
        if options.node:
            _wait_for_node(home, supervisor, old_node)
    except TasksRunningError:
        raise  # The store stays up, so that the old nodes can report their tasks.
    except FarmError:
        supervisor.stop(signal.SIGTERM, NODE_STOP_TIMEOUT + STORE_STOP_TIMEOUT)
        previous.save(home)
        raise


def _update_running_farm(home: Path, previous: FarmOptions, options: FarmOptions) -> bool:
    supervisor, store, node = (Process.from_pid_file(home, role) for role in ("supervisor", "store", "node"))
    server = Process.from_pid_file(home, "server")
    was_complete = store.alive and (node.alive or not options.node)
    if not store.alive:
        storage.EmbeddedStore(home).aof.verify()
        supervisor.send(signal.SIGUSR1)
    _wait_for_store(home, supervisor, store)

    if options != previous:
        replace_node = _check_node_change(home, options)
        if options.listen and (options.listen, options.tls) != (previous.listen, previous.tls):
            _change_listener(options.listen, options, previous)
        options.save(home)
        if (options.listen, options.blob_port) != (previous.listen, previous.blob_port):
            Process.from_pid_file(home, "server").stop(signal.SIGTERM, SERVER_STOP_TIMEOUT)
        if replace_node:
            node = Process.from_pid_file(home, "node")
            node.stop(signal.SIGUSR2 if options.node else signal.SIGTERM, NODE_STOP_TIMEOUT)
    if storage.is_marked_shared():
        _wait_for_shared_farm(home, supervisor, server)
    if options.node:
        try:
            _wait_for_node(home, supervisor, node)
        except FarmError:
            previous._replace(listen=options.listen, tls=options.tls, blob_port=options.blob_port).save(home)
            raise
    return options != previous or not was_complete


def _check_node_change(home: Path, options: FarmOptions) -> bool:
    """Return True if the node must be replaced to match `options`. Refuse to shrink a busy node."""
    node = Process.from_pid_file(home, "node")
    with nodes.connect(get_embedded_url()) as connection:
        status = nodes.find_node_status(connection, node) if node.alive else None
    if status is None:
        return node.alive
    slots = (options.slots or status.slots) if options.node else 0
    if slots < status.slots and status.running:
        raise RefusedError(
            f"node {status.name} is running tasks on its {status.slots} slots, so it cannot be reduced to "
            f"{slots}. Run `farm down --drain` or `farm down --now` first."
        )
    gpus = set(status.gpus if options.gpus is None else options.gpus)
    if removed := sorted({gpu for task in status.running for gpu in task.gpus} - gpus):
        raise RefusedError(
            f"node {status.name} is running tasks on GPU {removed[0]}, so --gpus must include it. "
            "Run `farm down --drain` or `farm down --now` first."
        )
    return slots != status.slots or gpus != set(status.gpus)


def _change_listener(listen: str, options: FarmOptions, previous: FarmOptions) -> None:
    """Change the running server's TCP listener. Redis keeps the old one if binding the new one fails."""
    settings = ({"tls-port": "0"} if previous.tls else {}) | storage.build_listener_settings(options)
    previous_address = previous.listen
    with redis.Redis(unix_socket_path=get_embedded_socket(), password=get_embedded_password()) as server:
        old = ListenAddress.parse(previous_address) if previous_address else None
        if old and (options.tls != previous.tls or not ListenAddress.parse(listen).covers(old)):
            # A node would keep its open connections and appear healthy, but its runners could not connect.
            clients = server.client_list()
            if any(client["laddr"].endswith(f":{old.port}") for client in clients):
                raise RefusedError(
                    f"nodes or clients are connected to {previous_address}, and would be disconnected. "
                    "Run `farm down` first, and afterwards give them the new URL."
                )
        try:
            server.execute_command("CONFIG", "SET", *chain.from_iterable(settings.items()))
        except redis.ResponseError as error:
            # Redis has no error code for an unknown setting, so only the text identifies it.
            if "Unknown option" in str(error):
                raise RefusedError(f"cannot listen on {listen}. {_NO_TLS_SUPPORT}.") from None
            raise RefusedError(
                f"cannot listen on {listen}. Choose a free port on an address of this machine."
            ) from None


def _wait_for_lock(store: storage.EmbeddedStore) -> None:
    """Raise RefusedError if the store stays locked. A killed server's child may hold the lock briefly."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return store.lock().close()
        except RefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(POLL_SECONDS)


def _wait_for_store(home: Path, supervisor: Process, old: Process) -> None:
    """Wait until the store replies to PING. The timeout does not run while it is loading.

    `old` is the previous server process, whose exit does not count as a failed start.
    """
    store = storage.EmbeddedStore(home)
    deadline = time.monotonic() + _REPLY_TIMEOUT_SECONDS
    while True:
        reply = storage.ping()
        # A new server can reply before the supervisor has written its pid file, which callers rely on.
        if reply == "PONG" and Process.from_pid_file(home, "store").alive:
            return
        process = _get_current_child(home, "store", supervisor)
        if process != old and not process.alive:
            cause = store.read_exit_reason(process.pid)
            raise RefusedError(f"the store did not start: {cause}\n{_suggest_remedy(store, cause)}.")
        if reply == "LOADING":
            deadline = time.monotonic() + _REPLY_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise UnreachableError(
                f"the store does not respond. See {store.log} and supervisor.log beside it."
            )
        time.sleep(POLL_SECONDS)


def _suggest_remedy(store: storage.EmbeddedStore, cause: str) -> str:
    """Return the next step for a server that exited with the log message `cause`."""
    if re.search(r"TCP|\((tcp|tls)\)", cause):
        return "Give another --listen, or `farm down` to reset it"
    if "Bad directive" in cause and ">>> 'tls-" in "".join(read_log_tail(store.log)[-2:]):
        return _NO_TLS_SUPPORT
    return f"See {store.log}. If the store's files are damaged, run `farm repair`"


def _wait_for_shared_farm(home: Path, supervisor: Process, old_server: Process) -> None:
    """Set the mode in the store, and wait until the server listens."""
    sharing.share_store(get_embedded_url())
    supervisor.send(signal.SIGUSR1)
    sharing.wait_for_server(
        home / "server.log", lambda: _get_current_child(home, "server", supervisor), old_server
    )


def _wait_for_node(home: Path, supervisor: Process, old: Process) -> None:
    """Wait until the node is ready. The exit of `old`, its previous process, is not a failed start."""
    log = home / "node.log"
    deadline = time.monotonic() + nodes.START_SECONDS
    with nodes.connect(get_embedded_url()) as connection:
        while time.monotonic() < deadline:
            process = _get_current_child(home, "node", supervisor)
            if process.alive:
                status = nodes.find_node_status(connection, process)
                if status and status.state in nodes.READY_STATES:
                    return
                if status and status.state == "stopping" and status.running:
                    raise RefusedError(
                        f"node {status.name} is stopping and still has tasks. "
                        "Wait for them, or run `farm down --now` first."
                    )
            elif process != old:
                raise RefusedError(f"the node did not start: {read_last_log_line(log)}")
            elif Process.from_pid_file(home, "supervisor") == supervisor:
                # The supervisor writes its pid file only after installing its signal handlers.
                supervisor.send(signal.SIGUSR1)
            time.sleep(nodes.NODE_POLL_SECONDS)
    raise RefusedError(f"the node was not up after {nodes.START_SECONDS} s. See {log}.")


def _get_current_child(home: Path, role: str, supervisor: Process) -> Process:
    """Return the supervisor's latest child in `role`. Raise RefusedError if the supervisor has exited."""
    if not supervisor.alive:
        raise RefusedError(f"the farm did not start: {read_last_log_line(home / 'supervisor.log')}")
    return Process.from_pid_file(home, role)


def _is_store_available(home: Path) -> bool:
    """Return True if the store replies, after waiting for a restart that is in progress."""
    supervisor = Process.from_pid_file(home, "supervisor")
    try:
        if not Process.from_pid_file(home, "store").alive:
            storage.EmbeddedStore(home).aof.verify()
        _wait_for_store(home, supervisor, Process.from_pid_file(home, "store"))
    except FarmError:
        return False
    return True


def _stop_processes(home: Path, *, stuck: bool = False) -> None:
    supervisor = Process.from_pid_file(home, "supervisor")
    if stuck:
        # The node has already timed out. Signal the supervisor first, or it would restart the node.
        supervisor.send(signal.SIGTERM)
        Process.from_pid_file(home, "node").stop(signal.SIGKILL, 0)
    supervisor.stop(signal.SIGTERM, NODE_STOP_TIMEOUT + STORE_STOP_TIMEOUT)
    # Children remain only if the supervisor was killed.
    stop_children(home)
