"""The farm-wide configuration: node groups, templates, counted resources, per-owner limits and settings."""

import os
import re
from collections.abc import Container, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any
lazy import json
lazy import shlex

lazy import tomli_w

from farm.errors import InputError
from farm.model.hosts import check_name, expand_hosts
from farm.model.job.options import SCHEDULING_OPTIONS, parse_keys
from farm.model.job.scheduling import LIMITABLE_OPTIONS, Template, format_option_value, resolve_scheduling
from farm.model.node_scripts import NodeScripts
from farm.model.notifications import parse_notification_setting
from farm.model.quotas import FairShare, Quota, format_owner_key, parse_owner_key
from farm.model.toml_files import parse_toml, read_toml
from farm.model.units import format_exact_duration, parse_duration
from farm.model.values import (
    make_unknown_name_error,
    parse_integer,
    parse_nonblank,
    prefix_errors,
    quote_value,
)

MIN_LEASE_SECONDS = 2.0
_SECTIONS = (
    "groups",
    "templates",
    "resources",
    "owners",
    "queues",
    "requests",
    "notifications",
    "quotas",
    "fair_share",
    "node_scripts",
)
_SETTINGS = ("lease", "reruns", "admins", "system_accounts", "qsub")
QSUB_DIALECTS = ("gridengine", "pbs")
REQUEST_MEANINGS = ("cpus", "gpus", "mem", "mem_per_cpu", "time", "group", "ignore")
_TEMPLATE_SECTIONS = ("default", "require", "limit")
_TEMPLATE_KEY = re.compile(
    rf"""("[^"]+"|.+?)(?:\.({"|".join(_TEMPLATE_SECTIONS)})(?:\.([^.]+)(?:\.(.+))?)?)?"""
)


@dataclass(frozen=True, slots=True)
class Config:
    """The configuration that `farm config apply` writes to the store."""

    groups: dict[str, list[str]] = field(default_factory=dict)
    templates: dict[str, Template] = field(default_factory=dict)
    resources: dict[str, int] = field(default_factory=dict)
    owner_limits: dict[str, int] = field(default_factory=dict)
    """The maximum number of running tasks for each owner. The key `*` applies to all unlisted owners."""
    quotas: dict[str, Quota] = field(default_factory=dict)
    """Each owner's quota. The key `*` supplies the limits that an owner's own quota omits."""
    fair_share: FairShare | None = None
    """If it is None, owners are ranked only by the CPUs that they use now."""
    admins: list[str] = field(default_factory=list)
    """The administrators of a shared farm besides root: user names, and group names after `@`."""
    node_scripts: NodeScripts = field(default_factory=NodeScripts)
    lease: float = 120.0
    reruns: int = 3
    qsub: str = "gridengine"
    """The dialect of `qsub` and `qstat` when their arguments do not identify one."""
    queues: dict[str, str] = field(default_factory=dict)
    """The group or template for each queue or partition name of another scheduler."""
    requests: dict[str, str] = field(default_factory=dict)
    """The meaning of each site-specific resource name: one of REQUEST_MEANINGS, or `resource.NAME`."""
    system_accounts: list[str] = field(default_factory=list, kw_only=True)
    """The system accounts, root among them, as which the nodes of a shared farm may run tasks."""
    notifications: dict[str, Any] = field(default_factory=dict, repr=False)
    """`mail_server`, a URL that may contain a password, and `allowed`, the targets of a shared farm."""

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Config:
        """Read a TOML file that sets at least one key. Errors name the file and the key."""
        with prefix_errors(os.fspath(path)):
            document = read_toml(os.fspath(path))
            check_file_keys(document)
            if all(key == "url" or (value == {} and key != "fair_share") for key, value in document.items()):
                raise InputError(
                    "it sets nothing, so applying it would remove the whole configuration; "
                    'to restore the defaults, apply a file that has only lease = "2m"'
                )
            return cls.from_document(document)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Config:
        """Validate and convert a parsed TOML document."""
        values: dict[str, Any] = {}
        for key, value in document.items():
            if key in ("fair_share", "node_scripts"):
                with prefix_errors(key):
                    table_type = FairShare if key == "fair_share" else NodeScripts
                    values[key] = table_type.from_document(_require_table(value))
            elif key in _SECTIONS:
                values["owner_limits" if key == "owners" else key] = _parse_section(key, value)
            elif key in ("lease", "reruns"):
                with prefix_errors(key):
                    values[key] = _parse_lease(value) if key == "lease" else parse_integer(value)
            elif key == "admins":
                with prefix_errors(key):
                    values[key] = _parse_admins(value)
            elif key == "system_accounts":
                with prefix_errors(key):
                    values[key] = list(map(parse_nonblank, value if isinstance(value, list) else [value]))
            elif key == "qsub":
                if value not in QSUB_DIALECTS:
                    raise make_unknown_name_error("qsub dialect", value, QSUB_DIALECTS)
                values[key] = value
            elif key != "url":  # The file may also be the client's settings. Its URL is never stored.
                raise make_unknown_name_error("key", key, (*_SECTIONS, *_SETTINGS))
        config = cls(**values)
        for name in config.templates:
            with prefix_errors(f"templates.{name} contradicts itself or templates.default"):
                resolve_scheduling({"template": name}, config)
        return config

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form."""
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None) -> Config:
        """Invert `to_dict`. None gives the default configuration."""
        values = dict(data or {})
        values["templates"] = {name: Template(**parts) for name, parts in values.get("templates", {}).items()}
        values["quotas"] = {name: Quota(**limits) for name, limits in values.get("quotas", {}).items()}
        values["node_scripts"] = NodeScripts(**values.get("node_scripts", {}))
        values["fair_share"] = values.get("fair_share") and FairShare(**values["fair_share"])
        return cls(**values)

    def with_setting(self, key: str, value: object) -> Config:
        """Return a copy in which the dotted `key` has `value`. None or '' removes the key.

        A string is parsed as a TOML value if it is a valid one.
        """
        document = self.to_document()
        path = _parse_key(key, document)
        table = document
        for name in path[:-1]:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{name} is not a table; set its whole value")
        if value is None or value == "":
            if table.pop(path[-1], None) is None:
                raise InputError(f"{key} is not set, so it cannot be removed; see farm config show")
        else:
            table[path[-1]] = _parse_setting(value)
        return self.from_document(document)

    def to_document(self) -> dict[str, Any]:
        """Return the TOML document that `from_document` converts back to this configuration."""
        templates = {
            name: {
                part: {option: format_option_value(option, value) for option, value in options.items()}
                for part, options in asdict(template).items()
                if options
            }
            for name, template in self.templates.items()
        }
        return {
            "lease": format_exact_duration(self.lease),
            "reruns": self.reruns,
            **({"admins": self.admins} if self.admins else {}),
            **({"qsub": self.qsub} if self.qsub != QSUB_DIALECTS[0] else {}),
            **({"system_accounts": self.system_accounts} if self.system_accounts else {}),
            "queues": dict(self.queues),
            "requests": dict(self.requests),
            "notifications": dict(self.notifications),
            "groups": dict(self.groups),
            "resources": dict(self.resources),
            "owners": {format_owner_key(name): limit for name, limit in self.owner_limits.items()},
            "quotas": {format_owner_key(name): quota.to_document() for name, quota in self.quotas.items()},
            **({"fair_share": self.fair_share.to_document()} if self.fair_share else {}),
            "node_scripts": self.node_scripts.to_document(),
            "templates": templates,
        }

    def describe_changes(
        self, previous: Config, *, include_added: bool = False, secret_keys: Container[str] = ()
    ) -> list[str]:
        """Return a line for each key of `previous` that this configuration removes or changes.

        The values of `secret_keys` are masked.
        """
        current, old = _flatten_document(self.to_document()), _flatten_document(previous.to_document())
        changed_keys = [key for key, value in old.items() if current.get(key) != value]
        current, old = (
            {key: "***" if key in secret_keys else value for key, value in values.items()}
            for values in (current, old)
        )
        added = [f"set {key} = {value}" for key, value in current.items() if include_added and key not in old]
        return added + [
            f"changed {key} from {old[key]} to {current[key]}"
            if key in current
            else f"removed {key} = {old[key]}"
            for key in changed_keys
        ]

    def list_keys(self) -> list[str]:
        """Return the dotted keys that have a value or a default, and each section's name with a dot."""
        sections = (f"{section}." for section in _SECTIONS)
        return sorted({*_SETTINGS, *sections, *_flatten_document(self.to_document())})

    def to_toml(self) -> str:
        """Return TOML text that `from_file` reads back as the same configuration."""
        return tomli_w.dumps({key: value for key, value in self.to_document().items() if value != {}})


def check_file_keys(document: Mapping[str, Any]) -> None:
    """Reject unknown top-level keys, and top-level settings that appear below a table header."""
    settings = (*_SETTINGS, "url")
    for key, value in document.items():
        if key not in (*_SECTIONS, *settings):
            raise make_unknown_name_error("key", key, (*_SECTIONS, *settings))
        if isinstance(value, Mapping) and (misplaced := [name for name in value if name in settings]):
            raise InputError(f"{misplaced[0]} stands in the table [{key}]; move it above the first table")


def _parse_key(key: str, document: Mapping[str, Any]) -> list[str]:
    """Split a dotted `key` into its path in `document`.

    A new name that contains a dot must be quoted, since it cannot be told from a key that does not exist.
    Other schedulers' names, such as the queue `long.q`, need no quotes.
    """
    section, _, rest = key.partition(".")
    if section not in (*_SECTIONS, *_SETTINGS):
        raise make_unknown_name_error("key", key, (*_SECTIONS, *_SETTINGS))
    path = [section, rest] if rest else [section]
    if section == "templates" and (match := _TEMPLATE_KEY.fullmatch(rest)):
        path = [section, *filter(None, match.groups())]
        path[3:4] = [option.replace("-", "_") for option in path[3:4]]
    elif section == "quotas" and (match := re.fullmatch(r'("[^"]+"|.+?)(?:\.([a-z]+))?', rest)):
        path = [section, *filter(None, match.groups())]
    elif section == "fair_share" and rest.startswith("shares."):
        path = [section, *rest.split(".", 1)]
    table: Any = document
    for index, name in enumerate(path):
        if quoted := re.fullmatch(r'"([^"]+)"', name):
            path[index] = quoted[1]
        elif "." in name and section not in ("queues", "requests") and name not in table:
            quoted_key = ".".join(map(_format_key, path))
            raise InputError(
                f"unknown key {quote_value(key)}; `farm config show` prints the existing keys. "
                f"If {quote_value(name)} is one name, quote it: {shlex.quote(quoted_key)}"
            )
        table = entry if isinstance(entry := table.get(path[index]), dict) else {}
    return path


def _flatten_document(table: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Return each value of `table` as one line of text, by dotted key. An empty template is a value."""
    values: dict[str, str] = {}
    for name, value in table.items():
        key = prefix + _format_key(name)
        if isinstance(value, dict) and (value or not prefix):
            values |= _flatten_document(value, f"{key}.")
        else:
            values[key] = json.dumps(value, ensure_ascii=False)
    return values


def _format_key(name: str) -> str:
    """Return `name` as a TOML key, quoted if necessary."""
    return tomli_w.dumps({name: 0}).rpartition(" = ")[0]


def _parse_setting(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return parse_toml(f"value = {value}")["value"]
    except InputError:
        return value


def _parse_lease(value: object) -> float:
    is_unitless = re.fullmatch(r"[0-9]+(\.[0-9]+)?", str(value))
    seconds = parse_duration(f"{value}s" if is_unitless else value)
    if seconds < MIN_LEASE_SECONDS:
        raise InputError(
            f"{quote_value(value)} is too short for nodes to renew the lease; "
            f"use {MIN_LEASE_SECONDS:.0f}s or more"
        )
    return seconds


def _parse_admins(value: object) -> list[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list) or not all(
        isinstance(name, str) and re.fullmatch(r"@?[^\x00-\x1f,:@][^\x00-\x1f,:]*", name) for name in names
    ):
        raise InputError(f'{quote_value(value)} is not a list of users and groups, as in ["ops", "@wheel"]')
    return names


def _require_table(value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{quote_value(value)} is not a table; write it like {{ name = value }}")
    return value


def _parse_section(section: str, table: object) -> dict[str, Any]:
    with prefix_errors(section):
        entries = _require_table(table)
    parsed: dict[str, Any] = {}
    for name, value in entries.items():
        with prefix_errors(f"{section}.{name}"):
            if section == "owners":
                parsed[parse_owner_key(name)] = parse_integer(value, 1)
            elif section == "quotas":
                parsed[parse_owner_key(name)] = Quota.from_document(_require_table(value))
            elif section == "resources":
                parsed[check_name("resource", name)] = parse_integer(value)
            elif section == "queues":
                if isinstance(value, Mapping):
                    raise InputError('it must name a group; quote a name with a dot, as in "test.q" = "all"')
                parsed[name] = "|".join(
                    check_name("group", part) for part in parse_nonblank(value).split("|")
                )
            elif section == "requests":
                if value not in REQUEST_MEANINGS and not re.fullmatch(r"resource\.\w[\w.-]*", str(value)):
                    raise make_unknown_name_error("meaning", value, (*REQUEST_MEANINGS, "resource.NAME"))
                parsed[name] = value
            elif section == "notifications":
                parsed[name] = parse_notification_setting(name, value)
            elif section == "templates":
                parsed[check_name("template", name)] = _parse_template(_require_table(value))
            elif name == "all":
                raise InputError("every node is in the group all; choose another name")
            else:
                parsed[check_name("group", name)] = expand_hosts(value)
    return parsed


def _parse_template(table: Mapping[str, Any]) -> Template:
    parts = {}
    for part, options in table.items():
        if part not in _TEMPLATE_SECTIONS:
            raise make_unknown_name_error("key", part, _TEMPLATE_SECTIONS)
        allowed = LIMITABLE_OPTIONS if part == "limit" else SCHEDULING_OPTIONS - {"template", "notes"}
        with prefix_errors(part):
            for key in _require_table(options):
                if str(key).replace("-", "_") not in allowed:
                    raise make_unknown_name_error("key", key, allowed)
            parts[part] = parse_keys(options)
    return Template(**parts)
