"""The requests and replies of the scripts in `lua/autoscaling/`."""

from typing import Literal, NotRequired, TypedDict


class NodeTemplate(TypedDict):
    """The node that a pool would start."""

    pool: str
    capacity: dict[str, int]
    groups: list[str]
    lifetime: NotRequired[int]


class PoolSupply(TypedDict):
    """A pool's nodes that have not registered yet, and the number that it may add."""

    template: NodeTemplate
    pending: list[str]
    max_new: int


class DemandRequest(TypedDict):
    pools: list[PoolSupply]


class DemandReply(TypedDict):
    new_counts: list[int]
    surplus: list[str]


class ExplainPoolsRequest(TypedDict):
    step: str
    templates: list[NodeTemplate]


class PoolMismatch(TypedDict, total=False):
    """The reason why a pool's nodes cannot run a step."""

    pool: str
    reason: str
    detail: str


class ExplainPoolsReply(TypedDict):
    mismatches: list[PoolMismatch]


class UpdatePoolRequest(TypedDict):
    name: str
    action: Literal["add", "set_mode", "set_state", "delete"]
    value: str
    instance: NotRequired[str | None]


class UpdatePoolReply(TypedDict, total=False):
    rejection: Literal["exists", "missing", "removing", "not_leader"]
