"""Requests for the farm-wide configuration."""

from dataclasses import dataclass

from farm.model.config import Config
from farm.protocol.base import Request


@dataclass(frozen=True, slots=True)
class GetConfig(Request[tuple[int, Config]]):
    """Return the configuration's revision number and the configuration."""


@dataclass(frozen=True, slots=True)
class ApplyConfig(Request[bool]):
    """Replace the configuration. If `expected_revision` is stale, change nothing and return False."""

    config: Config
    expected_revision: int | None = None
