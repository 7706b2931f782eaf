"""`farm autoscale ...`."""

import os
from dataclasses import replace
from typing import Annotated, cast

import typer

from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.nodes import parse_option, with_node_options
from farm.cli.selection import connect
from farm.display.text import format_timestamp
from farm.display.warnings import print_warning
from farm.embedded.background import build_daemon_environment
from farm.model.node import NodeOptions
from farm.model.pools import PROVIDERS, PoolOptions, PoolStatus, ProviderName
from farm.model.units import parse_duration
from farm.model.values import format_names
from farm.protocol.pools import AddPool, ListPools, SetPoolMode

PoolName = Annotated[str, typer.Argument(metavar="NAME", help="The pool's name.")]


def _format_note(pool: PoolStatus) -> str:
    notes = [
        pool.retry_at and f"retries at {format_timestamp(pool.retry_at)}",
        pool.last_error and f"last error at {format_timestamp(pool.failed_at)}: {pool.last_error}",
    ]
    return "; ".join(str(note) for note in notes if note)


POOLS = Listing(
    (
        *("name", "provider", "state", "min_nodes", "max_nodes", "slots", "running", "pending"),
        *("allocations", "last_error", "failed_at", "retry_at"),
    ),
    (
        Column("POOL", lambda pool: pool.name),
        Column("PROVIDER", lambda pool: pool.provider),
        Column("STATE", lambda pool: pool.state),
        Column("RUNNING", lambda pool: f"{pool.running}/{pool.max_nodes}", right=True),
        Column("PENDING", lambda pool: str(pool.pending), right=True),
        Column("ALLOCATIONS", lambda pool: format_names([str(each) for each in pool.allocations])),
        Column("NOTE", _format_note),
    ),
)


@with_node_options
def add_pool(
    name: PoolName,
    node: NodeOptions,
    provider: Annotated[str, typer.Option(metavar="|".join(PROVIDERS), help="What starts the nodes.")],
    max_nodes: Annotated[int, typer.Option(metavar="N", help="The limit, including pending allocations.")],
    slots: Annotated[int, typer.Option(metavar="N", help="The CPUs of each node.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- PROVIDER ARGUMENTS]", help="Further arguments for sbatch or qsub."),
    ] = None,
    min_nodes: Annotated[int, typer.Option(metavar="N", help="Nodes to keep even without work.")] = 0,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="The time limit of each allocation.")
    ] = None,
    start: Annotated[
        str | None, typer.Option(metavar="LINE", help="A shell line that runs $FARM_NODE_COMMAND somewhere.")
    ] = None,
    stop: Annotated[
        str | None, typer.Option(metavar="LINE", help="A shell line that releases what --start acquired.")
    ] = None,
) -> None:
    """Add a pool, which starts nodes whenever queued tasks could use them.

    Each node stops after `--idle-exit` without work, which is 5 minutes by default. The provider's commands
    run on the server's host, with the current environment.

    Examples:
        farm autoscale add batch --provider slurm --max-nodes 20 --slots 32 --time 4h -- --partition short
        farm autoscale add local --provider command --max-nodes 2 --slots 4 --start '$FARM_NODE_COMMAND'
    """
    options = PoolOptions(
        name=name,
        provider=cast(ProviderName, provider),
        max_nodes=max_nodes,
        min_nodes=min_nodes,
        node=replace(node, slots=slots),
        time=parse_option("--time", time, parse_duration),
        start=start,
        stop=stop,
        arguments=arguments or [],
        directory=os.getcwd(),
        environment={
            key: value for key, value in build_daemon_environment().items() if not key.startswith("FARM_")
        },
    )
    options.validate()
    has_server = connect().transport.send(AddPool(options))
    print_warning(
        f"pool {name} is added"
        + ("" if has_server else "; it starts nodes once a server runs (`farm up` or `farm server start`)")
    )


@with_output_format
def list_pools(output_format: OutputFormat) -> None:
    """List the pools, with their allocations and their providers' last errors.

    Examples:
        farm autoscale list
        farm autoscale list --json
    """
    POOLS.write(connect().transport.send(ListPools()), output_format)


def pause_pool(name: PoolName) -> None:
    """Stop a pool from starting nodes, and cancel its pending allocations. Its running nodes continue.

    Examples:
        farm autoscale pause batch
    """
    connect().transport.send(SetPoolMode(name, "paused"))
    print_warning(f"pool {name} is paused; `farm autoscale resume {name}` undoes that")


def resume_pool(name: PoolName) -> None:
    """Let a paused pool start nodes again, or end a pool's backoff.

    Examples:
        farm autoscale resume batch
    """
    connect().transport.send(SetPoolMode(name, "active"))
    print_warning(f"pool {name} is active")


def remove_pool(
    name: PoolName,
    now: Annotated[bool, typer.Option("--now", help="Terminate and requeue its nodes' tasks.")] = False,
) -> None:
    """Cancel a pool's pending allocations, stop its nodes after their running tasks, and delete it.

    Examples:
        farm autoscale remove batch
    """
    connect().transport.send(SetPoolMode(name, "evicting" if now else "removing"))
    print_warning(f"pool {name} is being removed; it is listed until its last allocation has ended")
