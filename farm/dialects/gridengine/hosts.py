"""Grid Engine's qhost and the listing options of qconf."""

from farm import Client
from farm.dialects.gridengine.resources import ARCH
from farm.dialects.gridengine.status import format_queue_name
from farm.dialects.site import Site
from farm.dialects.syntax import Syntax, UsageError
from farm.model.units import format_size

QHOST = Syntax("words", "-q -h=")
QCONF = Syntax("words", "-sql -spl -sel")
_TITLES = "HOSTNAME ARCH NCPU NSOC NCOR NTHR LOAD MEMTOT MEMUSE SWAPTO SWAPUS"
_ROW = "{:<23} {:<12} {:>4} {:>4} {:>4} {:>4} {:>5} {:>7} {:>7} {:>7} {:>7}"


def qhost(args: list[str]) -> int:
    """List the nodes. MEMUSE is the memory that tasks have reserved, not measured usage."""
    parsed, site = QHOST.parse(args), Site(Client())
    nodes = [node for node in site.nodes if "-h" not in parsed or node.name in parsed.get_list("-h")]
    nodes_by_queue = site.queue_node_names if "-q" in parsed else {}
    header = _ROW.format(*_TITLES.split())
    print(header, "-" * len(header), _ROW.format("global", *"-" * 10), sep="\n")
    for node in nodes:
        memory = format_size(node.mem), format_size(node.used_mem)
        print(_ROW.format(node.name, ARCH, node.slots, *"----", *memory, *"--"))
        for queue in nodes_by_queue:
            if node.name in nodes_by_queue[queue]:
                print(f"   {format_queue_name(queue):<20} BIP   0/{node.used_slots}/{node.slots}")
    return 0


def qconf(args: list[str]) -> int:
    """List the queues, the parallel environments or the hosts."""
    parsed, site = QCONF.parse(args), Site(Client())
    if not parsed.options:
        raise UsageError("give -sql, -spl or -sel; `farm config` shows and changes the rest")
    lists = {
        "-sql": map(format_queue_name, site.queues),
        "-spl": ["smp"],
        "-sel": (node.name for node in site.nodes),
    }
    for option, _ in parsed.options:
        for name in lists[option]:
            print(name)
    return 0
