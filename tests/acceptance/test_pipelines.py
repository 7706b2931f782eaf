"""Run pipelines on real nodes, and check which tasks ran and which processes remain."""

import fcntl
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from tests.support.cancellation import DEPENDENCIES, cancel_chained_arrays, cancel_while_running
from tests.support.cluster import FARM, find_processes_with, is_alive
from tests.support.waiting import wait_until

BACKGROUND_CHILDREN_SCRIPT = """
exec 9<"$0" 8>>shared.lock
flock -s 8
sleep 600 &
echo $! >> pids
(trap '' TERM; touch ignoring.$1; exec sleep 600) &
echo $! >> pids
setsid sh -c 'trap "" TERM; sleep 600 & echo $! >> pids; touch detached.$0' $1
until [ -e ignoring.$1 ] && [ -e detached.$1 ]; do sleep 0.01; done
echo done $1
"""


def list_open_files():
    for link in Path("/proc").glob("[0-9]*/fd/*"):
        try:
            yield os.readlink(link)
        except OSError:
            continue


def test_one_cancel_covers_chained_arrays(cluster):
    cluster.start_node("n1", 3)
    generator = random.Random(1)
    for number, dependency in enumerate(DEPENDENCIES * 3):
        cancel_chained_arrays(cluster, dependency, generator, by_command=number == 0)


def test_no_task_of_large_array_starts_after_cancel(one_node):
    cancel_while_running(one_node, 1_000_000, 300)
    cancel_while_running(one_node, 100_000, 300, ".1-100000")


def test_no_process_or_open_file_remains_at_final_event(cluster, tmp_path):
    cluster.start_node("n1", 5)
    script = tmp_path / "sweep.sh"
    script.write_text(BACKGROUND_CHILDREN_SCRIPT)
    options = {"array": "1-10", "grace": "0.2s", "env": {"SWEEP": str(tmp_path)}, "stdout": "out/{index}"}
    job = cluster.client.submit(["bash", script, "{index}"], **options)
    observed = {}

    def on_job(event):
        if event.state == "succeeded":
            observed["alive"] = [pid for pid in (tmp_path / "pids").read_text().split() if is_alive(pid)]
            observed["marked"] = find_processes_with(f"SWEEP={tmp_path}")
            task_paths = (str(script), f"{tmp_path}/out/", f"{tmp_path}/shared.lock")
            observed["held"] = [path for path in list_open_files() if path.startswith(task_paths)]
            with open(tmp_path / "shared.lock") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            observed["output"] = [(tmp_path / "out" / str(n)).read_text() for n in range(1, 11)]

    job.listen(on_job=on_job).join(60)
    assert observed == {
        "alive": [],
        "marked": [],
        "held": [],
        "output": [f"done {n}\n" for n in range(1, 11)],
    }
    assert len((tmp_path / "pids").read_text().split()) == 30


def test_retry_requeues_skipped_dependents_and_keeps_every_attempt(one_node, tmp_path):
    client, execution_log = one_node.client, one_node.execution_log
    line = "echo try $FARM_ATTEMPT on $FARM_CPUS; test {index} != 2 || test $FARM_ATTEMPT = 3"
    first = client.submit(shell=line, array="1-3", retries=1)
    second = client.submit(
        shell=execution_log.make_append_command("$FARM_INDEX"), array="1-3", after_each=first
    )
    assert second.wait(30).counts == {"succeeded": 2, "skipped": 1}
    assert "partner in 1:main" in one_node.run_cli("why", "2.2").stdout
    one_node.run_cli("retry", first.id, "--cpus", "2")
    assert second.wait(30).succeeded
    assert sorted(execution_log.read_lines()) == ["1", "2", "3"]
    printed = [b"".join(chunk.data for chunk in client.select("1.2").output(attempt=n)) for n in (1, 2, 3)]
    assert printed == [b"try 1 on 1\n", b"try 2 on 1\n", b"try 3 on 2\n"]


def test_prepare_and_release_surround_the_tasks_of_each_node(cluster, tmp_path):
    client, log_command = cluster.client, cluster.execution_log.make_append_command
    for name in ("good", "bad"):
        cluster.spawn_node(name, 1)
    for name in ("good", "bad"):
        cluster.wait_for_node(name)
    job = client.submit(
        shell=log_command("$FARM_NODE task") + "; until [ -e tried.bad ]; do sleep 0.01; done",
        array="1-4",
        node_prepare=log_command("$FARM_NODE prepare") + "; touch tried.$FARM_NODE; test $FARM_NODE = good",
        node_release=log_command("$FARM_NODE release") + "; until [ -e go ]; do sleep 0.01; done; exit 7",
    )
    wait_until(lambda: job.status().state == "finishing")
    (tmp_path / "go").touch()
    assert job.wait(30).succeeded
    events_by_node = {
        name: [event for node, event in cluster.execution_log.read_rows() if node == name]
        for name in cluster.nodes
    }
    assert events_by_node == {"good": ["prepare", *["task"] * 4, "release"], "bad": ["prepare", "release"]}
    assert "--node-prepare failed on bad" in "\n".join(job.why())


def test_hooks_have_a_time_limit_and_release_follows_a_cancel(one_node):
    client, execution_log = one_node.client, one_node.execution_log
    stuck = client.submit(["true"], node_prepare="sleep 600", node_release="sleep 600", hook_time="0.2s")
    assert stuck.wait(30).counts == {"skipped": 1}
    assert [(hook.kind, hook.reason) for hook in stuck.hooks()] == [
        ("prepare", "timeout"),
        ("release", "timeout"),
    ]
    assert {hook.message for hook in stuck.hooks()} == {"it ran longer than --hook-time 200ms"}
    for number, phase in enumerate(("shell", "node_prepare")):
        lines = {
            "shell": "true",
            "node_release": execution_log.make_append_command("released"),
            phase: execution_log.make_append_command("in") + "; sleep 600",
        }
        job = client.submit(**lines)
        execution_log.wait_for(2 * number + 1)
        job.cancel()
        assert job.wait(30).counts == {"cancelled": 1}
    assert execution_log.read_lines() == ["in", "released"] * 2


def test_time_limit_sends_warning_then_stop_signal_then_kill(one_node):
    log_command = one_node.execution_log.make_append_command
    traps = "".join(f"trap '{log_command(name)}' {name}; " for name in ("USR1", "TERM"))
    line = f"{traps}while :; do sleep 600 & wait; done"
    job = one_node.client.submit(shell=line, time="2s", warn_signal="USR1@1s", grace="0.7s")
    job.wait(30)
    assert [(task.reason, task.signal) for task in job.tasks()] == [("timeout", 9)]
    assert one_node.execution_log.read_lines() == ["USR1", "TERM"]


def test_no_warning_is_sent_if_time_limit_is_shorter_than_its_lead_time(one_node):
    job = one_node.client.submit(["sleep", "0.3"], time="2m", warn_signal="USR1@5m")
    assert job.wait(30).succeeded


def test_events_command_follows_across_store_restart(one_node):
    job = one_node.client.submit(["true"], array="1-3", hold=True)
    with subprocess.Popen([FARM, "events", "-f", "--json", str(job.id)], stdout=subprocess.PIPE) as follower:
        try:
            initial_states = [json.loads(follower.stdout.readline())["state"] for _ in range(4)]
            one_node.server.kill()
            one_node.server.start()
            job.release()
            events = [json.loads(line) for line in follower.stdout]
            assert follower.wait() == 0
        finally:
            follower.kill()
    assert initial_states == ["held"] * 4
    finals = [event["index"] for event in events if event["state"] == "succeeded"]
    assert sorted(finals[:-1]) == [1, 2, 3]
    assert (events[-1]["index"], events[-1]["state"]) == (None, "succeeded")


@pytest.mark.parametrize(
    ("text", "expected_parts"),
    [
        ("[steps.a]\nshell = 'true'\n[steps.b]\nshell = 'true'\nafer = 'a'", ["bad.toml", "steps.b", "afer"]),
        (
            "[steps.a]\nshell = 'true'\nafter = 'b'\n[steps.b]\nshell = 'true'\nafter = 'a'",
            ["bad.toml", "cycle"],
        ),
        ("[steps.a]\nshell = 'true'\n[steps.b]\nshell = 'true'\nafter = '77'", ["no job 77"]),
    ],
)
def test_invalid_job_file_submits_nothing(cluster, tmp_path, text, expected_parts):
    (tmp_path / "bad.toml").write_text(text)
    message = cluster.run_cli("submit", "bad.toml", check=2).stderr
    assert all(part in message for part in expected_parts), message
    assert cluster.client.select().job_ids == []
