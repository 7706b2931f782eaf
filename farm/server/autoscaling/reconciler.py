"""Keeps one pool's stored allocations consistent with its provider's jobs and the farm's nodes."""

import copy
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from farm.errors import NotFoundError, RefusedError
from farm.model.pools import TOKEN_LENGTH, AllocationState, Pool, PoolAllocation
from farm.model.records import NodeStatus
from farm.server.autoscaling.provider import Provider, ProviderError, ProviderJob
from farm.server.context import ServerContext
from farm.store import pools
from farm.store.nodes import set_node_state
from farm.store.schema.pools import PoolSupply

log = logging.getLogger(__name__)

_INITIAL_BACKOFF, _MAX_BACKOFF = 2, 600
_MAX_SUBMISSIONS_PER_PASS = 20
# The following are in seconds. An allocation ends if its node takes this long to register, or is silent.
_NODE_TIMEOUT = 900
# A submission command can outlive the server that ran it, so its job may be listed only after this delay.
_SUBMISSION_TIMEOUT = 15
# A pending allocation is cancelled only after this long without demand, to avoid a submit-and-cancel loop.
_SURPLUS_TIMEOUT = 5
# After its node has stopped, a job has this long to exit before it is cancelled.
_EXIT_TIMEOUT = 10
# A failing --stop line is retried for this long.
_RELEASE_TIMEOUT = 120
_MAX_LOG_COUNT = 100


class PoolReconciler:
    """One pass over a pool. Each change is stored before its side effect, so a new leader can complete it."""

    def __init__(self, context: ServerContext, pool: Pool, provider: Provider) -> None:
        self._context, self._pool, self._provider, self._state = context, pool, provider, pool.state
        self._saved_state = copy.deepcopy(pool.state)
        self._jobs: dict[str, ProviderJob] | None = None
        """The provider's jobs, or None if they were not listed in this pass."""
        if self._state.mode_revision != pool.mode_revision:
            self._state.mode_revision, self._state.polled_at = pool.mode_revision, 0
            self._reset_backoff()

    def save_state(self) -> None:
        """Store the pool's state if it has changed."""
        if self._state != self._saved_state:
            pools.write_pool_state(self._context.connection, self._pool, self._context.instance)
            self._saved_state = copy.deepcopy(self._state)

    def _reset_backoff(self) -> None:
        self._state.failure_count, self._state.retry_at = 0, 0

    def _extend_backoff(self) -> None:
        delay = _INITIAL_BACKOFF * 2 ** (self._state.failure_count - 1)
        self._state.retry_at = time.time() + min(delay, _MAX_BACKOFF)

    def _record_failure(self, error: object, started_at: float) -> None:
        """Record `error`. Attempts that started before the previous failure do not lengthen the backoff."""
        state, message = self._state, str(error).replace(self._provider.url, "$FARM_URL")
        if message != state.last_error:
            log.warning("pool %s: %s", self._pool.options.name, message)
        if started_at >= state.failed_at or not state.failure_count:
            state.failure_count += 1
            self._extend_backoff()
        state.last_error, state.failed_at = message, time.time()

    def _set_state(self, allocation: PoolAllocation, state: AllocationState) -> None:
        if allocation.state != state:
            allocation.state, allocation.changed_at = state, time.time()

    def _fail_allocation(self, allocation: PoolAllocation, cause: str) -> None:
        message = f"allocation {allocation.node} {cause}{self._provider.describe_exit(allocation.node)}"
        self._record_failure(message, allocation.created_at)
        self._set_state(allocation, "ending")

    def poll_provider(self) -> None:
        """List the provider's jobs if that is due. Call it before reading the nodes, which is then newer."""
        state, now = self._state, time.time()
        expects_change = any(
            allocation.state not in ("pending", "running") for allocation in state.allocations
        )
        is_recent = any(now - allocation.created_at < 60 for allocation in state.allocations)
        interval = self._provider.poll_intervals[0 if expects_change or is_recent else 1]
        # A submission that was reported as failed may still create a job, so polling continues for a while.
        is_needed = state.allocations or now - state.failed_at < _MAX_BACKOFF
        if not is_needed or 0 <= now - state.polled_at < interval:
            return
        state.polled_at = now if interval else 0
        try:
            self._jobs = self._provider.list_jobs(state.allocations)
        except (ProviderError, OSError) as error:
            if state.allocations and now >= state.retry_at:
                self._record_failure(error, now)

    def update_allocations(self, nodes: Mapping[str, NodeStatus]) -> None:
        """Update the allocations from the jobs and from `nodes`, and release those that have ended."""
        for allocation in self._state.allocations:
            if node := nodes.get(allocation.node):
                self._update_from_node(allocation, node)
            elif allocation.state == "running":
                self._set_state(allocation, "ending")
            elif self._jobs is not None and allocation.state != "ending":
                self._update_from_job(allocation, self._jobs.get(allocation.node))
        self.save_state()
        if self._jobs is not None:
            known_names = {allocation.node for allocation in self._state.allocations}
            for name in self._jobs.keys() - known_names:
                self._cancel_job(name, self._jobs[name])
            for allocation in [each for each in self._state.allocations if each.state == "ending"]:
                self._end_allocation(allocation, self._jobs.get(allocation.node), nodes.get(allocation.node))
        self._remove_ended_nodes(nodes)

    def _update_from_job(self, allocation: PoolAllocation, job: ProviderJob | None) -> None:
        elapsed = time.time() - allocation.changed_at
        if job is None:
            if allocation.state != "submitting":
                self._fail_allocation(allocation, "ended before its node registered")
            elif elapsed > _SUBMISSION_TIMEOUT:
                self._set_state(allocation, "ending")
            return
        allocation.job_id = job.job_id
        if job.state == "error":
            self._fail_allocation(allocation, f"is in the scheduler's error state as job {job.job_id}")
        elif allocation.state in self._provider.start_timeout_states and elapsed > _NODE_TIMEOUT:
            self._fail_allocation(allocation, f"registered no node within {_NODE_TIMEOUT} s")
        else:
            self._set_state(allocation, "starting" if job.state == "running" else "pending")

    def _update_from_node(self, allocation: PoolAllocation, node: NodeStatus) -> None:
        job = (self._jobs or {}).get(node.name)
        allocation.job_id = allocation.job_id or (job.job_id if job else None)
        if allocation.state not in ("running", "ending"):
            self._set_state(allocation, "running")
            self._state.observed_mem = max(self._state.observed_mem or 0, node.mem)
            self._reset_backoff()
        if allocation.state == "running" and node.state == "stopped":
            self._set_state(allocation, "ending")
        elif allocation.state == "running" and node.state == "silent":
            if self._jobs is not None and job is None:
                self._fail_allocation(allocation, "ended without stopping its node")
            elif time.time() - node.seen_at.timestamp() > _NODE_TIMEOUT:
                self._fail_allocation(allocation, f"has had no heartbeat for {_NODE_TIMEOUT} s")
        elif self._pool.mode == "evicting" and node.running:
            set_node_state(self._context.connection, node.name, "evict")
        elif allocation.state == "ending" or self._pool.mode in ("removing", "evicting"):
            is_stopping = node.state in ("stopped", "stopping", "silent")
            if not is_stopping:
                set_node_state(self._context.connection, node.name, "stop")

    def _cancel_job(self, node_name: str, job: ProviderJob) -> None:
        try:
            if self._context.is_leader:
                self._provider.cancel_job(node_name, job)
        except (ProviderError, OSError) as error:
            self._record_failure(error, 0)

    def _end_allocation(
        self, allocation: PoolAllocation, job: ProviderJob | None, node: NodeStatus | None
    ) -> None:
        """Cancel the allocation's job, and delete the allocation once that job has ended."""
        elapsed = time.time() - allocation.changed_at
        if not self._context.is_leader or (node and node.state not in ("stopped", "silent")):
            # A node that is still alive may hold the only copy of some output.
            return
        if job and job.state != "detached":
            if not node or elapsed > _EXIT_TIMEOUT:
                self._cancel_job(allocation.node, job)
            return
        if time.time() < allocation.release_retry_at:
            return
        try:
            self._provider.release_allocation(allocation)
        except (ProviderError, OSError) as error:
            self._record_failure(f"allocation {allocation.node}: {error}", 0)
            if elapsed < _RELEASE_TIMEOUT:
                allocation.release_retry_at = time.time() + max(elapsed, _INITIAL_BACKOFF)
                return
        self._state.allocations.remove(allocation)
        self._state.ended_nodes.append(allocation.node)
        self.save_state()
        self._delete_old_logs()

    def _delete_old_logs(self) -> None:
        active_names = {allocation.node for allocation in self._state.allocations}
        with suppress(OSError):
            paths = [path for path in self._provider.directory.glob("*.log") if path.stem not in active_names]
            for path in sorted(paths, key=os.path.getmtime)[:-_MAX_LOG_COUNT]:
                path.unlink()

    def _remove_ended_nodes(self, nodes: Mapping[str, NodeStatus]) -> None:
        """Unregister the nodes of ended allocations, once they hold no claim."""
        for name in list(self._state.ended_nodes):
            if node := nodes.get(name):
                if node.running or node.state not in ("stopped", "silent"):
                    continue
                with suppress(NotFoundError, RefusedError):
                    set_node_state(self._context.connection, name, "remove")
            self._state.ended_nodes.remove(name)

    def _list_pending(self) -> list[PoolAllocation]:
        return [each for each in self._state.allocations if each.state not in ("running", "ending")]

    def _count_allowed_submissions(self) -> int:
        state = self._state
        if self._pool.mode != "active" or time.time() < state.retry_at:
            return 0
        # After a failure, one allocation at a time tests whether the provider works again.
        limit = 1 if state.failure_count else _MAX_SUBMISSIONS_PER_PASS
        return max(0, min(limit, self._pool.options.max_nodes - len(state.allocations)))

    def build_supply(self) -> PoolSupply:
        """Describe the nodes that the pool is about to have, in the order in which they will register."""
        pending = sorted(
            self._list_pending(), key=lambda each: (each.state != "starting", not each.is_permanent)
        )
        return {
            "template": pools.build_node_template(self._pool),
            "pending": [allocation.node for allocation in pending] if self._pool.mode == "active" else [],
            "max_new": self._count_allowed_submissions(),
        }

    def cancel_surplus(self, surplus_names: set[str]) -> None:
        """End the pending allocations in `surplus_names`, or all of them if the pool is not active."""
        now, is_active = time.time(), self._pool.mode == "active"
        for allocation in self._list_pending():
            if is_active and (allocation.is_permanent or allocation.node not in surplus_names):
                allocation.surplus_since = None
                continue
            allocation.surplus_since = allocation.surplus_since or now
            job = (self._jobs or {}).get(allocation.node)
            is_due = not is_active or now - allocation.surplus_since >= _SURPLUS_TIMEOUT
            # The node of a job that has started is about to register, and exits by itself if it stays idle.
            if is_due and job and job.state != "running" and self._provider.can_cancel(job):
                self._set_state(allocation, "ending")
                self.save_state()
                self._cancel_job(allocation.node, job)

    def submit_allocations(self, demand: int) -> None:
        """Submit `demand` allocations, or more if --min-nodes requires them."""
        state, options = self._state, self._pool.options
        permanent_count = sum(each.is_permanent and each.state != "ending" for each in state.allocations)
        missing_count = options.min_nodes - permanent_count
        for index in range(min(max(demand, missing_count), self._count_allowed_submissions())):
            now, name = time.time(), f"{options.name}-{os.urandom(TOKEN_LENGTH // 2).hex()}"
            allocation = PoolAllocation(
                name, os.uname().nodename, now, now, is_permanent=index < missing_count
            )
            state.allocations.append(allocation)
            if state.failure_count:
                self._extend_backoff()
            self.save_state()
            try:
                allocation.job_id = self._provider.submit_job(allocation)
            except (ProviderError, OSError) as error:
                # If the job exists despite the error, a later poll finds it without a record and cancels it.
                self._record_failure(error, now)
                state.allocations.remove(allocation)
                self._provider.delete_files(name)
                return
            self._set_state(allocation, "pending")

    def finish_pass(self) -> None:
        """Store the state, or delete the pool if it is being removed and has no allocation left."""
        if self._pool.mode in ("removing", "evicting") and not self._state.allocations:
            pools.delete_pool(self._context.connection, self._pool.options.name, self._context.instance)
        else:
            self.save_state()
