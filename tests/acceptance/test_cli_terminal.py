"""What happens on a terminal, and when signals come."""

import json
import signal
import subprocess
from contextlib import ExitStack

import pytest

import farm
from tests.support.cluster import FARM, is_alive
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until


@pytest.fixture
def terminal(cluster):
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(Terminal(arguments))


def test_run_draws_progress_and_ctrl_c_cancels(one_node, terminal):
    line = "until test -e go; do sleep 0.02; done; test {index} = 1 || { %s; exec sleep 100; }; echo first"
    screen = terminal(
        "run", "--array", "1-4", "--shell", line % one_node.execution_log.make_append_command("$$")
    )
    screen.expect("0/4")
    (one_node.directory / "go").touch()
    screen.expect("\r\x1b[Kfirst\r\n")
    screen.expect(" left")
    pids = [int(pid) for [pid] in one_node.execution_log.wait_for(2)]
    screen.press_ctrl_c()
    assert screen.process.wait(30) == 130
    assert one_node.client.job(1).status().counts == {"succeeded": 1, "cancelled": 3}
    assert not any(map(is_alive, pids))


def test_a_hang_up_detaches(one_node, terminal):
    screen = terminal("run", "--shell", "until test -e go; do sleep 0.02; done")
    screen.expect("1 running")
    screen.hang_up()
    assert screen.process.wait(30) == 128 + signal.SIGHUP
    (one_node.directory / "go").touch()
    assert one_node.client.job(1).wait(30).succeeded


def test_term_cancels_a_run(cluster):
    with subprocess.Popen([FARM, "run", "--", "true"], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: cluster.client.select().job_ids, "the job")
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert cluster.client.job(1).status().state == "cancelled"


def test_watch_follows_new_jobs_until_ctrl_c(cluster, terminal):
    farm.Executor().shutdown()
    screen = terminal("status", "--watch")
    screen.expect("No nodes")
    screen.expect("100%")
    cluster.client.submit(["true"], array="1-5", name="[bold]new")
    screen.expect("[bold]new")
    screen.expect("5 queued")
    screen.press_ctrl_c()
    assert screen.process.wait(30) == 0


def test_watch_into_a_pipe_writes_changes_until_the_job_ends(cluster):
    job = cluster.client.submit(["true"])
    with subprocess.Popen([FARM, "status", "1", "--watch", "--json"], stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["state"] == "queued"
        job.cancel()
        assert [json.loads(line)["state"] for line in process.stdout] == ["cancelled"]
    assert process.returncode == 0
