"""The farm's Prometheus metrics. Labels come from fixed lists, so they never contain user input."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from farm.model.records import NodeStatus
from farm.model.states import JOB_STATES, TASK_STATES
from farm.monitor.summary import FarmSummary

_NODE_STATES = ("up", "starting", "drained", "stopping", "stopped", "silent")


def count_slots(nodes: Iterable[NodeStatus]) -> dict[str, int]:
    """Count the used and free slots, and the closed ones: idle slots of nodes that accept no tasks."""
    counts = dict.fromkeys(("used", "free", "closed"), 0)
    for node in nodes:
        if node.state != "stopped":
            counts["used"] += node.used_slots
            counts["free" if node.state == "up" else "closed"] += max(0, node.slots - node.used_slots)
    return counts


def _build_state_gauge(
    name: str, description: str, states: Iterable[str], counts: Mapping[str, int]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(name, description, labels=["state"])
    for state in states:
        family.add_metric([state], counts.get(state, 0))
    return family


class MetricsCollector(Collector):
    """Reports the cached summary, so a scrape sends no request to the store. Unknown values are omitted."""

    def __init__(self, summary: FarmSummary) -> None:
        self._summary = summary

    def collect(self) -> Iterator[GaugeMetricFamily]:
        nodes, tasks = self._summary.nodes, self._summary.task_counts
        yield GaugeMetricFamily("farm_store_up", "Whether the store is reachable", int(nodes is not None))
        if nodes is None or tasks is None:
            return
        jobs = self._summary.jobs.copy().values()
        yield _build_state_gauge("farm_tasks", "Tasks in the store", TASK_STATES, tasks)
        yield _build_state_gauge(
            "farm_jobs", "Jobs in the store", JOB_STATES, Counter(job.state for job in jobs)
        )
        counts = count_slots(nodes)
        yield _build_state_gauge("farm_slots", "Slots of the nodes that have not stopped", counts, counts)
        yield _build_state_gauge("farm_nodes", "Nodes", _NODE_STATES, Counter(node.state for node in nodes))
        now = self._summary.get_store_time()
        submission_times = (job.pending_since for job in jobs if job.state == "queued" and job.pending_since)
        yield GaugeMetricFamily(
            "farm_longest_wait_seconds",
            "Age of the oldest queued job that has not started",
            max(0, (now - min(submission_times, default=now)).total_seconds()),
        )
