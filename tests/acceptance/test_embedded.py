"""Test `farm up`, `down`, `url` and `node start` through the installed command."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from farm.client.client import Client
from farm.embedded import lifecycle, settings, stopping
from farm.embedded.address import ListenAddress
from farm.embedded.processes import Process
from farm.endpoint.address import StoreAddress
from farm.errors import UnconfirmedError
from tests.support.cluster import FARM
from tests.support.embedded import find_free_port, run_farm
from tests.support.simulation import SimulatedNode
from tests.support.waiting import wait_until

ROLES = ("supervisor", "store", "node")


@pytest.fixture(autouse=True)
def stop_farm_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    lifecycle.stop_farm("now")
    assert not any(get_process(role).alive for role in ROLES)


def get_process(role):
    return Process.from_pid_file(settings.get_host_home(), role)


def kill_processes(*roles):
    for role in roles:
        get_process(role).stop(signal.SIGKILL, 10)


def open_client():
    return contextlib.closing(Client(settings.get_embedded_url()))


def connect_redis(url=None):
    options = StoreAddress.parse(url or settings.get_embedded_url()).options
    return redis.Redis.from_pool(redis.ConnectionPool(**options, decode_responses=True))


def list_nodes():
    with open_client() as client:
        return [(node.state, node.slots) for node in client.nodes()]


def read_execution_log():
    return Path("execution_log").read_text().split() if Path("execution_log").exists() else []


def start_gated_task():
    """Submit a task that logs its start and end, and runs until the file `gate` exists. Return its job id."""
    line = "echo start >>execution_log; until [ -e gate ]; do sleep 0.05; done; echo end >>execution_log"
    with open_client() as client:
        job = client.submit(shell=line).id
    wait_until(read_execution_log)
    return job


def finish_job(job):
    Path("gate").touch()
    with open_client() as client:
        assert client.job(job).wait(timeout=60).succeeded
        assert client.check() == []


def test_store_is_durable_and_private():
    run_farm("up", "--no-node", umask=0)
    with connect_redis() as store:
        config = store.config_get("appendonly", "appendfsync", "maxmemory*", "port")
    assert (config["appendonly"], config["appendfsync"]) == ("yes", "always")
    assert config["maxmemory-policy"] == "noeviction"
    assert int(config["maxmemory"]) > 0
    assert config["port"] == "0"
    home = settings.get_host_home()
    paths = [home, Path(settings.get_embedded_socket()), *home.rglob("*")]
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    assert list_nodes() == []


def test_concurrent_up_commands_start_one_farm():
    calls = [subprocess.Popen([FARM, "up", "--slots=1"], stderr=subprocess.PIPE, text=True) for _ in range(3)]
    messages = [call.communicate()[1] for call in calls]
    assert [call.returncode for call in calls] == [0, 0, 0], messages
    assert sum("already" in message for message in messages) == 2
    before = [get_process(role) for role in ROLES]
    assert lifecycle.start_farm() is False
    assert [get_process(role) for role in ROLES] == before
    assert list_nodes() == [("up", 1)]


def test_changed_options_are_applied_or_refused():
    lifecycle.start_farm(slots=1)
    job = start_gated_task()
    assert lifecycle.start_farm(slots=3) is True
    assert list_nodes() == [("up", 3)]
    assert "running tasks" in run_farm("up", "--no-node", exit_code=2).stderr
    assert list_nodes() == [("up", 3)]
    finish_job(job)
    assert read_execution_log() == ["start", "end"]
    lifecycle.start_farm(node=False)
    assert lifecycle.start_farm() is False
    assert not get_process("node").alive


@pytest.mark.parametrize(
    "options", [{"listen": "6390"}, {"listen": "a b:1"}, {"listen": "a:0"}, {"slots": 2, "node": False}]
)
def test_bad_options_start_nothing(options):
    with pytest.raises(ValueError, match="--"):
        lifecycle.start_farm(**options)
    assert not lifecycle.is_up()


def test_listener_requires_persistent_password_that_is_never_logged():
    address = f"127.0.0.1:{find_free_port()}"
    lifecycle.start_farm(slots=1)
    lifecycle.start_farm(listen=address)
    url = run_farm("url").stdout.strip()
    password = settings.get_embedded_password()
    assert url.startswith(f"rediss://:{password}@{address}/0?ssl_fingerprint=")
    with connect_redis(url) as store:
        assert store.ping()
    with (
        connect_redis(url.replace(f":{password}@", "")) as anonymous,
        pytest.raises(redis.AuthenticationError),
    ):
        anonymous.ping()
    visible = [Path(f"/proc/{get_process(role).pid}/cmdline") for role in ROLES]
    for path in [*visible, *settings.get_host_home().glob("*.log")]:
        assert password.encode() not in path.read_bytes()

    lifecycle.stop_farm()
    assert lifecycle.get_public_url().startswith("unix://")
    lifecycle.start_farm(node=False, listen=address)
    with connect_redis(url) as store:
        assert store.ping()


def test_listen_address_cannot_change_while_clients_are_connected():
    first, second = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    lifecycle.start_farm(node=False, listen=first)
    url = lifecycle.get_public_url()
    with connect_redis(url) as store:
        assert store.ping()
        assert "would be disconnected" in run_farm("up", "--listen", second, exit_code=2).stderr
        assert lifecycle.get_public_url() == url
    run_farm("up", "--listen", second)
    assert second in lifecycle.get_public_url()


@pytest.mark.parametrize(
    ("new", "old", "covered"),
    [("0.0.0.0:1", "head:1", True), ("0.0.0.0:2", "head:1", False), ("0.0.0.0:1", "[::1]:1", False)],
)
def test_wildcard_address_covers_same_port_and_ip_version(new, old, covered):
    assert ListenAddress.parse(new).covers(ListenAddress.parse(old)) == covered


def test_port_in_use_is_refused_and_changes_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        assert "in use" in run_farm("up", "--no-node", "--listen", address, exit_code=2).stderr
        assert not get_process("supervisor").alive
        lifecycle.start_farm(node=False)
        assert address in run_farm("up", "--listen", address, exit_code=2).stderr
    assert lifecycle.is_up()
    assert lifecycle.get_public_url().startswith("unix://")


def test_down_refuses_while_tasks_run_and_now_requeues_them():
    lifecycle.start_farm(slots=1)
    job = start_gated_task()
    assert "--drain" in run_farm("down", exit_code=2).stderr
    assert list_nodes() == [("up", 1)]
    run_farm("down", "--now")
    assert not any(get_process(role).alive for role in ROLES)
    lifecycle.start_farm(slots=1)
    finish_job(job)
    assert read_execution_log() == ["start", "start", "end"]


def test_drain_waits_for_running_tasks_and_starts_no_more():
    lifecycle.start_farm(slots=1)
    start_gated_task()
    with open_client() as client:
        second = client.submit(shell="echo second >>execution_log").id
    with subprocess.Popen([FARM, "down", "--drain"], stderr=subprocess.DEVNULL) as drain:
        try:
            wait_until(lambda: list_nodes() == [("stopping", 1)])
            assert drain.poll() is None
        finally:
            Path("gate").touch()
    assert drain.returncode == 0
    assert read_execution_log() == ["start", "end"]
    lifecycle.start_farm()
    finish_job(second)


def test_killed_processes_restart_without_interrupting_task():
    lifecycle.start_farm(slots=1)
    job = start_gated_task()
    for role in ("store", "node"):
        dead = get_process(role)
        kill_processes(role)
        wait_until(lambda role=role, dead=dead: get_process(role) != dead and lifecycle.is_up())
    kill_processes("supervisor")
    assert lifecycle.start_farm() is True
    finish_job(job)
    assert read_execution_log() == ["start", "end"]


def test_explicitly_stopped_node_stays_stopped_until_next_up():
    lifecycle.start_farm(slots=1)
    stopped = get_process("node")
    with open_client() as client:
        client.stop_node(client.nodes()[0].name)
    # By the time the store has restarted, a wrongly restarted node would have started too.
    wait_until(lambda: not stopped.alive)
    kill_processes("store")
    wait_until(lifecycle.is_up)
    assert get_process("node") == stopped
    assert lifecycle.start_farm() is True
    assert list_nodes() == [("up", 1)]


@pytest.mark.parametrize(
    "tail",
    [b"*3\r\n$3\r\nSET\r\n$4\r\nlo", b"*1\r\n$5\r\nMULTI\r\n*3\r" + bytes(70000)],
    ids=["truncated", "zeros"],
)
def test_torn_write_does_not_prevent_next_start(tail):
    lifecycle.start_farm(node=False)
    with connect_redis() as store:
        store.set("kept", "yes\0")
    kill_processes("supervisor", "store")
    [log] = settings.get_host_home().glob("store/appendonlydir/*.incr.aof")
    log.write_bytes(log.read_bytes() + tail)
    lifecycle.start_farm()
    with connect_redis() as store:
        assert store.get("kept") == "yes\0"


def test_corruption_before_end_of_log_is_reported_and_not_modified():
    lifecycle.start_farm(node=False)
    with connect_redis() as store:
        store.set("kept", "yes")
    lifecycle.stop_farm()
    [log] = settings.get_host_home().glob("store/appendonlydir/*.incr.aof")
    damaged = b"damage" + log.read_bytes()
    log.write_bytes(damaged)
    assert "farm repair" in run_farm("up", "--no-node", exit_code=2).stderr
    assert log.read_bytes() == damaged


def test_store_lock_is_held_by_server_process():
    lifecycle.start_farm(node=False)
    kill_processes("supervisor")
    # Simulate another host with the same name: the lock is held, but no pid file names its holder.
    pid_file = settings.get_host_home() / "store.pid"
    pid_file.rename("hidden")
    try:
        assert "another server" in run_farm("up", exit_code=2).stderr
    finally:
        Path("hidden").rename(pid_file)
    assert lifecycle.is_up()


def test_hosts_that_share_home_directory_have_separate_stores(monkeypatch):
    lifecycle.start_farm(node=False)
    here = settings.get_host_home()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(os, "uname", lambda: os.uname_result(("Linux", "other", "", "", "")))
        assert settings.get_host_home() == here.with_name("other")
        assert not lifecycle.is_up()


def test_farm_inherits_no_process_state_from_caller(tmp_path, monkeypatch):
    monkeypatch.setenv("FARM_HOME", str(tmp_path / ("a long name, 100% odd " * 6)))
    Path("mine").mkdir()
    for module in ("farm", "workers", "celery"):
        for directory in (tmp_path, tmp_path / "mine"):
            (directory / f"{module}.py").write_text("raise SystemExit('the wrong module')")
    reader, writer = os.pipe()

    def alter_signals():
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGCHLD})

    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "mine"), "CELERY_BROKER_URL": "memory://"}
    command = [sys.executable, "-I", FARM, "up", "--slots=1"]
    subprocess.run(command, env=environment, pass_fds=[writer], preexec_fn=alter_signals, check=True)
    os.close(writer)
    os.set_blocking(reader, False)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b""
    proc = Path(f"/proc/{get_process('supervisor').pid}")
    status = dict(line.split(":\t", 1) for line in (proc / "status").read_text().splitlines())
    assert int(status["SigBlk"], 16) == 0
    assert not int(status["SigIgn"], 16) & 1 << signal.SIGQUIT - 1
    assert (proc / "cwd").readlink() == Path("/")
    assert b"CELERY_" not in (proc / "environ").read_bytes()
    assert os.getsid(get_process("supervisor").pid) != os.getsid(0)
    assert run_farm("run", "--", "echo", "works").stdout == "works\n"


def test_farm_stops_when_home_is_deleted():
    lifecycle.start_farm(node=False)
    started = [get_process("supervisor"), get_process("store")]
    home = settings.get_farm_home()
    # The supervisor can write its first checkpoint during the deletion, which then has to be repeated.
    wait_until(lambda: shutil.rmtree(home, ignore_errors=True) or not home.exists())
    wait_until(lambda: not any(process.alive for process in started))


def test_detached_node_registers_and_stops_with_farm():
    lifecycle.start_farm(node=False)
    start = ("node", "start", "--detach", "--name=extra", "--slots=2")
    node = Process.from_pid(int(run_farm(*start).stdout))
    assert list_nodes() == [("up", 2)]
    assert "extra" in run_farm(*start, exit_code=2).stderr
    run_farm("down")
    wait_until(lambda: not node.alive)


def test_node_of_unreachable_farm_exits_without_showing_password(tmp_path):
    environment = {**os.environ, "FARM_URL": f"unix://:secret@{tmp_path}/none"}
    for options in ([], ["--detach"]):
        assert "secret" not in run_farm("node", "start", *options, env=environment, exit_code=3).stderr


def test_environment_url_takes_precedence_over_farm_toml(tmp_path, monkeypatch):
    assert settings.get_configured_url() is None
    file = tmp_path / "config/farm/farm.toml"
    file.parent.mkdir(parents=True)
    file.write_bytes(b'\xef\xbb\xbfurl = "unix:///from/file"\r\n')
    assert settings.get_configured_url() == "unix:///from/file"
    file.write_text("url = unquoted")
    assert "farm.toml" in run_farm("status", exit_code=2).stderr
    monkeypatch.setenv("FARM_URL", "unix:///from/environment")
    assert settings.get_configured_url() == "unix:///from/environment"


def test_down_times_out_on_stuck_claim(monkeypatch):
    monkeypatch.setattr(stopping, "STOP_SECONDS", 0.3)
    run_farm("submit", "--grace", "0", "--node", "stuck", "--", "true")
    node = SimulatedNode(settings.get_embedded_url(), "stuck")
    with contextlib.closing(node.connection), open_client() as client:
        assert node.claim()
        with pytest.raises(UnconfirmedError, match="node stuck has not stopped"):
            client.stop_node("stuck", now=True)
        node.send_heartbeat()
        with pytest.raises(UnconfirmedError, match=r"job 1 is stuck there.*\nThe rest of the farm is down"):
            lifecycle.stop_farm("now")
    assert not any(get_process(role).alive for role in ROLES)


def test_backup_of_another_database_is_refused():
    run_farm("up", "--no-node")
    with Client(settings.get_embedded_url() + "?db=3") as other:
        other.submit(["true"])
        with connect_redis() as store:
            store.flushdb()
        other.backup("three.rdb")
    run_farm("down")
    assert "database 3" in run_farm("restore", "three.rdb", exit_code=2).stderr
