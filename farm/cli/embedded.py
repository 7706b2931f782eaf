"""`farm up`, `down` and `url`."""

import os
from typing import Annotated

import typer

from farm.display.warnings import print_warning
from farm.embedded import lifecycle
from farm.embedded.settings import find_server_socket, get_configured_url, get_embedded_url
from farm.embedded.storage import is_marked_shared
from farm.errors import InputError, PermissionDeniedError


def start_farm(
    slots: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="CPUs for the local node. Default: all available.")
    ] = None,
    gpus: Annotated[
        str | None,
        typer.Option(metavar="IDS", help="GPUs for the local node, such as 0,1. Default: all detected."),
    ] = None,
    node: Annotated[
        bool | None, typer.Option("--node/--no-node", help="Whether tasks run on this machine too.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Let other machines join, over TLS.")
    ] = None,
    no_tls: Annotated[
        bool, typer.Option("--no-tls", help="With --listen: send the password and all jobs unencrypted.")
    ] = False,
    blob_port: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=65535,
            help="With --listen: the port for nodes' output. Default: any free one.",
        ),
    ] = None,
    shared: Annotated[
        bool,
        typer.Option("--shared", help="As root: let every account submit, and run tasks as their submitter."),
    ] = False,
) -> None:
    """Start the embedded farm in the background.

    The command returns when the farm is ready, and is safe to repeat. Options that differ from those of the
    running farm are either applied or refused.

    Examples:
        farm up --slots 8
        farm up --no-node --listen head:6380
        sudo farm up --shared
    """
    started = lifecycle.start_farm(
        slots=slots,
        gpus=None if gpus is None else gpus.replace(",", " ").split(),
        node=node,
        listen=listen,
        tls=not no_tls,
        blob_port=blob_port,
        shared=shared,
    )
    print_warning("the embedded farm is up" if started else "the embedded farm is already up")
    if not no_tls and lifecycle.get_public_url().startswith("redis://"):
        print_warning(
            "it listens without TLS. To encrypt, run `farm down`, then `farm up --listen HOST:PORT`"
        )
    if get_configured_url() not in (None, get_embedded_url(), lifecycle.get_public_url()):
        print_warning("other commands use another farm, which FARM_URL or your farm.toml names")
    elif not get_configured_url() and (path := _find_foreign_socket()):
        print_warning(f"other commands use the shared farm at {path}, unless FARM_SOCKET is set to be empty")


def _find_foreign_socket() -> str | None:
    """Return the socket of this host's shared farm, unless that is this user's embedded farm."""
    return None if is_marked_shared() else find_server_socket()


def stop_farm(
    drain: Annotated[bool, typer.Option("--drain", help="Wait for running tasks to end.")] = False,
    now: Annotated[bool, typer.Option("--now", help="Terminate and requeue running tasks.")] = False,
) -> None:
    """Stop the embedded farm and keep its data.

    If tasks are running, either --drain or --now is required.

    Examples:
        farm down
        farm down --drain
    """
    if drain and now:
        raise InputError("--drain and --now are mutually exclusive")
    stopped = lifecycle.stop_farm("drain" if drain else "now" if now else None)
    if not stopped and os.geteuid() and _find_foreign_socket():
        raise PermissionDeniedError("permission denied: only root can stop a shared farm")
    print_warning("the embedded farm is down" if stopped else "the embedded farm is already down")


def print_url() -> None:
    """Print the URL with which other machines join the farm.

    It contains the password and the certificate's fingerprint. Anyone who has it can run commands on every
    node.

    Examples:
        (umask 077; farm url > farm.url)
    """
    if not (get_configured_url() or lifecycle.is_up()) and _find_foreign_socket():
        raise PermissionDeniedError("permission denied: only root on its head has a shared farm's URL")
    print(get_configured_url() or lifecycle.get_public_url())
