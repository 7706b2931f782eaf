"""`farm server start`."""

from pathlib import Path
from typing import Annotated

import typer

from farm.cli.nodes import find_join_url
from farm.errors import InputError
lazy from farm.embedded.address import ListenAddress
lazy from farm.embedded.servers import detach_server, run_server
lazy from farm.embedded.settings import get_blob_directory
lazy from farm.model.server import ServerOptions


def start_server(
    url_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read the farm's URL from this file.")
    ] = None,
    head: Annotated[
        bool, typer.Option("--head", help="Keep the farm's blob store, with tasks' output, in FARM_HOME.")
    ] = False,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="With --head: accept other machines' output, over TLS."),
    ] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background, until `farm down`; print its process id.")
    ] = False,
) -> None:
    """Run a server of the farm on this machine.

    The servers of a farm elect a leader, which starts jobs at their --begin time and expires leases even if
    no node is up. `farm up` runs a server, so this command is for a farm on your own Redis, or for a login
    host of a shared farm, where root runs it to let every account submit.

    Examples:
        farm server start --url-file farm.url --detach
        farm server start --head --listen 0.0.0.0:6381
    """
    if listen and not head:
        raise InputError("--listen opens the port of the blob store, so it needs --head")
    host, port = ListenAddress.parse(listen) if listen else (None, 0)
    options = ServerOptions(
        blob_directory=str(get_blob_directory()) if head else None, listen=host, port=port
    )
    if detach:
        print(detach_server(find_join_url(url_file), options))
    else:
        run_server(find_join_url(url_file), options)
