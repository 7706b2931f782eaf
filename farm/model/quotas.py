"""Per-owner quotas and the fair-share settings: the `[quotas]` and `[fair_share]` tables."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from farm.errors import InputError, RefusedError
from farm.model.job.option_parsers import parse_gpus
from farm.model.job.options import OPTIONS
from farm.model.job.scheduling import SchedulingOptions, format_option_value
from farm.model.units import format_exact_duration, format_size, parse_duration, parse_size
from farm.model.values import make_unknown_name_error, parse_integer, parse_nonblank, prefix_errors

QUOTA_RESOURCES = ("cpus", "gpus", "mem")
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "cpus": parse_integer,
    "gpus": parse_gpus,
    "mem": lambda value: parse_size(str(value)),
    "priority": OPTIONS["priority"].parse,
}


@dataclass(frozen=True, slots=True)
class Quota:
    """The limits on an owner's running tasks, and the highest priority. None is unlimited."""

    cpus: int | None = None
    gpus: float | None = None
    mem: int | None = None
    priority: int | None = None

    @classmethod
    def from_document(cls, table: Mapping[str, Any]) -> Quota:
        """Validate and convert a `[quotas.NAME]` table."""
        values = {}
        for key, value in table.items():
            if key not in _PARSERS:
                raise make_unknown_name_error("key", key, _PARSERS)
            with prefix_errors(key):
                values[key] = _PARSERS[key](value)
        return cls(**values)

    def get_limits(self) -> dict[str, Any]:
        """Return the limits that are set, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def to_document(self) -> dict[str, Any]:
        """Invert `from_document`."""
        return {name: format_option_value(name, value) for name, value in self.get_limits().items()}


@dataclass(frozen=True, slots=True)
class FairShare:
    """The half-life of past usage in seconds, and the owners' shares. `*` applies to unlisted owners."""

    half_life: float = 7 * 86400.0
    shares: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_document(cls, table: Mapping[str, Any]) -> FairShare:
        """Validate and convert the `[fair_share]` table."""
        settings = cls()
        for key, value in table.items():
            if key not in ("half_life", "shares"):
                raise make_unknown_name_error("key", key, ("half_life", "shares"))
            with prefix_errors(key):
                if key == "half_life":
                    settings = replace(settings, half_life=parse_duration(str(value)))
                elif not isinstance(value, Mapping):
                    raise InputError("it must be a table, such as { nightly = 2 }")
                else:
                    shares = {parse_owner_key(name): parse_integer(count, 1) for name, count in value.items()}
                    settings = replace(settings, shares=shares)
        if settings.half_life < 1:
            raise InputError("half_life must be at least 1s")
        return settings

    def to_document(self) -> dict[str, Any]:
        """Invert `from_document`."""
        shares = {format_owner_key(name): count for name, count in self.shares.items()}
        return {"half_life": format_exact_duration(self.half_life), **({"shares": shares} if shares else {})}


@dataclass(frozen=True, slots=True)
class QuotaStatus:
    """An owner's quota, and the resources of the running tasks that count against it."""

    owner: str
    quota: Quota
    cpus: int
    gpus: float
    mem: int
    preemptible_cpus: int


def parse_owner_key(name: str) -> str:
    """Convert an owner's name in the configuration to its stored form, in which the default is `*`."""
    return "*" if name == "default" else parse_nonblank(name)


def format_owner_key(name: str) -> str:
    """Invert `parse_owner_key`."""
    return "default" if name == "*" else name


def get_quota(quotas: Mapping[str, Quota], owner: str) -> Quota:
    """Return the quota of `owner`. The default quota supplies the limits that the owner's own omits."""
    return replace(quotas.get("*", Quota()), **quotas.get(owner, Quota()).get_limits())


def format_amount(name: str, amount: float) -> str:
    """Return an amount of the resource `name` with its unit."""
    if name == "mem":
        return f"{format_size(int(amount))} of memory"
    unit = {"cpus": "CPU", "gpus": "GPU"}.get(name)
    number = f"{amount:.10g}"
    return f"{number} {unit}{'s' * (amount != 1)}" if unit else f"{number} {name.removeprefix('resource:')}"


def describe_use(status: QuotaStatus, name: str) -> str:
    """Return the owner's use of the resource `name` with its limit, as in `3 of 8 CPUs`."""
    used, limit = getattr(status, name), getattr(status.quota, name)
    if limit is None:
        return format_amount(name, used)
    return f"{format_size(used) if name == 'mem' else f'{used:g}'} of {format_amount(name, limit)}"


def describe_quota(status: QuotaStatus) -> str:
    """Return one line with the owner's use of each resource and the limits."""
    parts = [describe_use(status, name) for name in QUOTA_RESOURCES]
    if status.preemptible_cpus:
        parts.append(f"{format_amount('cpus', status.preemptible_cpus)} in preemptible tasks")
    if status.quota.priority is not None:
        parts.append(f"priority up to {status.quota.priority}")
    return ", ".join(parts)


def apply_quota(
    scheduling: SchedulingOptions, requested: Mapping[str, Any], quota: Quota, owner: str
) -> SchedulingOptions:
    """Return `scheduling` with its default priority lowered to `quota`. Refuse what could never start.

    `requested` has the options that the user set explicitly.
    """
    if quota.priority is not None and scheduling.priority > quota.priority:
        if "priority" in requested:
            raise RefusedError(
                f"the quota of {owner} limits --priority to {quota.priority}; request at most that"
            )
        scheduling = replace(scheduling, priority=quota.priority)
    for name in () if scheduling.preemptible else QUOTA_RESOURCES:
        if (limit := getattr(quota, name)) is not None and (amount := getattr(scheduling, name)) > limit:
            raise RefusedError(
                f"one task needs {format_amount(name, amount)}, but the quota of {owner} is"
                f" {format_amount(name, limit)}; request less, or add --preemptible"
            )
    return scheduling
