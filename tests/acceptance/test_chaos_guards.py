"""Removing a guard of the chaos run changes farm's behavior, and every fault name has an implementation."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.chaos.faults import FAULT_WEIGHTS, FaultInjector
from tests.chaos.guards import GUARDS, copy_without_guard
from tests.support.cluster import read_process_stat
from tests.support.relay import Relay
from tests.support.waiting import wait_until

LEASE_SECONDS = 3


def run_python(program, env):
    return subprocess.check_output([sys.executable, "-c", program], env=os.environ | env, timeout=60)


def is_task_paused_on_lease_expiry(cluster, env):
    cluster.client.set_config("lease", LEASE_SECONDS)
    append_pid = cluster.execution_log.make_append_command("$$")
    with closing(Relay(cluster.server.socket)) as relay:
        cluster.start_node(env=env | {"FARM_URL": relay.url})
        cluster.client.submit(shell=f"while :; do {append_pid}; sleep 0.1; done")
        rows = cluster.execution_log.wait_for(1)
        relay.disconnect()
        # The task needs at least 1.5 leases to write this many lines.
        line_limit = len(cluster.execution_log.read_lines()) + 15 * LEASE_SECONDS

        def is_paused():
            return read_process_stat(rows[0][0])[0] == "T"

        wait_until(lambda: is_paused() or len(cluster.execution_log.read_lines()) > line_limit)
        return is_paused()


def is_job_cancelled(cluster, env):
    job = cluster.client.submit(["true"])
    run_python(f"import farm; farm.Client().job({job.id}).cancel()", env)
    return job.status().state == "cancelled"


def is_large_result_returned(cluster, env):
    cluster.start_node(env=env)
    program = (
        "import farm\n"
        "with farm.Executor() as executor:\n"
        "    assert executor.submit(bytes, 7).result() == bytes(7)\n"
        "    future = executor.submit(bytes, 700_000)\n"
        "    print(not future.exception() and future.result() == bytes(700_000))\n"
    )
    return run_python(program, env) == b"True\n"


def is_exit_status_recorded(cluster, env):
    cluster.start_node(env=env)
    return not cluster.client.submit(["false"]).wait(30).succeeded


PROBES = {
    "pause": is_task_paused_on_lease_expiry,
    "cancel": is_job_cancelled,
    "result": is_large_result_returned,
    "status": is_exit_status_recorded,
}


@pytest.mark.parametrize("is_removed", [False, True], ids=["present", "removed"])
@pytest.mark.parametrize("name", GUARDS)
def test_guarantee_holds_only_with_its_guard(cluster, tmp_path, name, is_removed):
    env = {"PYTHONPATH": str(copy_without_guard(name, tmp_path / "source"))} if is_removed else {}
    assert PROBES[name](cluster, env) == (not is_removed)


def test_fault_names_match_injector_methods():
    methods = {name.replace("_", "-") for name in vars(FaultInjector) if not name.startswith("_")}
    assert methods - {"inject-random-fault", "finish"} == FAULT_WEIGHTS.keys()
    assert {fault for guard in GUARDS.values() for fault in guard.faults} <= FAULT_WEIGHTS.keys()
