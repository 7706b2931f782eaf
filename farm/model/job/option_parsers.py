"""Parsers for the submit options that have their own syntax."""

import re
from collections.abc import Mapping
from typing import Any
lazy from signal import Signals

from farm.errors import InputError
from farm.model import limits
from farm.model.hosts import check_name, expand_hosts
from farm.model.selectors import parse_selector
from farm.model.sweep.parameters import check_parameter, normalize_parameter_name
from farm.model.units import format_size, parse_duration, parse_size, parse_time
from farm.model.values import (
    count_bytes,
    parse_integer,
    parse_nonblank,
    parse_pairs,
    parse_path,
    parse_text,
    quote_value,
    to_list,
)
lazy from farm.model.sweep.tables import parse_each

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
UNTAGGED = ""
"""The key in `per_node` for the limit without a tag, which counts only the step's own tasks."""


def parse_tables(value: object) -> Any:
    """Parse `--each`. This wrapper defers the import of the table readers until the option is used."""
    return parse_each(value)


def parse_gpus(value: object) -> float:
    """Parse a number of GPUs: an integer, or a fraction of one device, which is rounded down to GPU_UNITS."""
    text = f"{value:.10f}" if isinstance(value, float) else value
    match = re.fullmatch(r"([0-9]*)\.([0-9]+)", text.strip()) if isinstance(text, str) else None
    if not match:
        return parse_integer(value)
    whole = parse_integer(match[1] or 0)
    if not match[2].strip("0"):
        return whole
    units = int(match[2][:4].ljust(4, "0"))
    if whole or not units:
        raise InputError(f"{quote_value(value)} is neither a whole number nor a fraction from 0.0001 to 1")
    return units / limits.GPU_UNITS


def parse_columns(value: object) -> tuple[str, ...]:
    """Parse the comma-separated column names of a table that has no header."""
    names = (name.strip() for item in to_list(value) for name in parse_nonblank(item).split(","))
    return tuple(map(check_parameter, names))


def parse_encoding(value: object) -> str:
    """Parse the name of a text encoding."""
    name = parse_nonblank(value)
    try:
        "a".encode(name)
    except LookupError, UnicodeError:
        raise InputError(
            f"{quote_value(name)} is not a text encoding; use one such as windows-1252"
        ) from None
    return name


def parse_paths(value: object) -> list[str]:
    """Parse the paths of a repeatable option."""
    return [parse_path(path) for path in to_list(value)]


def parse_name(value: object) -> str:
    """Parse a job name or key, which is one line of printable characters."""
    text = parse_nonblank(value)
    if len(text) > limits.NAME_LENGTH or _CONTROL.search(text):
        raise InputError(
            f"{quote_value(text)} is not one line of up to {limits.NAME_LENGTH} printable characters"
        )
    return text


def parse_words(value: object) -> list[str]:
    """Parse a command and its arguments from a sequence."""
    if isinstance(value, str | bytes | Mapping):
        raise InputError(
            f'{quote_value(value)} is not a list of words; write ["echo", "hi"], or use shell for a line'
        )
    return [parse_text(word) for word in to_list(value)]


def parse_interpreter(value: object) -> list[str]:
    """Parse the arguments that precede a script's path. A string is split at whitespace."""
    return [
        parse_nonblank(word)
        for word in (parse_nonblank(value).split() if isinstance(value, str) else parse_words(value))
    ]


def parse_script_text(value: object) -> bytes:
    """Return a script's content as bytes."""
    if not isinstance(value, str | bytes):
        raise InputError(f"{quote_value(value)} is not text or bytes; to name a file use script")
    return value if isinstance(value, bytes) else parse_text(value).encode("utf-8", "surrogateescape")


def parse_environment(value: object) -> dict[str, str]:
    """Parse environment variables from `NAME=VALUE` strings or mappings."""
    variables = {name: parse_text(raw_value) for name, raw_value in parse_pairs(value, "THREADS=4")}
    for name in variables:
        if not name or "=" in name:
            raise InputError(f"{quote_value(name)} cannot name a variable; use letters, digits and '_'")
    return variables


def parse_labels(value: object) -> dict[str, str]:
    """Parse the metadata that a front end stores with a job."""
    pairs = {name: parse_text(raw_value) for name, raw_value in parse_pairs(value, "project=x")}
    if sum(count_bytes(name + text) for name, text in pairs.items()) > limits.LABEL_BYTES:
        raise InputError(f"the labels are over {format_size(limits.LABEL_BYTES)}; use fewer or shorter ones")
    return pairs


def parse_positive(value: object) -> int:
    """Parse an integer of at least 1."""
    return parse_integer(value, 1)


def parse_memory(value: object) -> int:
    """Parse a memory limit in bytes, where 0 is unlimited. A value under 1M indicates a missing unit."""
    size = parse_size(value)
    if 0 < size < 2**20:
        raise InputError(
            f"{quote_value(value)} is under 1M, too little to start a program; write it like 500M or 4G"
        )
    return size


def parse_time_limit(value: object) -> float:
    """Parse a positive duration in seconds."""
    if not (seconds := parse_duration(value)):
        raise InputError("a time limit of 0 lets nothing run; give a longer one or omit the option")
    return seconds


def parse_begin(value: object) -> tuple[float, str]:
    """Return the timestamp and the original text. The job's digest uses the text, since `+2h` varies."""
    return parse_time(value), str(value)


def parse_signal(value: object) -> int:
    """Return the number of a signal that is given by name or number."""
    name = str(value).strip().upper().removeprefix("SIG")
    known = {key: signal for signal in Signals for key in (signal.name[3:], str(signal.value))}
    if name not in known:
        raise InputError(f"{quote_value(value)} is not a signal; use one such as USR1, USR2, INT or TERM")
    return known[name].value


def parse_warn_signal(value: object) -> list[float]:
    """Parse `SIGNAL@TIME` into the signal number and the seconds before the time limit."""
    parts = value.split("@") if isinstance(value, str) else to_list(value)
    if len(parts) != 2:
        raise InputError(f"{quote_value(value)} is not SIGNAL@TIME; write it like USR1@90s")
    return [parse_signal(parts[0]), parse_duration(parts[1])]


def parse_resources(value: object) -> dict[str, int]:
    """Parse counted resources from `NAME=N` strings or mappings."""
    return {
        check_name("resource", name): parse_integer(count) for name, count in parse_pairs(value, "licence=1")
    }


def parse_nodes(value: object) -> list[str]:
    """Expand a node list. `*` gives an empty list, which removes the restriction."""
    return [] if to_list(value) == ["*"] else expand_hosts(value)


def parse_groups(value: object) -> list[list[str]]:
    """Parse group clauses. A node must be in at least one group of every clause."""
    clauses = (item.split("|") if isinstance(item, str) else to_list(item) for item in to_list(value))
    return [
        sorted({check_name("group", parse_text(name).strip()) for name in names or [""]}) for names in clauses
    ]


def parse_per_node(value: object) -> dict[str, int]:
    """Parse the maximum number of running tasks per node, by tag."""
    limits_by_tag: dict[str, int] = {}
    for item in to_list(value):
        if isinstance(item, Mapping) or "=" in str(item):
            limits_by_tag |= {
                check_name("tag", tag): parse_positive(count) for tag, count in parse_pairs(item, "io=1")
            }
        else:
            limits_by_tag[UNTAGGED] = parse_positive(item)
    return limits_by_tag


def parse_dependencies(value: object) -> list[str]:
    """Parse the selectors of the jobs or steps that a step depends on."""
    selectors = []
    for item in [value] if hasattr(value, "id") else to_list(value):
        is_id_list = isinstance(item, str) and re.fullmatch("[0-9]+(,[0-9]+)+", item)
        selectors += [parse_selector(part).text for part in (str(item).split(",") if is_id_list else [item])]
    return selectors


def parse_match_keys(value: object) -> list[str]:
    """Parse comma-separated parameter names, without duplicates."""
    names = (name for item in to_list(value) for name in parse_nonblank(item).split(","))
    return list(dict.fromkeys(normalize_parameter_name(name) for name in names))


def parse_exit_codes(value: object) -> list[int]:
    """Parse nonzero exit codes into a sorted list."""
    return sorted({parse_integer(code, 1, 255) for code in to_list(value)})
