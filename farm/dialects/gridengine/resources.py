"""Translate Grid Engine's `-l`, `-pe`, `-q`, `-p` and `-tc`, for both qsub and qalter."""

import os
import re
from fnmatch import fnmatchcase
from functools import partial
from math import ceil

from farm.dialects.site import Site, UnitParsers, make_multi_node_error
from farm.dialects.syntax import ParsedOptions
from farm.errors import InputError
from farm.model import limits
from farm.model.values import parse_integer, prefix_errors, quote_value
lazy from farm.dialects.builder import JobBuilder

NOTIFY_SECONDS = 60
MEMORY_PER_SLOT = ("h_vmem", "s_vmem", "h_rss", "s_rss", "h_data", "s_data", "mem", "m_mem_free")
FREE_MEMORY = ("mem_free", "mf", "ram_free", "virtual_free", "vf")
"""These select a host that has the memory free, and are not limits."""
ULIMITS = {"cpu": "-t", "fsize": "-f", "stack": "-s", "core": "-c"}
ARCH = "lx-" + {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)


def parse_size(text: str) -> int:
    """Parse a size to bytes. Lowercase suffixes are powers of 1000, and uppercase ones powers of 1024."""
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?)([kmgtKMGT]?)", text)):
        raise InputError(f"{quote_value(text)} is not a memory value; write it like 4G or 500M")
    base, power = 1024.0 if match[2].isupper() else 1000.0, ["", *"kmgt"].index(match[2].lower())
    return ceil(float(match[1]) * base**power)


def parse_time(text: str) -> int:
    """Parse a number of seconds, or `h:m:s` in which fields may be empty."""
    if not re.fullmatch(r"[0-9]{1,12}|[0-9]{0,9}:[0-9]{0,9}:[0-9]{0,9}", text):
        raise InputError(f"{quote_value(text)} is not a time value; write seconds or h:m:s")
    return sum(int(part or 0) * 60**power for power, part in enumerate(reversed(text.split(":"))))


UNITS = UnitParsers(parse_size, parse_time)


def apply_options(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> None:
    """Apply the queue, resource, priority and concurrency options to `builder`."""
    # Several names can map to one resource, so requests are applied in order of last occurrence.
    requested: dict[str, str] = {}
    for item in re.findall(r"[^,\s]+", ",".join(parsed.get_all("-l"))):
        name, _, value = item.partition("=")
        requested.pop(name, None)
        requested[name] = value
    queues = parsed.get("-q") or requested.pop("qname", "") or requested.pop("q", "")
    with builder.defer_errors():
        _apply_queues(builder, site, queues)
    times: dict[str, int] = {}
    # Apply hard limits first, because setting a hard ulimit also overwrites the soft one.
    requested = dict(sorted(requested.items(), key=lambda item: item[0].startswith("s_")))
    apply_builtin = partial(_apply_builtin_resource, builder, site, times)
    site.apply_resources(builder, requested, apply_builtin, UNITS, 'attribute "%s"')
    if parallel_environment := parsed.get("-pe"):
        with builder.defer_errors():
            _apply_slots(builder, site, parallel_environment)
    if "h_cpu" in times and "max_cpus" not in builder.options:
        # The ulimit applies to each process, and this limit to their sum.
        builder.options["cpu_time"] = times["h_cpu"] * builder.options.get("cpus", 1)
    _apply_times(builder, times.get("s_rt"), notify="-notify" in parsed)
    if (priority := parsed.get("-p")) is not None:
        with builder.defer_errors(), prefix_errors("-p is a priority, and -P a project"):
            builder.set_priority(parse_integer(priority, -1023, 1024))
    if (max_running := parsed.get("-tc")) is not None:
        with builder.defer_errors(), prefix_errors("-tc"):
            builder.options["max_running"] = parse_integer(max_running) or None


def _apply_queues(builder: JobBuilder, site: Site, text: str) -> None:
    items = [item.partition("@") for item in text.split(",") if item]
    site.apply_queues(builder, list(dict.fromkeys(queue or "*" for queue, _, _ in items)))
    if items:
        builder.notes["queue_hosts"] = ""
        builder.require_any_group((), "queue's hosts")
    if hosts := [host for _, _, host in items if host]:
        if len(hosts) < len(items) or len({host.startswith("@") for host in hosts}) > 1:
            raise InputError("-q mixes queues, hosts and host groups; give one kind")
        if hosts[0].startswith("@"):
            site.apply_feature(builder, [host[1:] for host in hosts], "queue's hosts")
        else:
            site.apply_hosts(builder, hosts)
            builder.notes["queue_hosts"] = ",".join(hosts)


def _apply_slots(builder: JobBuilder, site: Site, text: str) -> None:
    name, _, slots = text.rpartition(" ")
    if not (match := re.fullmatch(r"([0-9]{0,9})(-[0-9]{0,9})?", slots)) or slots in ("", "-"):
        raise InputError(f"-pe {quote_value(text)} has no count of slots; write it like -pe smp 4")
    builder.options["cpus"] = cpus = max(int(match[1] or 1), builder.options.get("cpus", 0))
    if match[2]:
        builder.options["max_cpus"] = max_cpus = int(match[2][1:] or limits.COUNT)
        if max_cpus < int(match[1] or 1):
            raise InputError(f"-pe {quote_value(text)} has a maximum below its minimum; write it like 2-8")
    builder.labels["pe"] = name
    if not re.search("smp|thread|openmp|shared|shm|local|serial", name, re.IGNORECASE):
        site.require_one_node(cpus, f"-pe {name} {slots}")


def _apply_builtin_resource(
    builder: JobBuilder, site: Site, times: dict[str, int], name: str, value: str
) -> bool:
    """Apply a resource that Grid Engine defines. Return False for any other `name`."""
    kind = name[2:] if name.startswith(("h_", "s_")) else None
    if value.upper() == "INFINITY" and kind:
        # INFINITY has no effect on a new job, but qalter needs to know that the limit is being removed.
        if name in MEMORY_PER_SLOT:
            builder.require_memory(0, per_cpu=True)
        elif name == "h_rt":
            builder.options["time"] = None
    elif name in MEMORY_PER_SLOT:
        builder.require_memory(parse_size(value), per_cpu=True)
    elif name in FREE_MEMORY:
        builder.options["reserved_mem"] = max(parse_size(value), builder.options.get("reserved_mem", 0))
    elif name == "h_rt":
        builder.options["time"] = parse_time(value)
    elif name == "s_rt":
        times[name] = parse_time(value)
    elif kind in ULIMITS:
        amount = parse_time(value) if kind == "cpu" else ceil(parse_size(value) / 1024)
        if name == "h_cpu":
            times[name] = amount
        slots = "*FARM_CPUS" if kind == "cpu" else ""
        builder.prologue.append(f"ulimit {'-S ' * name.startswith('s_')}{ULIMITS[kind]} $(({amount}{slots}))")
    elif name in ("h", "hostname"):
        _apply_host_expression(builder, site, value)
    elif name in ("slots", "num_proc"):
        builder.options["cpus"] = parse_integer(value, 1)
    elif name in ("gpu", "gpus", "ngpus"):
        builder.options["gpus"] = 1 if value.lower() in ("", "true") else parse_integer(value)
    elif name in ("exclusive", "excl"):
        if value.lower() not in ("", "1", "true", "0", "false"):
            raise InputError(f"{quote_value(value)} is not true or false")
        builder.options["exclusive"] = value.lower() in ("", "1", "true")
    elif name in ("arch", "a"):
        if not any(fnmatchcase(ARCH, pattern) for pattern in value.split("|")):
            raise InputError(f"this farm is {ARCH}; put other machines in a group, and ask for that with -q")
    elif name == "nodes":
        if value != "1":
            raise make_multi_node_error(f"nodes={value}")
    else:
        return False
    return True


def _apply_host_expression(builder: JobBuilder, site: Site, text: str) -> None:
    if "@" in text:
        raise InputError(
            f"{quote_value(text)} names a host group; list the hosts, or ask for a group with -q"
        )
    for term in text.split("&"):
        match = re.fullmatch(r"(!?)\(([^()!]+)\)|(!)([^()!|]+)|()([^()!]+)", term)
        if not match:
            raise InputError(
                f"cannot read {quote_value(text)}; write hosts like a|b, !a, !(a|b) or calc*&!calc3"
            )
        patterns = (match[2] or match[4] or match[6]).split("|")
        if not term.startswith("!"):
            site.apply_hosts(builder, patterns)
            # The node restriction is now explicit, so a change of queue must keep it.
            builder.notes["queue_hosts"] = ""
            continue
        # Literal host names are excluded even if they are unknown, since they may join later.
        builder.append_option(
            "exclude",
            *site.find_hosts(patterns),
            *(pattern for pattern in patterns if re.fullmatch(r"\w[\w.-]*", pattern)),
        )


def _apply_times(builder: JobBuilder, soft_limit: int | None, *, notify: bool) -> None:
    hard_limit = builder.options.get("time")
    if soft_limit and (not hard_limit or soft_limit < hard_limit):
        builder.options["time"] = hard_limit = hard_limit or soft_limit + NOTIFY_SECONDS
        builder.options["warn_signal"] = ("USR1", hard_limit - soft_limit)
    if notify:
        builder.options |= {"stop_signal": "USR2", "grace": NOTIFY_SECONDS}
