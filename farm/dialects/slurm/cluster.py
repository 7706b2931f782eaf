"""sinfo, sacctmgr, sshare, and the node and partition output of scontrol."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from farm import Client
from farm.dialects.commands import SLURM_VERSION
from farm.dialects.site import Site
from farm.dialects.slurm import notation
from farm.dialects.slurm.formats import RowFormat, sort_rows
from farm.dialects.slurm.status import MIN_JOB_AGE
from farm.dialects.syntax import ParsedOptions, Syntax, UsageError
from farm.errors import InputError
from farm.model import limits
from farm.model.hosts import expand_hosts
from farm.model.records import NodeStatus

SINFO = Syntax(
    "permute",
    "--format/-o= --Format/-O= --noheader/-h --Node/-N --partition/-p= --nodes/-n= --states/-t= "
    "--summarize/-s --long/-l --list-reasons/-R --dead/-d --responding/-r --sort/-S=",
    ignored="--all/-a --clusters/-M= --exact/-e --federation --hide --local --noconvert --verbose/-v",
    rejected={
        "--iterate/-i=": "use `watch sinfo`",
        "--reservation/-T": "reserve nodes with a group",
        "--json --yaml": "use `farm nodes --json`",
    },
)
CONFIGURATION = "\n".join(
    f"{name:<23} = {value}"
    for name, value in {
        "ClusterName": "farm",
        "MaxArraySize": limits.TASKS_PER_JOB,
        "MinJobAge": f"{MIN_JOB_AGE} sec",
        "SLURM_VERSION": SLURM_VERSION,
    }.items()
)
_NODE_FILTERS = ("--nodes", "--states", "--list-reasons", "--dead", "--responding")
_LONG_STATES = {"alloc": "allocated", "mix": "mixed", "drain": "drained", "drng": "draining"}


def _format_state(node: NodeStatus) -> str:
    if node.state == "up":
        return "idle" if not node.used_slots else "mix" if node.used_slots < node.slots else "alloc"
    return ("drng" if node.used_slots else "drain") if node.state in ("drained", "stopping") else "down"


def _format_long_state(node: NodeStatus) -> str:
    return _LONG_STATES.get(state := _format_state(node), state)


def _format_gres(node: NodeStatus) -> str:
    return f"gpu:{len(node.gpus)}" if node.gpus else "(null)"


class _PartitionRow(NamedTuple):
    partition: str
    time_limit: float | None
    nodes: list[NodeStatus]


def _make_first_node_getter(get_value: Callable[[NodeStatus], object]) -> Callable[[_PartitionRow], object]:
    return lambda row: get_value(row.nodes[0]) if row.nodes else "n/a"


def _format_usage(
    row: _PartitionRow, get_capacity: Callable[[NodeStatus], int], get_usage: Callable[[NodeStatus], int]
) -> str:
    """Format the counts as `allocated/idle/other/total`."""
    allocated, total = sum(map(get_usage, row.nodes)), sum(map(get_capacity, row.nodes))
    idle = sum(get_capacity(node) - get_usage(node) for node in row.nodes if node.state == "up")
    return f"{allocated}/{idle}/{total - allocated - idle}/{total}"


def _format_time_limit(row: _PartitionRow) -> str:
    return notation.format_duration(row.time_limit, short=True) if row.time_limit else "infinite"


def _format_node_counts(row: _PartitionRow) -> str:
    return _format_usage(row, lambda node: 1, lambda node: node.used_slots > 0)


def _make_constant_getter(value: str) -> Callable[[_PartitionRow], object]:
    return lambda row: value


# The keys are the names for `--Format`.
_NODE_COLUMNS: dict[str, tuple[str, Callable[[NodeStatus], object]]] = {
    "statecompact": ("STATE", _format_state),
    "statelong": ("STATE", _format_long_state),
    "statecomplete": ("STATECOMPLETE", _format_long_state),
    "nodehost": ("HOSTNAMES", lambda node: node.name),
    "nodeaddr": ("NODE_ADDR", lambda node: node.host),
    "cpus": ("CPUS", lambda node: node.slots),
    "cores": ("CORES", lambda node: node.slots),
    "socketcorethread": ("S:C:T", lambda node: f"1:{node.slots}:1"),
    "memory": ("MEMORY", lambda node: node.mem >> 20),
    "allocmem": ("ALLOCMEM", lambda node: node.used_mem >> 20),
    "freemem": ("FREE_MEM", lambda node: (node.mem - node.used_mem) >> 20),
    "gres": ("GRES", _format_gres),
    "gresused": ("GRES_USED", lambda node: f"gpu:{sum(len(task.gpus) for task in node.running)}"),
    "features": ("AVAIL_FEATURES", lambda node: ",".join(node.groups) or "(null)"),
    "features_act": ("ACTIVE_FEATURES", lambda node: ",".join(node.groups) or "(null)"),
    "reason": ("REASON", lambda node: node.reason or "none"),
}
_CONSTANT_COLUMNS = (
    "available:AVAIL:up allocnodes:ALLOCNODES:all cluster:CLUSTER:farm comment:COMMENT:(null) "
    "cpusload:CPU_LOAD:N/A defaulttime:DEFAULTTIME:n/a disk:TMP_DISK:0 extra:EXTRA:(null) groups:GROUPS:all "
    "maxcpuspernode:MAX_CPUS_PER_NODE:UNLIMITED oversubscribe:OVERSUBSCRIBE:NO port:PORT:0 "
    "preemptmode:PREEMPT_MODE:OFF priorityjobfactor:PRIO_JOB_FACTOR:1 prioritytier:PRIO_TIER:1 "
    "priority:PRIO_TIER:1 root:ROOT:no size:JOB_SIZE:1 sockets:SOCKETS:1 threads:THREADS:1 "
    "timestamp:TIMESTAMP:Unknown user:USER:Unknown userlong:USER:Unknown weight:WEIGHT:1 "
    f"version:VERSION:{SLURM_VERSION}"
)
"""The fields that have one value in every farm, as `NAME:TITLE:VALUE`."""
_COLUMNS: dict[str, tuple[str, Callable[[_PartitionRow], object]]] = {
    "partition": ("PARTITION", lambda row: row.partition + "*" * (row.partition == "all")),
    "partitionname": ("PARTITION", lambda row: row.partition),
    "time": ("TIMELIMIT", _format_time_limit),
    "nodes": ("NODES", lambda row: len(row.nodes)),
    "nodelist": ("NODELIST", lambda row: ",".join(node.name for node in row.nodes)),
    "cpusstate": (
        "CPUS(A/I/O/T)",
        lambda row: _format_usage(row, lambda node: node.slots, lambda node: node.used_slots),
    ),
    "nodeaiot": ("NODES(A/I/O/T)", _format_node_counts),
    "nodeai": ("NODES(A/I)", lambda row: _format_node_counts(row).rsplit("/", 2)[0]),
    **{
        name: (title, _make_first_node_getter(get_value))
        for name, (title, get_value) in _NODE_COLUMNS.items()
    },
    **{
        name: (title, _make_constant_getter(value))
        for name, title, value in (item.split(":") for item in _CONSTANT_COLUMNS.split())
    },
}
_LETTER_NAMES = (
    "a=available A=nodeai b=features_act B=maxcpuspernode c=cpus C=cpusstate d=disk D=nodes e=freemem "
    "E=reason f=features F=nodeaiot g=groups G=gres h=oversubscribe H=timestamp I=priorityjobfactor "
    "l=time L=defaulttime m=memory M=preemptmode n=nodehost N=nodelist o=nodeaddr O=cpusload "
    "p=prioritytier P=partition r=root R=partitionname s=size S=allocnodes t=statecompact T=statelong "
    "u=user U=userlong v=version V=cluster w=weight X=sockets Y=cores Z=threads z=socketcorethread"
)
_LETTERS = {item[0]: item[2:] for item in _LETTER_NAMES.split()}


def _get_cell(row: _PartitionRow, name: str) -> object:
    return _COLUMNS[name][1](row)


def _list_partitions(site: Site, requested: list[str]) -> list[_PartitionRow]:
    templates = site.config.templates
    return [
        _PartitionRow(
            name, templates[target].limit.get("time") if target in templates else None, site.queue_nodes[name]
        )
        for name, target in site.queues.items()
        if not requested or name in requested
    ]


def sinfo(args: list[str]) -> int:
    """List partitions. Nodes with identical values in all printed columns share a row."""
    parsed = SINFO.parse(args)
    partitions = _list_partitions(Site(Client()), parsed.get_list("--partition"))
    width = max([9, *(len(partition.partition) for partition in partitions)])
    titles = {name: title for name, (title, _) in _COLUMNS.items()}
    row_format = RowFormat(parsed, _get_default_format(parsed, width), _LETTERS, titles)
    by_partition = "--partition" in parsed or not {"partition", "partitionname"}.isdisjoint(row_format.names)
    node_columns = [_NODE_COLUMNS[name][1] for name in row_format.names if name in _NODE_COLUMNS]
    selects_nodes = any(option in parsed for option in (*_NODE_FILTERS, "--Node"))
    table: list[_PartitionRow] = []
    for partition in partitions if by_partition else partitions[:1]:
        node_groups: dict[object, list[NodeStatus]] = {}
        for node in _filter_nodes(partition.nodes, parsed):
            key = node.name if "--Node" in parsed else tuple(get_value(node) for get_value in node_columns)
            node_groups.setdefault(key, []).append(node)
        groups: list[list[NodeStatus]] = list(node_groups.values()) or ([] if selects_nodes else [[]])
        table += (partition._replace(nodes=nodes) for nodes in groups)
    sort_rows(table, parsed, _LETTERS, _get_cell)
    if "--noheader" not in parsed:
        print(f"{time.ctime()}\n" * ("--long" in parsed) + row_format.format_header())
    for row in table:
        print(row_format.format_row(partial(_get_cell, row)))
    return 0


def _get_default_format(parsed: ParsedOptions, partition_width: int) -> str:
    partition = f"%{partition_width}P"
    if "--list-reasons" in parsed:
        return "%20E %9u %19H %N"
    if "--Node" in parsed:
        details = "%.11T %.4c %.8z %.6m %.8d %.6w %.8f %20E" if "--long" in parsed else "%6t"
        return f"%N %.6D {partition} {details}"
    details = "%.10s %.4r %.8h %.10g %.6D %.11T" if "--long" in parsed else "%.6D %.6t"
    return f"{partition} %.5a %.10l {'%.16F' if '--summarize' in parsed else details} %N"


def _filter_nodes(nodes: list[NodeStatus], parsed: ParsedOptions) -> Iterator[NodeStatus]:
    names = set(expand_hosts(parsed.get_all("--nodes")))
    states = set(map(str.lower, parsed.get_list("--states")))
    for node in nodes:
        node_states = {_format_state(node), _format_long_state(node)}
        node_states |= {"drain"} if "drng" in node_states else set()
        if (
            (not names or node.name in names)
            and (not states or states & node_states)
            and ("--list-reasons" not in parsed or node.state != "up")
            and ("--dead" not in parsed or "down" in node_states)
            and ("--responding" not in parsed or "down" not in node_states)
        ):
            yield node


def describe_nodes(site: Site, requested: list[str]) -> list[list[str]]:
    """Return the lines of `scontrol show node` for each node."""
    names = expand_hosts(requested)
    if unknown := set(names) - {node.name for node in site.nodes}:
        raise InputError(f"Node {min(unknown)} not found")
    return [
        [
            f"NodeName={node.name} CPUAlloc={node.used_slots} CPUTot={node.slots}",
            f"Gres={_format_gres(node)} RealMemory={node.mem >> 20} AllocMem={node.used_mem >> 20}",
            f"State={_format_long_state(node).upper()}",
            "Partitions="
            + ",".join(name for name in site.queues if node.name in site.queue_node_names[name]),
        ]
        for node in site.nodes
        if not names or node.name in names
    ]


def describe_partitions(site: Site, requested: list[str]) -> list[list[str]]:
    """Return the lines of `scontrol show partition` for each partition."""
    return [
        [
            f"PartitionName={row.partition} Default={'YES' if row.partition == 'all' else 'NO'}",
            "MaxNodes=1 MaxTime="
            + (notation.format_duration(row.time_limit) if row.time_limit else "UNLIMITED"),
            f"Nodes={_get_cell(row, 'nodelist') or '(null)'}",
            f"State=UP TotalCPUs={sum(node.slots for node in row.nodes)} TotalNodes={len(row.nodes)}",
        ]
        for row in _list_partitions(site, requested)
    ]


def sacctmgr(args: list[str]) -> int:
    """Print an empty list of accounts, which tells client programs that any account name is accepted."""
    if not {"list", "show"} & set(args):
        raise UsageError("farm keeps no accounts; limit users with `farm config set owners.NAME N`")
    return sshare([])


def sshare(args: list[str]) -> int:
    """Print an empty list of shares. The command still fails if the farm is unreachable."""
    Client().config()
    return 0
