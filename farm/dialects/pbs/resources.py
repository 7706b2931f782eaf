"""Translate `-l`, `-q` and `-p`, in both TORQUE and PBS Pro syntax."""

import re
from functools import partial
from math import ceil

from farm.dialects.builder import JobBuilder
from farm.dialects.site import Site, UnitParsers, make_multi_node_error
from farm.dialects.syntax import ParsedOptions
from farm.errors import InputError
from farm.model.values import parse_integer, prefix_errors, quote_value

_CPU_RESOURCES = ("ppn", "ncpus", "procs")
_ULIMITS = {"pcput": "-t", "file": "-f"}


def parse_size(text: str) -> int:
    """Parse a size to bytes. Prefixes are powers of 1024, and the unit `w` is an 8-byte word."""
    if not (match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?)([kmgtp]?)([bw]?)", text.lower())):
        raise InputError(f"{quote_value(text)} is not a size; write it like 4gb or 500mb")
    return ceil(float(match[1]) * 1024.0 ** ["", *"kmgtp"].index(match[2]) * (8 if match[3] == "w" else 1))


def parse_time(text: str) -> int:
    """Parse `[[[days:]hours:]minutes:]seconds` to seconds."""
    if not re.fullmatch(r"([0-9]{1,9}:){0,3}[0-9]{1,9}(\.[0-9]*)?", text):
        raise InputError(f"{quote_value(text)} is not a time; write it like 1:30:00")
    parts = reversed(text.partition(".")[0].split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86_400), strict=False))


UNITS = UnitParsers(parse_size, parse_time)


def apply_options(parsed: ParsedOptions, builder: JobBuilder, site: Site) -> None:
    """Apply the queue, resource and priority options to `builder`."""
    if queue := (parsed.get("-q") or "").partition("@")[0]:
        site.apply_queues(builder, [queue])
    # The last occurrence of a resource wins, whether it is a separate item or part of a chunk.
    items = [item.strip().partition("=")[::2] for item in parsed.get_list("-l") if item.strip()]
    last_index = {name: index for index, (name, _) in enumerate(items)}
    requested: dict[str, str] = {}
    for name, value in (items[index] for index in sorted(last_index.values())):
        resources = _parse_chunk(builder, site, name, value) if name in ("nodes", "select") else {name: value}
        if not resources.keys().isdisjoint(_CPU_RESOURCES):
            requested = {key: text for key, text in requested.items() if key not in _CPU_RESOURCES}
        requested |= resources
    # `ppn` and `procs` count MPI processes, whereas `ncpus` alone describes one process with threads.
    if "ncpus" in requested and not re.search(r"\b(ppn|procs)=", ",".join(parsed.get_all("-l"))):
        builder.labels["mpiprocs"] = "1"
    site.apply_resources(builder, requested, partial(_apply_builtin_resource, builder, site), UNITS, "-l %s")
    if (priority := parsed.get("-p")) is not None:
        with builder.defer_errors(), prefix_errors("-p"):
            builder.set_priority(parse_integer(priority, -1024, 1023))


def _parse_chunk(builder: JobBuilder, site: Site, kind: str, text: str) -> dict[str, str]:
    """Apply the host and features of a `nodes=` or `select=` value, and return its other resources."""
    first_field, *fields = text.split(":")
    if "+" in text or (first_field.isdecimal() and first_field.lstrip("0") != "1"):
        builder.add_errors([make_multi_node_error(f"-l {kind}={text}")])
        if "+" in text:
            return {}
    if "=" in first_field:
        fields.insert(0, first_field)
    elif not first_field.isdecimal():
        if first_field in site.groups and not site.find_hosts([first_field]):
            fields.append(first_field)
        else:
            with builder.defer_errors():
                site.apply_hosts(builder, [first_field])
    for feature in (item for item in fields if "=" not in item):
        site.apply_feature(builder, [feature])
    return dict(item.partition("=")[::2] for item in fields if "=" in item)


def _apply_builtin_resource(builder: JobBuilder, site: Site, name: str, value: str) -> bool:
    """Apply a resource that PBS defines. Return False for any other `name`."""
    match name:
        case _ if name in _CPU_RESOURCES:
            builder.options["cpus"] = cpus = parse_integer(value, 1)
            if name == "procs":
                site.require_one_node(cpus, f"procs={value}")
        case "gpus" | "ngpus":
            builder.options["gpus"] = parse_integer(value)
        case "mem" | "vmem" | "pmem" | "pvmem":
            builder.require_memory(parse_size(value), per_cpu=name.startswith("p"))
        case "walltime":
            builder.options["time"] = parse_time(value)
        case "cput":
            builder.options["cpu_time"] = parse_time(value)
        case "host" | "vnode" | "hostlist":
            site.apply_hosts(builder, re.split("[+|]", value))
        case "feature":
            site.apply_feature(builder, value.split("|"), "resource feature")
        case "mpiprocs":
            builder.labels["mpiprocs"] = str(parse_integer(value, 1))
        case "ompthreads":
            builder.env |= dict.fromkeys(("OMP_NUM_THREADS", "NCPUS"), str(parse_integer(value, 1)))
            builder.labels["ompthreads"] = builder.env["NCPUS"]
        case "place" | "naccesspolicy":
            builder.options["exclusive"] = bool(re.search("excl|single(job|task)", value.lower()))
        case "wd":
            builder.directory = "."
        case _ if name in _ULIMITS:
            amount = ceil(parse_size(value) / 1024) if name == "file" else parse_time(value)
            builder.prologue.append(f"ulimit {_ULIMITS[name]} {amount}")
        case _:
            return False
    return True
