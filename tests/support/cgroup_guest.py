"""Runs in User-mode Linux, whose cgroups are private to it. Each line `RESULT JSON` reports one check."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import farm
from tests.support.cluster import Cluster
from tests.support.server import RedisServer
from tests.support.waiting import wait_until

CGROUPS, DIRECTORY = Path("/sys/fs/cgroup"), Path("/run")
PROBE = "from workers.cgroups import create_node_cgroup; print(create_node_cgroup('farm-probe'))"
FIND_CGROUP = (
    "until grep -q farm- /proc/self/cgroup; do sleep 0.1; done;"
    " cgroup=/sys/fs/cgroup$(cut -c4- /proc/$$/cgroup)"
)


def report(name, value):
    print("RESULT", json.dumps([name, value]), flush=True)


def create_cgroup(name, delegated=False):
    """Return the command prefix that starts a process in the new cgroup `name`."""
    (CGROUPS / name).mkdir()
    if delegated:
        os.setxattr(CGROUPS / name, "trusted.delegate", b"1")
    return ["sh", "-c", f'echo 0 > {CGROUPS / name}/cgroup.procs && exec "$@"', "sh"]


def check_placement():
    prefixes = {name: create_cgroup(name) for name in ("session", "allocation")}
    (CGROUPS / "allocation/memory.max").write_text("500M")
    for name, prefix in prefixes.items():
        path = subprocess.check_output([*prefix, sys.executable, "-c", PROBE], text=True).strip()
        report(name, [path, (CGROUPS / name / "cgroup.subtree_control").read_text().strip()])


def check_limits(cluster):
    client = cluster.client
    cluster.spawn_node("n1", 2, prefix=create_cgroup("service", delegated=True))
    # System calls are many times slower in this kernel.
    wait_until(lambda: [node.state for node in client.nodes()] == ["up"] or time.sleep(0.5), "the node", 180)
    report("limits", cluster.get_node("n1").limits)

    def run_task(line, **options):
        job = client.submit(shell=f"{FIND_CGROUP}; {line}", **options)
        job.wait(timeout=60)
        return next(iter(job.tasks())), b"".join(output.data for output in job.output()).decode().split()

    report("files", run_task("cd $cgroup; cat memory.max cpu.weight pids.max", mem="30M", cpus=2)[1])
    # No process maps this file, so only the kernel can attribute it to the task.
    report("memory", run_task("head -c 60M /dev/zero > /run/large; sleep 60", mem="30M")[0].reason)

    client.set_config("lease", 5)
    job = client.submit(
        shell=f"{FIND_CGROUP}; echo $cgroup > /run/cgroup; trap '' TERM; sleep 600", grace="0.1s"
    )
    path_file = DIRECTORY / "cgroup"
    cgroup = Path(wait_until(lambda: path_file.exists() and path_file.read_text().strip(), "the task"))
    cluster.server.process.send_signal(signal.SIGSTOP)
    report("frozen", wait_until(lambda: "frozen 1" in (cgroup / "cgroup.events").read_text(), "the freeze"))
    cluster.server.process.send_signal(signal.SIGCONT)
    report("thawed", wait_until(lambda: "frozen 0" in (cgroup / "cgroup.events").read_text(), "the thaw"))
    job.cancel()
    job.wait(timeout=60)
    report("survivors", (cgroup / "cgroup.procs").read_text().split())
    cluster.nodes["n1"].terminate()
    cluster.nodes["n1"].wait(60)
    report("remaining", [path.name for path in (CGROUPS / "service").iterdir() if path.is_dir()])


if __name__ == "__main__":
    assert "User Mode Linux" in Path("/proc/cpuinfo").read_text(), "this changes the machine's cgroups"
    (CGROUPS / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    check_placement()
    server = RedisServer()
    os.environ["FARM_URL"] = server.url
    check_limits(Cluster(server, farm.Client(), DIRECTORY))
