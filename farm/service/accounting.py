"""Groups resource usage for `farm usage`, and summarizes the usage of jobs that are being purged."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import date, timedelta
from itertools import product
from typing import Any

from farm.model.records import NodeStatus, Usage
from farm.model.values import make_unknown_name_error
from farm.protocol.query import TaskQuery
from farm.protocol.reports import GetUsage
from farm.service.accounting_totals import UsageCollector, UsageKey, UsageTotals, get_midnight
from farm.service.selection_reader import read_selected_steps
from farm.store import claims, nodes
from farm.store.connection import StoreConnection
from farm.store.purged_usage import read_purged_usage
lazy from farm.store.schema.records import PurgedUsage

GROUPINGS = ("owner", "job", "node", "group", "month", "week", "day")
_DATE_FORMATS = {"month": "%Y-%m", "week": "%G-W%V", "day": "%Y-%m-%d"}


def summarize_jobs(connection: StoreConnection, job_ids: Sequence[int]) -> dict[int, list[PurgedUsage]]:
    """Return the usage of each job that has any, in the form that the store keeps after a purge."""
    collector = UsageCollector(claims.read_store_time(connection))
    collector.add_steps(read_selected_steps(connection, TaskQuery.from_job_ids(job_ids)))
    summaries: dict[int, list[PurgedUsage]] = defaultdict(list)
    for key, totals in collector.totals.items():
        sums = {name: value for name, value in asdict(totals).items() if value}
        summaries[key.job].append(
            {"day": key.day.isoformat(), "node": key.node, "owner": key.owner, "sums": sums}
        )
    return summaries


def _add_purged_usage(connection: StoreConnection, collector: UsageCollector, request: GetUsage) -> None:
    """Add the purged usage of each day that overlaps the request's period."""
    for record in read_purged_usage(connection):
        day = date.fromisoformat(record["day"])
        start, end = _get_period("day", day)
        is_too_early = request.since and end <= request.since.timestamp()
        is_too_late = request.until and start >= request.until.timestamp()
        if request.purged_user in ("all", record["owner"]) and not (is_too_early or is_too_late):
            sums: dict[str, Any] = record["sums"]
            collector.totals[UsageKey(day, record["node"], record["owner"], 0)].add(UsageTotals(**sums))
            collector.first_started_at = min(collector.first_started_at, start)


def _get_period(grouping: str, day: date) -> tuple[float, float]:
    """Return the timestamps that bound the month, week or day that contains `day`."""
    if grouping == "month":
        first = day.replace(day=1)
        return get_midnight(first), get_midnight((first + timedelta(days=31)).replace(day=1))
    first = day - timedelta(days=day.weekday()) if grouping == "week" else day
    return get_midnight(first), get_midnight(first + timedelta(days=7 if grouping == "week" else 1))


def _list_values(grouping: str, key: UsageKey, node: NodeStatus | None) -> Iterable[str | int]:
    if grouping == "group":
        return (node and node.groups) or ["all"]
    return [
        key.day.strftime(_DATE_FORMATS[grouping]) if grouping in _DATE_FORMATS else getattr(key, grouping)
    ]


def _count_slots(row: dict[str, str | int], all_nodes: Iterable[NodeStatus]) -> int:
    """Return the slots of the nodes to which the grouping values `row` apply."""
    return sum(
        node.slots
        for node in all_nodes
        if row.get("node", node.name) == node.name
        and ("group" not in row or row["group"] in (node.groups or ["all"]))
    )


def _build_usage(values: tuple[str | int, ...], totals: UsageTotals, available_slot_seconds: float) -> Usage:
    is_measured = totals.attempts > totals.unmeasured or totals.seconds > 0
    times = totals.seconds, totals.slot_seconds, totals.cpu_seconds, totals.gpu_seconds
    seconds, slot_seconds, cpu_seconds, gpu_seconds = (
        round(each, 6) if is_measured else None for each in times
    )
    return Usage(
        key=values if len(values) > 1 else values[0],
        attempts=totals.attempts,
        succeeded=totals.succeeded,
        failed=totals.failed,
        unmeasured=totals.unmeasured,
        seconds=seconds,
        slot_seconds=slot_seconds,
        cpu_seconds=cpu_seconds,
        max_rss_bytes=totals.max_rss_bytes or None,
        gpu_seconds=gpu_seconds,
        running=totals.running,
        running_slot_seconds=round(totals.running_slot_seconds, 6),
        running_gpu_seconds=round(totals.running_gpu_seconds, 6),
        utilization=round(totals.busy_slot_seconds / available_slot_seconds, 6)
        if available_slot_seconds > 0
        else None,
    )


def sum_usage(connection: StoreConnection, request: GetUsage) -> Iterator[Usage]:
    """Yield the usage that `request` selects, sorted by its groupings."""
    groupings = list(dict.fromkeys(name.strip() for name in request.by.split(",")))
    for name in groupings:
        if name not in GROUPINGS:
            raise make_unknown_name_error("grouping", name, GROUPINGS)
    now = claims.read_store_time(connection)
    since = request.since.timestamp() if request.since else 0
    until = request.until.timestamp() if request.until else math.inf
    collector = UsageCollector(now, since, until)
    collector.add_steps(read_selected_steps(connection, request.query))
    if request.purged_user:
        _add_purged_usage(connection, collector, request)

    nodes_by_name = {node.name: node for node in nodes.read_nodes(connection)}
    rows: dict[tuple[str | int, ...], UsageTotals] = defaultdict(UsageTotals)
    days = {}
    for key, totals in collector.totals.items():
        for values in product(*(_list_values(name, key, nodes_by_name.get(key.node)) for name in groupings)):
            rows[values].add(totals)
            days[values] = key.day
    report_period = since or collector.first_started_at, min(until, now)
    for values, totals in sorted(rows.items()):
        if totals.attempts or totals.seconds or totals.running_slot_seconds:
            periods = [
                report_period,
                *(_get_period(name, days[values]) for name in groupings if name in _DATE_FORMATS),
            ]
            seconds = min(end for _, end in periods) - max(start for start, _ in periods)
            slots = _count_slots(dict(zip(groupings, values, strict=True)), nodes_by_name.values())
            yield _build_usage(values, totals, seconds * slots)
