"""The listings of pbsnodes."""

from farm import Client
from farm.dialects.commands import PBS_VERSION
from farm.dialects.pbs.ids import format_id
from farm.dialects.pbs.status import print_json
from farm.dialects.syntax import Syntax, UsageError, VerbatimError
from farm.model.records import NodeStatus

SYNTAX = Syntax(
    "permute",
    "-a -l -n -F= --version",
    ignored="-v -q -s=",
    rejected={
        "-o -c -r -N= -C= -A= -m=": "use `farm node drain` and `farm node resume`",
        "-x -S -j -L -H -d -p": "use -F json, or `farm nodes`",
    },
)
_STATE_FILTERS = {
    "all": ("free", "job-exclusive", "offline", "down"),
    "up": ("free", "job-exclusive"),
    "active": ("job-exclusive",),
    "busy": ("job-exclusive",),
    "unknown": (),
} | {state: (state,) for state in ("free", "job-exclusive", "offline", "down")}


def pbsnodes(args: list[str]) -> int:
    """List the nodes' attributes or, with `-l`, the nodes in a state, by default the unavailable ones."""
    parsed = SYNTAX.parse(args)
    if "--version" in parsed:
        print(PBS_VERSION)
        return 0
    if parsed.get("-F") not in (None, "json"):
        raise UsageError("-F takes json")
    nodes, names = Client().nodes(), parsed.operands
    states = _STATE_FILTERS[names.pop(0)] if "-l" in parsed and names and names[0] in _STATE_FILTERS else None
    if unknown := set(names) - {node.name for node in nodes}:
        raise VerbatimError(f"pbsnodes: Unknown node {min(unknown)}")
    nodes = [node for node in nodes if not names or node.name in names]
    if "-l" in parsed:
        for node in nodes:
            if (state := _format_state(node)) in (("offline", "down") if states is None else states):
                print(f"{node.name:<20} {state:<26} {(node.reason or '') * ('-n' in parsed)}".rstrip())
    elif "-F" in parsed:
        print_json("nodes", {node.name: _get_attributes(node) for node in nodes})
    else:
        for node in nodes:
            lines = (f"     {key} = {value}" for key, value in _get_attributes(node).items())
            print(node.name, *lines, "", sep="\n")
    return 0


def _format_state(node: NodeStatus) -> str:
    if node.state == "up":
        return "free" if node.used_slots < node.slots else "job-exclusive"
    return "offline" if node.state in ("drained", "stopping") else "down"


def _get_attributes(node: NodeStatus) -> dict[str, object]:
    """Return TORQUE's attributes, followed by those of PBS Pro."""
    attributes = {
        "state": _format_state(node),
        "np": node.slots,
        "properties": ",".join(node.groups),
        "ntype": "cluster",
        "jobs": ", ".join(f"{number}/{format_id(task.job)}" for number, task in enumerate(node.running)),
        "gpus": len(node.gpus),
        "note": node.reason,
        "Mom": node.host,
        "pcpus": node.slots,
        "resources_available.mem": f"{node.mem >> 10}kb",
        "resources_available.ncpus": node.slots,
        "resources_available.ngpus": len(node.gpus),
        "resources_assigned.mem": f"{node.used_mem >> 10}kb",
        "resources_assigned.ncpus": node.used_slots,
    }
    return {key: value for key, value in attributes.items() if value not in (None, "")}
