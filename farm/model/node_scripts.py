"""The `[node_scripts]` table: programs that every node runs as its own user."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from farm.errors import InputError
from farm.model.units import format_exact_duration, parse_duration
from farm.model.values import make_unknown_name_error, parse_nonblank, prefix_errors, quote_value

_PATH_KEYS = ("prolog", "epilog", "health_check")
_DURATION_KEYS = ("timeout", "interval")


@dataclass(frozen=True, slots=True)
class NodeScripts:
    """The scripts' absolute paths, their time limit, and the seconds between health checks."""

    prolog: str | None = None
    epilog: str | None = None
    health_check: str | None = None
    timeout: float = 60.0
    interval: float = 300.0

    @classmethod
    def from_document(cls, table: Mapping[str, Any]) -> NodeScripts:
        """Validate and convert the table."""
        values: dict[str, Any] = {}
        for key, value in table.items():
            if key not in (*_PATH_KEYS, *_DURATION_KEYS):
                raise make_unknown_name_error("key", key, (*_PATH_KEYS, *_DURATION_KEYS))
            with prefix_errors(key):
                values[key] = parse_nonblank(value) if key in _PATH_KEYS else parse_duration(str(value))
                if key in _PATH_KEYS and not values[key].startswith("/"):
                    raise InputError(f"{quote_value(value)} is not an absolute path")
                if not values[key]:
                    raise InputError("it must be longer than 0s")
        return cls(**values)

    def to_document(self) -> dict[str, str]:
        """Invert `from_document`, omitting the defaults."""
        return {
            key: value if key in _PATH_KEYS else format_exact_duration(value)
            for key, value in asdict(self).items()
            if value != getattr(NodeScripts(), key)
        }
