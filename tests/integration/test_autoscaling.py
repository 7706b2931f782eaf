"""`farm autoscale`, with real servers and nodes, and with mock batch schedulers."""

import json
import os
import subprocess
import time
from contextlib import closing

import pytest

from farm.protocol.pools import ListPools, SetPoolMode
from farm.server.autoscaling import reconciler
from farm.server.autoscaling.batch import BatchProvider
from farm.server.autoscaling.scaling import scale_pools
from farm.server.context import ServerContext
from farm.store import leadership
from tests.support.cluster import FARM
from tests.support.farm_server import run_farm_server
from tests.support.mock_scheduler import MockScheduler
from tests.support.monitor import Monitor
from tests.support.waiting import wait_until


def run_farm(*arguments):
    return subprocess.run([FARM, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def add_pool(provider, *options):
    run_farm("autoscale", "add", "p", "--provider", provider, "--max-nodes", "2", "--slots", "2", *options)


def get_pool(client):
    return next(iter(client.transport.send(ListPools())), None)


@pytest.fixture
def run_pass(cluster, client, monkeypatch):
    """A function that runs the leader's periodic job once, in this process and without its delays."""
    monkeypatch.setattr(BatchProvider, "poll_intervals", (0, 0))
    monkeypatch.setattr(reconciler, "_SURPLUS_TIMEOUT", 0)
    monkeypatch.setattr(reconciler, "_INITIAL_BACKOFF", 0.2)
    context = ServerContext(client.url, None, client.transport.connection, client.url)

    def run():
        assert leadership.run_tick(context.connection, context.instance).is_leader
        context.leader_until = time.monotonic() + 60
        scale_pools(context)
        return get_pool(client)

    return run


@pytest.fixture
def install_scheduler(client, tmp_path, monkeypatch):
    def install(provider):
        scheduler = MockScheduler(tmp_path / "scheduler")
        scheduler.install_commands(provider)
        monkeypatch.setenv("PATH", f"{scheduler.directory}:{os.environ['PATH']}")
        return scheduler

    return install


def test_nodes_start_and_stop_exactly_once_despite_a_server_crash(cluster, client, tmp_path):
    start = "echo $FARM_NODE_NAME >> started; until [ -e go ]; do sleep 0.05; done; $FARM_NODE_COMMAND"
    add_pool("command", "--idle-exit", "1s", "--start", start, "--stop", "echo $FARM_NODE_NAME >> stopped")
    started, stopped = tmp_path / "started", tmp_path / "stopped"
    job = client.submit(["echo", "task {index}"], array="1-20")
    with run_farm_server(client.url) as server:
        wait_until(lambda: started.exists() and len(started.read_text().split()) == 2)
        server.kill()
    cluster.server.redis.delete("farm:leader")
    assert "0 running and 2 pending" in "\n".join(job.why())
    with run_farm_server(client.url):
        (tmp_path / "go").touch()
        job.wait(timeout=60)
        wait_until(lambda: not get_pool(client).allocations and not client.nodes(), "zero nodes", 60)
    assert len(started.read_text().split()) == 2
    assert sorted(stopped.read_text().split()) == sorted(started.read_text().split())
    assert get_pool(client).last_error is None


def test_a_failing_start_line_backs_off_and_resumes(client, run_pass, tmp_path):
    add_pool("command", "--start", '[ -e go ] || { echo "no $FARM_URL" >&2; exit 7; }; $FARM_NODE_COMMAND &')
    job = client.submit(["true"])
    error = wait_until(lambda: run_pass().last_error)
    assert "--start exited with code 7: no $FARM_URL" in error
    assert error in "\n".join(job.why())
    assert json.loads(run_farm("autoscale", "list", "--json"))["last_error"] == error
    (tmp_path / "go").touch()
    wait_until(lambda: run_pass() and job.status().state == "succeeded", "the job to succeed", 60)
    client.transport.send(SetPoolMode("p", "removing"))
    wait_until(lambda: run_pass() is None, "the pool's deletion", 60)
    assert client.nodes() == []


def test_a_surplus_start_line_is_terminated(client, run_pass, tmp_path):
    add_pool("command", "--start", "exec sleep 1000", "--stop", "touch stopped")
    job = client.submit(["true"])
    assert run_pass().pending == 1
    job.cancel()
    wait_until(lambda: not run_pass().allocations)
    assert (tmp_path / "stopped").exists() and get_pool(client).last_error is None


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ("slurm", ["--cpus-per-task=2", "--time=01:00:00"]),
        ("gridengine", ["smp", "h_rt=01:00:00"]),
        ("pbs", ["nodes=1:ppn=2", "walltime=01:00:00"]),
    ],
)
def test_batch_jobs_follow_the_demand(client, run_pass, install_scheduler, provider, expected):
    scheduler = install_scheduler(provider)
    add_pool(provider, "--time", "1h", "--", "-q", "short queue")
    first, second = client.submit(["true"], array="1-2"), client.submit(["true"], array="1-9")
    run_pass()
    assert [allocation.job_id for allocation in run_pass().allocations] == ["100", "101"]
    for job in scheduler.read_jobs().values():
        assert {*expected, "short queue"} <= set(job["arguments"])
        assert client.url not in json.dumps(job)
    second.cancel()
    run_pass()
    assert list(scheduler.read_active_jobs()) == ["100"]
    client.transport.send(SetPoolMode("p", "paused"))
    run_pass()
    assert run_pass().allocations == [] and scheduler.read_active_jobs() == {}
    assert "it is paused" in "\n".join(first.why())
    assert len(scheduler.read_jobs()) == 2 and not (scheduler.directory / "7.ended").exists()


def test_the_job_script_runs_a_node_and_shims_are_skipped(
    client, run_pass, install_scheduler, tmp_path, monkeypatch
):
    scheduler = install_scheduler("slurm")
    run_farm("shims", "shims")
    monkeypatch.setenv("PATH", f"{tmp_path / 'shims'}:{os.environ['PATH']}")
    add_pool("slurm", "--idle-exit", "1s", "--group", "fast", "--mem", "1G", "--resource", "licence=2")
    job = client.submit(["true"], group="fast", mem="1G", resource={"licence": 2})
    run_pass()
    scheduler.run_job("100")
    assert job.status().state == "succeeded"
    pool = wait_until(lambda: (pool := run_pass()) and not pool.allocations and pool)
    assert pool.last_error is None and client.nodes() == []
    assert list((tmp_path / "home").glob("*/pools/p/*.url")) == []


def test_a_job_submitted_just_before_a_crash_is_adopted(client, run_pass, install_scheduler, monkeypatch):
    scheduler = install_scheduler("slurm")
    add_pool("slurm")
    client.submit(["true"])
    submit_job = BatchProvider.submit_job

    def submit_and_crash(provider, allocation):
        submit_job(provider, allocation)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BatchProvider, "submit_job", submit_and_crash)
        run_pass()
    assert [(each.state, each.job_id) for each in run_pass().allocations] == [("pending", "100")]
    assert list(scheduler.read_jobs()) == ["100"]


def test_failed_submissions_leak_no_job_and_resume(client, run_pass, install_scheduler):
    scheduler = install_scheduler("slurm")
    add_pool("slurm", "--min-nodes", "1")
    (scheduler.directory / "fail").touch()
    assert run_pass().last_error == "sbatch exited with code 1: error: invalid partition specified"
    (scheduler.directory / "fail").rename(scheduler.directory / "fail_after_submit")
    wait_until(lambda: run_pass().allocations)
    assert list(scheduler.read_active_jobs()) == ["101"]
    assert "--idle-exit" not in scheduler.read_jobs()["101"]["script"]
    scheduler.end_job("101")
    assert "ended before its node registered" in run_pass().last_error


def test_the_monitor_shows_the_last_error_as_text(client, run_pass, tmp_path):
    add_pool("command", "--start", "echo '<b>no capacity' >&2; exit 1")
    client.submit(["true"])
    wait_until(lambda: run_pass().last_error)
    with closing(Monitor(tmp_path / "monitor.log")) as monitor:
        page = monitor.get_page("/nodes")
    assert "Pool p" in page and "&lt;b&gt;no capacity" in page
