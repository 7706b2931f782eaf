"""Stores and backups of format 1 are migrated whole, and their work finishes."""

import dataclasses
import json
import os
import random
import signal
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import redis

import farm
from farm.embedded import lifecycle
from farm.store.connection import StoreConnection
from farm.store.migrations import base
from farm.store.migrations.runner import Migrator
from farm.store.packing import pack, unpack
from farm.store.scripts import build_library
from tests.support.embedded import run_farm
from tests.support.manual import ROOT
from tests.support.server import RedisServer
from tests.support.waiting import wait_until

ARCHIVE = Path(__file__).parents[1] / "fixtures/format-1-home.tar.xz"
NODE = "workstation"
UNFINISHED_JOBS = ("held", "waiting", "after-all", "partly-held", "running", "queued")


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The extracted fixture, whose FARM_HOME belongs to this host and is the test's."""
    with tarfile.open(ARCHIVE) as file:
        file.extractall(tmp_path, filter="data")
    (tmp_path / "home" / NODE).rename(tmp_path / "home" / os.uname().nodename).chmod(0o700)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("FARM_URL", raising=False)
    yield tmp_path
    lifecycle.stop_farm("now")


@contextmanager
def serve_backup(archive):
    """Yield a Redis that has loaded the fixture's backup, in which a node is running a task."""
    server = RedisServer(
        *("--appendonly", "no", "--repl-diskless-sync-delay", "0"),
        *("--dir", str(archive), "--dbfilename", "backup.rdb"),
    )
    with closing(server):
        yield server


@pytest.fixture
def old_server(archive, monkeypatch):
    """As `serve_backup`, with a short wait before the backup's node counts as dead."""
    monkeypatch.setattr("farm.store.migrations.old_nodes._SILENCE_SECONDS", 0)
    with serve_backup(archive) as server:
        yield server


def migrate_store(server, backup_directory=None):
    with closing(StoreConnection(server.url)) as connection:
        return Migrator(connection, backup_directory, False, print).migrate_store()


def list_libraries(server):
    with redis.Redis.from_url(server.url, protocol=2) as connection:
        return {fields[1].decode(): fields[-1] for fields in connection.function_list(withcode=True)}


class OldClient:
    """Calls the Lua library that format 1 left in the store, as a connected client or node would."""

    def __init__(self, server):
        self.redis = server.redis
        ((self.library, self.source),) = list_libraries(server).items()
        self.identity = unpack(self.redis.hget("farm:meta", "farm"))["identity"]
        self.instance = unpack(self.redis.hget("farm:nodes", NODE))["instance"]

    def call_script(self, name, /, **request):
        self.redis.function_load(self.source, replace=True)
        return unpack(self.redis.fcall(f"{self.library}_{name}", 0, pack(request), self.identity))

    @contextmanager
    def send_heartbeats(self):
        """Yield the list of the node's states, as the replies to its heartbeats report them."""
        stopped, states = threading.Event(), []

        def run_node():
            while not stopped.wait(0.05):
                states.append(self.call_script("heartbeat", node=NODE, instance=self.instance)["state"])
                if states[-1] == "stopping":
                    self.call_script("steer_node", name=NODE, action="leave")
                    return

        with ThreadPoolExecutor() as pool:
            future = pool.submit(run_node)
            try:
                wait_until(lambda: states)
                yield states
            finally:
                stopped.set()
        future.result()


def dump_store(server):
    """Return the content of every key that does not expire."""
    commands = {
        b"hash": ("HGETALL",),
        b"list": ("LRANGE", 0, -1),
        b"set": ("SMEMBERS",),
        b"zset": ("ZRANGE", 0, -1, "WITHSCORES"),
        b"stream": ("XRANGE", "-", "+"),
        b"string": ("GET",),
    }
    content = {}
    for key in server.redis.scan_iter(count=1000):
        if server.redis.ttl(key) == -1:
            command, *arguments = commands[server.redis.type(key)]
            content[key] = server.redis.execute_command(command, key, *arguments)
    return content


def assert_contains(actual, expected):
    """Compare as JSON. Records may have gained fields since `expected` was written."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_contains(actual[name], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


def to_json(records):
    return json.loads(json.dumps(list(map(dataclasses.asdict, records)), default=str))


def read_output(job):
    return b"".join(chunk.data for chunk in job.output())


def finish_work(client):
    """Start the fixture's node, and check that history, logs and unfinished jobs are all usable."""
    assert client.check() == []
    run_farm("node", "start", "--name", NODE, "--slots", "2", "--detach")
    assert [row["square"] for row in client.job("reused").results()] == [1, 4, 9, 16]
    assert read_output(client.job("reused")).count(b"out ") == 4
    assert read_output(client.job("latin1")) == b"caf\xe9\n"
    client.select("held", "partly-held").release()
    assert client.select(*UNFINISHED_JOBS).wait(timeout=60).succeeded
    assert read_output(client.job("waiting")) == b"1\n2\n3\n"
    assert client.job("later").status().state == "waiting"
    client.job("failed").retry()
    client.job("failed").wait(timeout=60)
    assert len(next(client.job("failed").tasks()).attempts) == 4
    assert client.check() == []


def test_farm_up_migrates_home_and_work_finishes(archive):
    assert "backed up the store" in run_farm("up", "--no-node").stderr
    (backup,) = archive.glob("home/*/backups/format-1-*.rdb")
    assert backup.stat().st_mode & 0o777 == 0o600
    # This field of LogLocation, which the manual never showed, has been renamed.
    expected = json.loads((archive / "expected.json").read_text().replace('"shepherd":', '"runner":'))
    with farm.Client(owner="ada") as client:
        assert_contains(to_json(client.select().jobs()), expected["jobs"])
        for name, tasks in expected["tasks"].items():
            assert_contains(to_json(client.job(name).tasks()), tasks)
        migrated_config = client.config()
        run_farm("config", "apply", archive / "config.toml")
        assert client.config() == migrated_config and migrated_config.lease == 90
        with pytest.raises(farm.RefusedError, match="belongs to job 20"):
            client.submit(["false"], key="once")
        finish_work(client)
        assert client.submit(["true"]).id == 21
    assert "backed up" not in run_farm("migrate").stderr


def test_submission_migrates_restored_backup_and_work_finishes(archive, monkeypatch):
    monkeypatch.setattr("farm.store.migrations.old_nodes._SILENCE_SECONDS", 0)
    run_farm("restore", archive / "backup.rdb")
    with farm.Client(owner="ada") as client:
        assert client.submit(["true"]).wait(timeout=60).succeeded
        # The restarted node recovers the claim that it held when the backup was taken.
        finish_work(client)
        assert [each.reason for each in next(client.job("running").tasks()).attempts] == ["lost", None]


def test_migration_refuses_while_old_node_runs_tasks_unless_it_may_drain(archive, monkeypatch):
    with serve_backup(archive) as server, OldClient(server).send_heartbeats() as states:
        monkeypatch.setenv("FARM_URL", server.url)
        assert "farm migrate" in run_farm("status", exit_code=2).stderr
        assert "farm migrate --drain" in run_farm("migrate", exit_code=2).stderr
        assert server.redis.hget("farm:meta", "format") == b"1" and set(states) == {"up"}
        run_farm("migrate", "--drain", "--backup-directory", archive / "backups")
        assert states[-1] == "stopping" and len(list(archive.glob("backups/*.rdb"))) == 1
        with farm.Client() as client:
            assert client.check() == []


def test_failed_backup_leaves_store_unchanged(old_server, archive):
    before = dump_store(old_server)
    with pytest.raises(farm.RefusedError, match="--backup-directory"):
        migrate_store(old_server, archive / "config.toml")
    assert dump_store(old_server) == before


def test_migration_fences_old_clients_and_deletes_their_library(old_server):
    old_client = OldClient(old_server)

    def assert_fenced():
        assert old_client.call_script("hello", settings_if_new={}, identity="new")["format"] > 1
        with pytest.raises(redis.ResponseError, match="STRANGER"):
            old_client.call_script("heartbeat", node=NODE, instance=old_client.instance)

    with closing(StoreConnection(old_server.url)) as connection:
        Migrator(connection, None, False, print).fence_store()
        assert_fenced()
        with pytest.raises(farm.RefusedError, match="farm migrate"):
            connection.open()
    assert migrate_store(old_server)
    assert list(list_libraries(old_server)) == [build_library(0).name]
    assert_fenced()


def spawn_migration(server, command_index, signal_number):
    """Migrate in a child that sends itself a signal before its Redis command number `command_index`."""
    script = ROOT / "tests/support/interrupted_migration.py"
    command = [sys.executable, "-P", script, server.url, str(command_index), str(int(signal_number))]
    return os.posix_spawn(sys.executable, command, os.environ)


@pytest.fixture
def expected_dump(old_server, monkeypatch):
    """The result of an uninterrupted migration. Later ones use tiny batches, for many interruption points."""
    migrate_store(old_server)
    monkeypatch.setattr(base, "_BATCH_COMMANDS", 3)
    monkeypatch.setattr(base, "_READ_COUNT", 7)
    return dump_store(old_server)


def test_killed_migration_resumes_with_same_result(archive, expected_dump):
    generator = random.Random(2)
    for first_index in [*range(4, 14), *generator.sample(range(14, 150), 8)]:
        with serve_backup(archive) as server:
            pid = spawn_migration(server, first_index, signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
            pid = spawn_migration(server, generator.randrange(250), signal.SIGKILL)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (0, -signal.SIGKILL)
            migrate_store(server)
            assert dump_store(server) == expected_dump


def test_suspended_migration_does_not_overwrite_later_changes(archive, expected_dump):
    for command_index in [*range(4, 12), *random.Random(3).sample(range(12, 150), 6)]:
        with serve_backup(archive) as server, farm.Client(server.url, owner="ada") as client:
            pid = spawn_migration(server, command_index, signal.SIGSTOP)
            try:
                assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
                migrate_store(server)
                client.select("queued", "waiting", "later").cancel()
                before = dump_store(server)
            finally:
                os.kill(pid, signal.SIGCONT)
            assert os.waitpid(pid, 0)[1] == 0
            assert dump_store(server) == before and client.check() == []


def test_concurrent_migrations_have_same_result(archive, expected_dump):
    with serve_backup(archive) as server, ThreadPoolExecutor() as pool:
        assert any(list(pool.map(migrate_store, [server] * 4, [archive / "backups"] * 4)))
        assert dump_store(server) == expected_dump and list(archive.glob("backups/*.rdb"))


def test_pending_operation_and_work_list_are_migrated(old_server):
    old_client = OldClient(old_server)
    # This many ranges exceed one script's budget, so the operation is left on the work list.
    part = {"step": "20:1", "last": True, "ranges": [*[0, 1] * 9000, 1, 200]}
    old_client.call_script("operate", id="a", first=0, parts=[part], operation={"action": "hold"})
    assert old_server.redis.llen("farm:work")
    migrate_store(old_server)
    with (
        farm.Client(old_server.url, owner="ada") as client,
        closing(StoreConnection(old_server.url)) as store,
    ):
        assert client.check() == []
        store.drain_work_list({"backlog": True})
        assert client.job("queued").status().counts == {"held": 200, "queued": 100}
        assert client.check() == []
