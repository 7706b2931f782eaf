"""Start a server process on this machine."""

import dataclasses
import fcntl
import json
import os
from typing import NoReturn

from farm.embedded.address import ListenAddress
from farm.embedded.background import build_daemon_environment, build_module_command, start_daemon
from farm.embedded.daemon import exec_clean
from farm.embedded.nodes import connect
from farm.embedded.options import FarmOptions
from farm.embedded.processes import Process
from farm.embedded.settings import get_host_home, get_server_socket, open_private
from farm.errors import InputError, RefusedError
from farm.model.server import ServerOptions
lazy from farm.embedded import sharing


def run_server(url: str, options: ServerOptions) -> NoReturn:
    """Replace this process with a server of the farm at `url`."""
    command = build_module_command("farm.server", json.dumps(dataclasses.asdict(options)))
    exec_clean(command, {**build_daemon_environment(), "FARM_URL": url})


def detach_server(url: str, options: ServerOptions) -> int:
    """Start a server in the background, and return its pid. `farm down` stops it."""
    home = get_host_home()
    with connect(url) as connection:
        connection.open()
    if Process.from_pid_file(home, "server").alive or (
        connection.is_shared and sharing.is_server_listening()
    ):
        raise RefusedError("a server is already running on this host")
    command = build_module_command("farm.server", json.dumps(dataclasses.asdict(options)))
    environment = {**build_daemon_environment(), "FARM_URL": url}
    process = Process.from_pid(start_daemon(command, environment, home / "server.log"))
    process.write_pid_file(home, "server")
    if connection.is_shared and get_server_socket():
        sharing.wait_for_server(home / "server.log", lambda: process)
    return process.pid


def ensure_shared_server(url: str) -> None:
    """If the farm at `url` is shared, start this host's server unless it is running."""
    if os.geteuid() or not get_server_socket():
        return
    with connect(url) as connection:
        connection.open()
    if connection.is_shared:
        # The lock serializes nodes that start at the same time.
        with open_private(get_host_home() / "server.lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not sharing.is_server_listening():
                sharing.check_host()
                detach_server(url, ServerOptions())


def check_blob_port(options: FarmOptions) -> None:
    """Raise an error unless the embedded server will be able to listen on `options.blob_port`."""
    if not options.listen:
        raise InputError("--blob-port applies to the address of --listen. Give both.")
    store_address = ListenAddress.parse(options.listen)
    if store_address.port == options.blob_port:
        raise InputError(f"--blob-port must differ from the port of --listen, {store_address.port}")
    store_address._replace(port=options.blob_port or 0).create_server().close()
