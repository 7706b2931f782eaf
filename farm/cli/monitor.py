"""`farm monitor`."""

import os
from typing import Annotated

import typer

from farm.cli.nodes import find_join_url
from farm.cli.selection import connect
from farm.client.client import Client
from farm.display.warnings import print_warning
from farm.embedded.settings import find_server_socket, get_or_create_secret
from farm.errors import InputError, PermissionDeniedError, RefusedError
from farm.protocol.identity import CreateLoginLink, GetIdentity
lazy from farm.monitor import server

_USER = "farm"


def run_monitor(
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port, or 0 for any free one.")
    ] = 5555,
    address: Annotated[
        str,
        typer.Option(metavar="HOST", help="The address to listen on. Use a TLS proxy unless it is loopback."),
    ] = "127.0.0.1",
    login: Annotated[
        bool, typer.Option("--login", help="On a shared farm: print a link that signs you in, and exit.")
    ] = False,
) -> None:
    """Monitor and control the farm in a browser, with Flower.

    It prints the URL and the credentials, and runs until Ctrl-C. The password is generated once and stored,
    unless FARM_MONITOR_PASSWORD is set. On a shared farm, root runs the monitor, and users sign in with
    --login.

    Examples:
        farm monitor
        farm monitor --port 8080
        farm monitor --login
    """
    if login:
        print(connect().transport.send(CreateLoginLink()))
        return
    configured_password = os.environ.get("FARM_MONITOR_PASSWORD")
    if configured_password and not (configured_password.isascii() and configured_password.isprintable()):
        raise InputError("FARM_MONITOR_PASSWORD may contain only printable ASCII; change it, or unset it")
    if not address.strip():
        raise InputError("--address is empty; give a host such as 127.0.0.1")
    client = connect()
    if client.transport.send(GetIdentity()).is_shared:
        _serve_shared_farm(address, port)
        return
    password = configured_password or get_or_create_secret("monitor-password")

    def print_credentials(url: str, is_loopback: bool) -> None:
        displayed_password = "that of FARM_MONITOR_PASSWORD" if configured_password else password
        print(f"address:  {url}\nuser:     {_USER}\npassword: {displayed_password}", flush=True)
        _warn_unless_loopback(is_loopback)

    server.serve(client, address, port, f"{_USER}:{password}", print_credentials)


def _serve_shared_farm(address: str, port: int) -> None:
    # Flower needs the store's URL, and acting for other users needs an administrator's connection.
    if os.geteuid():
        raise PermissionDeniedError(
            "permission denied: root runs a shared farm's monitor; sign in with `farm monitor --login`"
        )
    if not (socket_path := find_server_socket()):
        raise RefusedError("the monitor of a shared farm needs a server on this host: `farm server start`")

    def print_address(url: str, is_loopback: bool) -> None:
        print(f"address:  {url}\nsign-in:  each user runs `farm monitor --login`", flush=True)
        _warn_unless_loopback(is_loopback)

    unused_credentials = f"{_USER}:{os.urandom(24).hex()}"
    server.serve(Client(find_join_url(None)), address, port, unused_credentials, print_address, socket_path)


def _warn_unless_loopback(is_loopback: bool) -> None:
    if not is_loopback:
        print_warning("other machines can reach this port, and HTTP is not encrypted")
