"""The periodic job that scales every pool to the demand."""

from farm.embedded.settings import get_host_home
from farm.model.pools import Pool
from farm.server.context import ServerContext
from farm.store import pools
from farm.store.nodes import read_nodes
lazy from farm.server.autoscaling.command import CommandProvider
lazy from farm.server.autoscaling.gridengine import GridEngineProvider
lazy from farm.server.autoscaling.pbs import PbsProvider
lazy from farm.server.autoscaling.provider import Provider
lazy from farm.server.autoscaling.reconciler import PoolReconciler
lazy from farm.server.autoscaling.slurm import SlurmProvider


def _create_provider(context: ServerContext, pool: Pool) -> Provider:
    provider_types: dict[str, type[Provider]] = {
        "slurm": SlurmProvider,
        "pbs": PbsProvider,
        "gridengine": GridEngineProvider,
        "command": CommandProvider,
    }
    directory = get_host_home() / "pools" / pool.options.name
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    provider_type = provider_types[pool.options.provider]
    return provider_type(pool.options, context.public_url, directory, context.connection.identity)


def scale_pools(context: ServerContext) -> None:
    """Update every pool's allocations, cancel the surplus, and submit those that queued tasks could use."""
    reconcilers = [
        PoolReconciler(context, pool, _create_provider(context, pool))
        for pool in pools.read_pools(context.connection)
    ]
    if not reconcilers:
        return
    for reconciler in reconcilers:
        reconciler.poll_provider()
    nodes = {node.name: node for node in read_nodes(context.connection)}
    for reconciler in reconcilers:
        reconciler.update_allocations(nodes)
    demand = pools.compute_demand(
        context.connection, [reconciler.build_supply() for reconciler in reconcilers]
    )
    for reconciler, new_count in zip(reconcilers, demand["new_counts"], strict=True):
        reconciler.cancel_surplus(set(demand["surplus"]))
        reconciler.submit_allocations(new_count)
        reconciler.finish_pass()
