"""The node list, with the tasks that run on each node."""

from collections import Counter
from datetime import datetime
from typing import NamedTuple

from farm.errors import PermissionDeniedError
from farm.model.pools import PoolStatus
from farm.model.records import Allocation
from farm.model.selectors import format_step_selector
from farm.monitor.metrics import count_slots
from farm.monitor.pages.base import Action, Page, TemplateVariables
from farm.monitor.queries import read_jobs
from farm.monitor.rows import TaskLocator, format_task_url
from farm.protocol.monitoring import ReadTaskIndices, TaskSet
from farm.protocol.pools import ListPools

_NODES_PER_PAGE = 48
_MAX_TASKS_PER_NODE = 6


class AllocationLink(NamedTuple):
    """A running task, node prepare or node release, as a node's card lists it."""

    selector: str
    name: str
    url: str
    since: datetime


class NodesPage(Page):
    template = "farm-nodes.html"

    def _build_links(self, allocations: list[Allocation]) -> dict[Allocation, AllocationLink]:
        jobs = {
            job.job: job for job in read_jobs(self.client, {allocation.job for allocation in allocations})
        }
        links = {
            allocation: AllocationLink(
                str(allocation.job), f"node {allocation.kind}", f"/jobs/{allocation.job}", allocation.since
            )
            for allocation in allocations
        }
        tasks = {
            allocation: TaskLocator(allocation.job, allocation.step, allocation.ordinal)
            for allocation in allocations
            if allocation.job in jobs and allocation.step is not None and allocation.ordinal is not None
        }
        index_lists = self.client.transport.send(
            ReadTaskIndices([TaskSet.from_ordinal(*task) for task in tasks.values()])
        )
        for (allocation, task), indices in zip(tasks.items(), index_lists, strict=True):
            if indices:
                job = jobs[task.job]
                selector = f"{format_step_selector(task.job, task.step, len(job.steps))}.{indices[0]}"
                links[allocation] = AllocationLink(
                    selector, job.name, format_task_url(*task), allocation.since
                )
        return links

    def _read_pools(self) -> list[PoolStatus]:
        try:
            return self.client.transport.send(ListPools())
        except PermissionDeniedError:
            return []

    def read_variables(self) -> TemplateVariables:
        all_nodes, group = self.client.nodes(), self.get_text_argument("group")
        matching_nodes = [node for node in all_nodes if not group or group in node.groups]
        matching_nodes.sort(key=lambda node: (node.state != "silent", node.state == "stopped"))
        pagination = self.get_pagination(len(matching_nodes), _NODES_PER_PAGE)
        nodes = matching_nodes[pagination.rows]
        links = self._build_links(
            [allocation for node in nodes for allocation in node.running[:_MAX_TASKS_PER_NODE]]
        )
        return {
            "nodes": nodes,
            "pools": self._read_pools(),
            "running": {
                node.name: [links[allocation] for allocation in node.running[:_MAX_TASKS_PER_NODE]]
                for node in nodes
            },
            "loads": {node.name: self.context.flower.get_load_averages(node.name) for node in nodes},
            "states": Counter(node.state for node in matching_nodes),
            "slots": count_slots(matching_nodes),
            "group": group,
            "groups": {"": len(all_nodes)}
            | Counter(sorted(name for node in all_nodes for name in node.groups)),
            "pagination": pagination,
        }


class NodeAction(Action):
    def perform_action(self, name: str, action: str) -> str:
        if action == "drain":
            self.client.drain(name, "drained from the monitor")
            return f"Draining {name}: running tasks continue, and no new task starts"
        self.client.resume(name)
        return f"Resumed {name}"
