"""`farm nodes` and `farm node ...`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
lazy import shlex

import typer

from farm.cli.declaration import declare_option_group
from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.selection import connect
from farm.display.text import format_bytes, format_pairs, format_timestamp
from farm.display.warnings import print_warning
from farm.errors import FarmError, InputError, UnreachableError
from farm.model.records import NodeStatus
from farm.model.values import prefix_errors
lazy from farm.embedded import lifecycle
lazy from farm.embedded.nodes import detach_node, run_node
lazy from farm.embedded.servers import ensure_shared_server
lazy from farm.embedded.settings import get_configured_url, get_embedded_url, get_host_home
lazy from farm.model.hosts import check_name
lazy from farm.model.job.options import OPTIONS
lazy from farm.model.node import NodeOptions
lazy from farm.model.units import parse_duration, parse_size


def _format_resources(node: NodeStatus) -> str:
    gpu_usage = {"gpus": f"{node.used_gpus:g}/{len(node.gpus)}"} if node.gpus else {}
    return format_pairs(
        gpu_usage | {key: f"{node.used_resources.get(key, 0)}/{n}" for key, n in node.resources.items()}
    )


def _format_jobs(node: NodeStatus) -> str:
    jobs = Counter(allocation.job for allocation in node.running)
    return " ".join(str(job) if tasks == 1 else f"{job}x{tasks}" for job, tasks in sorted(jobs.items()))


def _format_note(node: NodeStatus) -> str:
    notes = [
        node.reason,
        node.state == "silent" and f"last seen {format_timestamp(node.seen_at)}",
        node.restarting and "restarting",
        node.maintenance_at
        and f"maintenance from {format_timestamp(node.maintenance_at)}"
        + (f" to {format_timestamp(node.maintenance_until)}" if node.maintenance_until else ""),
        node.reserved_for and f"reserved for {node.reserved_for}",
        node.expires_at and f"until {format_timestamp(node.expires_at)}",
    ]
    return "; ".join(str(note) for note in notes if note)


NODES = Listing(
    (
        *("name", "state", "reason", "host", "groups", "slots", "used_slots", "mem", "used_mem", "gpus"),
        *("resources", "used_resources", "running", "reserved_for", "seen_at", "expires_at", "pid"),
        "limits",
        *("version", "used_gpus", "maintenance_at", "maintenance_until"),
    ),
    (
        Column("NODE", lambda node: node.name),
        Column("STATE", lambda node: node.state),
        Column("SLOTS", lambda node: f"{node.used_slots}/{node.slots}", right=True),
        Column("MEMORY", lambda node: f"{format_bytes(node.used_mem)}/{format_bytes(node.mem)}", right=True),
        Column("LIMITS", lambda node: node.limits),
        Column("RESOURCES", _format_resources),
        Column("GROUPS", lambda node: ",".join(node.groups)),
        Column("JOBS", _format_jobs),
        Column("VERSION", lambda node: node.version or ""),
        Column("NOTE", _format_note),
    ),
)


def _complete_node() -> list[str]:
    try:
        return [node.name for node in connect().nodes()]
    except FarmError:
        return []


NodeName = Annotated[
    str,
    typer.Argument(
        metavar="NODES", help="A name, or a range such as calc[1-3].", autocompletion=_complete_node
    ),
]


def _build_node_options(
    group: list[str] | None,
    mem: str | None,
    gpus: str | None,
    resource: list[str] | None,
    idle_exit: str | None,
    ship_timeout: str | None,
) -> NodeOptions:
    return NodeOptions(
        home="",
        groups=[check_name("group", name) for name in group or ()],
        mem=parse_option("--mem", mem, parse_size),
        gpus=None if gpus is None else gpus.replace(",", " ").split(),
        resources=parse_option("--resource", resource, OPTIONS["resource"].parse) or {},
        idle_exit=parse_option("--idle-exit", idle_exit, parse_duration),
        ship_timeout=parse_option("--ship-timeout", ship_timeout, parse_duration),
    )


with_node_options = declare_option_group(
    "node",
    _build_node_options,
    {
        flag.replace("-", "_"): (annotation, typer.Option(None, f"--{flag}", metavar=metavar, help=text))
        for flag, annotation, metavar, text in (
            ("group", list[str] | None, "GROUP", "A group (partition) to join. Repeatable."),
            ("mem", str | None, "SIZE", "Memory to offer, such as 64G."),
            ("gpus", str | None, "IDS", "GPUs to offer, such as 0,1."),
            ("resource", list[str] | None, "NAME=N", "A counted resource to offer. Repeatable."),
            ("idle-exit", str | None, "TIME", "Stop after this long without work."),
            (
                "ship-timeout",
                str | None,
                "TIME",
                "How long an exit waits for stalled shipping. Default: 10m.",
            ),
        )
    },
)
"""Provides the parameter `node: NodeOptions` of the commands that start nodes."""


@with_output_format
def list_nodes(output_format: OutputFormat) -> None:
    """List the nodes, their groups (partitions) and their running jobs.

    Examples:
        farm nodes
        farm nodes --json
    """
    NODES.write(connect().nodes(), output_format)


@with_node_options
def start_node(
    node: NodeOptions,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Default: the host's name.")
    ] = None,
    slots: Annotated[int | None, typer.Option(metavar="N", min=1, help="CPUs to offer.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Run in the background; print its process id once it is up.")
    ] = False,
    url_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read the farm's URL from this file.")
    ] = None,
    lifetime: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The node's walltime. It starts no task that would outlast it."),
    ] = None,
) -> None:
    """Run a node on this machine.

    By default the node offers the CPUs, memory and GPUs that are available to this process. In the
    foreground, Ctrl-C stops it and requeues its tasks.

    Examples:
        farm node start --url-file farm.url --group fast --detach
        farm node start --slots 16 --gpus 0,1 --lifetime 8h --idle-exit 10m
    """
    options = replace(
        node,
        home=str(get_host_home()),
        name=None if name is None else check_name("node", name),
        slots=slots,
        lifetime=parse_option("--lifetime", lifetime, parse_duration),
    )
    ensure_shared_server(url := find_join_url(url_file))
    if detach:
        print(detach_node(url, options))
    else:
        run_node(url, options)


def parse_option[Value](flag: str, value: object, parse: Callable[[Any], Value]) -> Value | None:
    """Parse the value of the option `flag`, or return None if it was not given."""
    with prefix_errors(flag):
        return None if value is None else parse(value)


def find_join_url(url_file: Path | None) -> str:
    """Return the URL in `url_file`, the configured URL, or that of the running embedded farm."""
    if url_file:
        tokens = url_file.read_text("utf-8-sig", "replace").split()
        if len(tokens) != 1 or "://" not in tokens[0]:
            raise InputError(f"{url_file} does not hold a farm's URL; write it with `farm url > FILE`")
        return tokens[0]
    if url := get_configured_url():
        return url
    if not lifecycle.is_up():
        raise UnreachableError("there is no farm to join; give --url-file, set FARM_URL, or run `farm up`")
    return get_embedded_url()


def drain_node(
    name: NodeName,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Shown in `farm nodes`.")] = None,
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When the maintenance begins: 22:00, +2h or 2030-01-31T22:00."),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="When the nodes resume by themselves.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return once the nodes are drained and idle.")] = False,
) -> None:
    """Let a node finish its running tasks and start no new ones, as for maintenance.

    Before `--at`, the node starts no task whose `--time` would run into the maintenance.

    Examples:
        farm node drain calc3 --reason 'disk full'
        farm node drain 'calc[1-8]' --at 2030-01-31T08:00 --until 12:00
    """
    connect().drain(name, reason, at=at, until=until, wait=wait)
    state = "is scheduled for maintenance" if at and not wait else "is drained"
    print_warning(f"node {name} {state}; `farm node resume {shlex.quote(name)}` undoes that")


def restart_node(
    name: NodeName,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return before it has restarted.")] = False,
) -> None:
    """Restart a node with the same options, as after an upgrade. Its running tasks continue.

    Examples:
        farm node restart 'calc[1-8]'
    """
    connect().restart_node(name, wait=not no_wait)
    print_warning(f"node {name} {'is restarting' if no_wait else 'has restarted'}")


def resume_node(name: NodeName) -> None:
    """Let a drained node start tasks again, or cancel the scheduled maintenance of one that is not drained.

    Examples:
        farm node resume calc3
    """
    connect().resume(name)
    print_warning(f"node {name} is no longer drained")


def stop_node(
    name: NodeName,
    now: Annotated[bool, typer.Option("--now", help="Terminate and requeue its tasks.")] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return before it has stopped.")] = False,
) -> None:
    """Stop a local or remote node after its running tasks have ended.

    Examples:
        farm node stop calc3
        farm node stop calc3 --now
    """
    connect().stop_node(name, now=now, wait=not no_wait)
    print_warning(f"node {name} {'is stopping' if no_wait else 'has stopped'}")


def remove_node(name: NodeName) -> None:
    """Unregister a node that has stopped or is permanently lost.

    Examples:
        farm node remove calc3
    """
    connect().remove_node(name)
    print_warning(f"node {name} is removed")
