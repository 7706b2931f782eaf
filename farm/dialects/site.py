"""Map another scheduler's queues, hosts and resources to farm's groups, templates and nodes."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from farm.errors import InputError
from farm.model.config import Config
from farm.model.records import NodeStatus
from farm.model.values import parse_integer, prefix_errors, quote_value
lazy from farm.client.client import Client
lazy from farm.dialects.builder import JobBuilder
lazy from farm.model.job.scheduling import SchedulingOptions

_TRUE_VALUES = ("", "1", "true", "yes")
_PLAIN_NAME = re.compile(r"[\w.-]+")


class UnitParsers(NamedTuple):
    """A dialect's parsers for sizes (to bytes) and durations (to seconds)."""

    size: Callable[[str], int]
    time: Callable[[str], int]


def make_multi_node_error(requested: str) -> InputError:
    """Return the error for a job that requires several nodes. `requested` is the option that does."""
    return InputError(
        f"{requested[:150]} asks for several nodes, and a farm task runs on one; "
        "ask for the CPUs of one node, or split the work into an array"
    )


class Site:
    """A farm's configuration and nodes, each fetched on first use and then cached.

    With `start`, the first use also starts the embedded farm. The start is reported on stderr if `verbose` is
    set or stderr is a terminal.
    """

    def __init__(self, client: Client, *, start: bool = False, verbose: bool = False) -> None:
        self._client, self._start, self._verbose = client, start, verbose

    @cached_property
    def client(self) -> Client:
        if self._start:
            self._client.start_embedded(quietly=not (self._verbose or os.isatty(2)))
        return self._client

    @cached_property
    def config(self) -> Config:
        return self.client.config()

    @cached_property
    def nodes(self) -> list[NodeStatus]:
        return self.client.nodes()

    @cached_property
    def groups(self) -> set[str]:
        return {"all", *self.config.groups, *(group for node in self.nodes for group in node.groups)}

    @cached_property
    def queues(self) -> dict[str, str]:
        """Each queue name, mapped to its template or to its groups joined with `|`."""
        names = sorted(self.groups | self.config.templates.keys() - {"default"})
        return {name: name for name in ["all", *names]} | {
            name: target for name, target in self.config.queues.items() if not _is_pattern(name)
        }

    def find_queues(self, pattern: str) -> list[str]:
        """Return the queues that match a name or glob. Grid Engine's `NAME.q` matches `NAME`.

        A name that matches no known queue is itself a queue if it matches a pattern in `[queues]`.
        """
        if pattern in self.queues:
            return [pattern]
        return [
            name for name in self.queues if any(fnmatchcase(name + suffix, pattern) for suffix in ("", ".q"))
        ] or ([pattern] if _find_by_pattern(self.config.queues, pattern) else [])

    def _get_queue_target(self, name: str) -> str:
        return self.queues.get(name) or _find_by_pattern(self.config.queues, name) or name

    @cached_property
    def queue_nodes(self) -> dict[str, list[NodeStatus]]:
        """Each queue name, mapped to the nodes that can run its jobs."""
        return {name: self._find_target_nodes(target) for name, target in self.queues.items()}

    @cached_property
    def queue_node_names(self) -> dict[str, set[str]]:
        return {queue: {node.name for node in nodes} for queue, nodes in self.queue_nodes.items()}

    def _find_target_nodes(self, target: str) -> list[NodeStatus]:
        template = self.config.templates.get(target)
        require = template.require if template else {}
        clauses = [*require.get("group", ())]
        clauses += [target.split("|")] if not template or target in self.groups else []
        allowed, excluded = set(require.get("node", ())), set(require.get("exclude", ()))
        return [
            node
            for node in self.nodes
            if all({"all", *node.groups} & set(clause) for clause in clauses)
            and (not allowed or node.name in allowed)
            and node.name not in excluded
        ]

    def apply_queues(self, builder: JobBuilder, patterns: list[str], error_prefix: str = "") -> None:
        """Restrict the job to the union of the queues that match `patterns`."""
        names: list[str] = []
        for pattern in patterns:
            if not (matches := self.find_queues(pattern)):
                message = (
                    f'{error_prefix}unknown queue "{quote_value(pattern)[1:-1]}"; '
                    f"use one of {', '.join(list(self.queues)[:8])}, "
                    f"or map it to a group: farm config set {_format_config_key('queues', pattern)} all"
                )
                builder.add_errors([InputError(message)])
            names += matches
        if not (targets := {target for name in names for target in self._get_queue_target(name).split("|")}):
            return
        # Literal names are stored first, so that listings show a queue as it was typed, with its `.q`.
        literal_names = [pattern for pattern in patterns if _PLAIN_NAME.fullmatch(pattern)]
        builder.notes["queue"] = ",".join(dict.fromkeys([*literal_names, *names]))
        templates = targets.intersection(self.config.templates) - {"default"}
        if templates and len(targets) == 1:
            builder.options["template"] = templates.pop()
            targets &= self.groups
        elif templates and "all" not in targets:
            raise InputError(
                f"queue {min(templates)} is a template and cannot be one of several; ask for one"
            )
        builder.require_any_group(() if "all" in targets else targets, "queue")

    def apply_feature(self, builder: JobBuilder, names: list[str], source: str | None = None) -> None:
        """Restrict the job to nodes that have any of the features `names`. A feature is a group."""
        unknown = [name for name in names if name not in self.groups and name not in self.config.queues]
        meanings = [self.config.requests.get(name) for name in names]
        meanings += (_find_by_pattern(self.config.requests, name) for name in unknown)
        if "ignore" in meanings:
            builder.ignored.append("|".join(names))
            return
        for name in unknown:
            message = (
                f"unknown node feature {quote_value(name)}; put the nodes that have it in a group of "
                f"that name, or ignore it: farm config set {_format_config_key('requests', name)} ignore"
            )
            builder.add_errors([InputError(message)])
        if unknown:
            return
        groups = (group for name in names for group in self.config.queues.get(name, name).split("|"))
        builder.require_any_group(groups, source)

    def apply_resources(
        self,
        builder: JobBuilder,
        requested_values: Mapping[str, str],
        apply_builtin: Callable[[str, str], bool],
        units: UnitParsers,
        error_prefix: str,
    ) -> None:
        """Apply each resource request.

        `apply_builtin(name, value)` applies a resource that the dialect defines, and returns False for any
        other. A `requests.NAME` setting takes precedence over it. `error_prefix` contains `%s` for the
        resource name.
        """
        for name, value in requested_values.items():
            with builder.defer_errors():
                with prefix_errors(error_prefix % quote_value(name)[1:-1]):
                    is_builtin = name not in self.config.requests and apply_builtin(name, value)
                if not is_builtin:
                    self.apply_resource(builder, name, value, units)

    def apply_resource(self, builder: JobBuilder, name: str, value: str, units: UnitParsers) -> None:
        """Apply a site-defined resource: a `requests.NAME` setting, a counted resource or a group."""
        mapping = self.config.requests.get(name)
        countable = {
            *self.config.resources,
            *(resource for node in self.nodes for resource in node.resources),
        }
        if mapping is None and name in countable:
            mapping = f"resource.{name}"
        elif mapping is None and name in self.groups and value.lower() in _TRUE_VALUES:
            mapping = "group"
        mapping = mapping or _find_by_pattern(self.config.requests, name)
        match mapping:
            case None:
                raise InputError(
                    f'unknown resource "{quote_value(name)[1:-1]}"; map it, as in '
                    f"`farm config set {_format_config_key('requests', name)} ignore` "
                    "(or mem, gpus, group and others)"
                )
            case "ignore":
                builder.ignored.append(f"{name}={value}" if value else name)
            case "group":
                self.apply_feature(
                    builder, [name] if value.lower() in _TRUE_VALUES else value.split("|"), f"resource {name}"
                )
            case "mem" | "mem_per_cpu":
                builder.require_memory(units.size(value), per_cpu=mapping == "mem_per_cpu")
            case "time":
                builder.options["time"] = units.time(value)
            case "cpus" | "gpus":
                builder.options[mapping] = _parse_count(value)
            case _:
                builder.append_option("resource", f"{mapping.partition('.')[2]}={_parse_count(value)}")

    def find_hosts(self, patterns: list[str]) -> list[str]:
        """Return the sorted names of the registered or configured nodes that match any of `patterns`."""
        node_names = {node.name for node in self.nodes}.union(*self.config.groups.values())
        return sorted(name for name in node_names if any(fnmatchcase(name, pattern) for pattern in patterns))

    def apply_hosts(self, builder: JobBuilder, patterns: list[str]) -> None:
        """Restrict the job to the nodes that match `patterns`, intersected with any earlier restriction."""
        for pattern in patterns:
            if not self.find_hosts([pattern]):
                raise InputError(f"there is no node {quote_value(pattern)}; `farm nodes` lists them")
        hosts = self.find_hosts(patterns)
        builder.options["node"] = [name for name in builder.options.get("node", hosts) if name in hosts]
        if not builder.options["node"]:
            raise InputError("the requests for hosts have no node in common; keep one of them")

    def has_suitable_node(self, scheduling: SchedulingOptions) -> bool:
        """Return True if a registered node could run a task with `scheduling` once it is idle."""
        return any(self._is_suitable(node, scheduling) for node in self.nodes)

    def _is_suitable(self, node: NodeStatus, scheduling: SchedulingOptions) -> bool:
        capacity = node.resources | self.config.resources
        return (
            node.slots >= scheduling.cpus
            and node.mem >= scheduling.required_mem
            and len(node.gpus) >= scheduling.gpus
            and all(capacity.get(name, 0) >= count for name, count in scheduling.resources.items())
            and node.name in (scheduling.nodes or [node.name])
            and node.name not in scheduling.exclude
            and all({"all", *node.groups}.intersection(clause) for clause in scheduling.groups)
        )

    def require_one_node(self, cpus: int, requested: str) -> None:
        """Reject a CPU count that no single node has, which the other scheduler would spread over nodes."""
        if self.nodes and cpus > (max_slots := max(node.slots for node in self.nodes)):
            raise make_multi_node_error(f"{requested}, where the largest node has {max_slots} slots,")


def _parse_count(value: str) -> int:
    return 1 if value.lower() in _TRUE_VALUES else parse_integer(value)


def _is_pattern(name: str) -> bool:
    return not set("*?[").isdisjoint(name)


def _find_by_pattern(table: Mapping[str, str], name: str) -> str | None:
    """Return the value of the longest pattern among the keys of `table` that matches `name`."""
    patterns = sorted(key for key in table if _is_pattern(key) and fnmatchcase(name, key))
    return table[max(patterns, key=len)] if patterns else None


def _format_config_key(section: str, name: str) -> str:
    return shlex.quote(f"{section}.{name if name.isprintable() and len(name) < 80 else 'NAME'}")
