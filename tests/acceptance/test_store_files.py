"""The store's files: damage, `farm repair`, backups from a newer server, and what `farm purge` leaves."""

import os
import shutil
import signal
from functools import partial

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import farm
from farm.embedded import lifecycle, settings
from farm.embedded.aof import MANIFEST_NAME, AppendOnlyFiles
from farm.embedded.processes import Process
from tests.support.embedded import connect_redis, run_farm
from tests.support.server import RedisServer
from tests.support.waiting import wait_until

BASE, INCREMENTAL = "appendonly.aof.2.base.rdb", "appendonly.aof.2.incr.aof"
CHECKPOINT = "../../store-checkpoint.json"
VALUE_COUNT, VALUE = 20, "x" * 20_000


@pytest.fixture(autouse=True)
def stop_farm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    lifecycle.stop_farm("now")


def open_files():
    return AppendOnlyFiles(settings.get_host_home())


def submit_job(name):
    with farm.Client(settings.get_embedded_url()) as client:
        client.submit(["true"], name=name)


def list_job_names():
    with farm.Client(settings.get_embedded_url()) as client:
        assert client.check() == []
        return sorted(status.name for status in client.select("*").jobs())


@pytest.fixture(scope="module")
def template_home(tmp_path_factory):
    """A stopped store with the job `first` in its base file and the job `second` at the end of its log."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARM_HOME", str(tmp_path_factory.mktemp("template")))
        lifecycle.start_farm(node=False)
        try:
            submit_job("first")
            with connect_redis() as server:
                server.bgrewriteaof()
                wait_until(lambda: open_files().list_files()[0].startswith("appendonly.aof.2."))
                for index in range(VALUE_COUNT):
                    server.pipeline().rpush("values", VALUE).set("count", index + 1).execute()
            submit_job("second")
        finally:
            lifecycle.stop_farm("now")
        return settings.get_host_home()


def copy_store(template_home):
    shutil.rmtree(settings.get_host_home())
    shutil.copytree(template_home, settings.get_farm_home() / template_home.name)
    return open_files().directory


def delete_files(*names):
    return lambda directory: [(directory / name).unlink() for name in names]


def edit_file(name, transform):
    return lambda directory: (directory / name).write_bytes(transform((directory / name).read_bytes()))


def flip_byte(data, offset=None):
    offset = len(data) // 2 if offset is None else offset
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*")}


ALL_JOBS, FIRST_JOB = ["first", "second"], ["first"]
RECOVERABLE = {
    "manifest_missing": (delete_files(MANIFEST_NAME), ALL_JOBS),
    "manifest_and_checkpoint_missing": (delete_files(MANIFEST_NAME, CHECKPOINT), ALL_JOBS),
    "manifest_zeroed": (edit_file(MANIFEST_NAME, lambda data: bytes(len(data))), ALL_JOBS),
    "manifest_truncated": (edit_file(MANIFEST_NAME, lambda data: data.splitlines(True)[0]), ALL_JOBS),
    "log_missing": (delete_files(INCREMENTAL), FIRST_JOB),
    "log_empty": (edit_file(INCREMENTAL, lambda data: b""), FIRST_JOB),
    "log_zeroed": (edit_file(INCREMENTAL, lambda data: bytes(len(data))), FIRST_JOB),
    "log_truncated": (edit_file(INCREMENTAL, lambda data: data[: len(data) // 2]), FIRST_JOB),
    "log_value_changed": (edit_file(INCREMENTAL, flip_byte), FIRST_JOB),
    "log_invalid_tail": (edit_file(INCREMENTAL, lambda data: data + b"invalid\r\n"), ALL_JOBS),
    "log_unknown_command": (edit_file(INCREMENTAL, lambda data: data + b"*1\r\n$3\r\nSFT\r\n"), ALL_JOBS),
}
UNRECOVERABLE = {
    "directory_missing": shutil.rmtree,
    "store_missing": lambda directory: shutil.rmtree(directory.parent),
    "base_missing": delete_files(BASE),
    "base_empty": edit_file(BASE, lambda data: b""),
    "base_changed": edit_file(BASE, flip_byte),
}


@pytest.mark.parametrize(("damage", "expected_jobs"), RECOVERABLE.values(), ids=list(RECOVERABLE))
def test_damaged_store_is_refused_and_repaired(template_home, damage, expected_jobs):
    directory = copy_store(template_home)
    damage(directory)
    damaged_files = read_files(directory)
    with pytest.raises(farm.RefusedError, match="`farm repair`"):
        lifecycle.start_farm(node=False)
    repair = lifecycle.repair_store()
    assert read_files(repair.previous_directory) == damaged_files
    assert expected_jobs == ALL_JOBS or not repair.complete
    lifecycle.start_farm(node=False)
    assert list_job_names() == expected_jobs


@pytest.mark.parametrize("damage", UNRECOVERABLE.values(), ids=list(UNRECOVERABLE))
def test_unrecoverable_store_starts_empty_only_on_request(template_home, damage):
    damage(copy_store(template_home))
    with pytest.raises(farm.RefusedError, match="`farm repair`"):
        lifecycle.start_farm(node=False)
    with pytest.raises(farm.RefusedError, match="`farm repair --empty`"):
        lifecycle.repair_store()
    lifecycle.repair_store(empty=True)
    lifecycle.start_farm(node=False)
    submit_job("new")
    lifecycle.stop_farm()
    lifecycle.start_farm(node=False)
    assert list_job_names() == ["new"]


@hypothesis_settings(max_examples=6)
@given(fraction=st.floats(0, 0.99), truncate=st.booleans())
def test_repair_keeps_a_prefix_of_complete_transactions(template_home, fraction, truncate):
    path = copy_store(template_home) / INCREMENTAL
    data = path.read_bytes()
    offset = int(len(data) * fraction)
    path.write_bytes(data[:offset] if truncate else flip_byte(data, offset))
    assert not lifecycle.repair_store().complete
    lifecycle.start_farm(node=False)
    with connect_redis() as server:
        count, values = int(server.get("count") or 0), server.lrange("values", 0, -1)
    lifecycle.stop_farm()
    assert values == [VALUE] * count
    assert count >= min(VALUE_COUNT, offset // len(VALUE)) - 5


def test_store_without_checkpoint_opens_and_needs_no_repair(template_home):
    delete_files(CHECKPOINT)(copy_store(template_home))
    assert "no damage" in run_farm("repair").stderr
    lifecycle.start_farm(node=False)
    assert list_job_names() == ALL_JOBS
    assert "farm down" in run_farm("repair", exit_code=2).stderr


@pytest.mark.parametrize("name", ["password", "plan.json"])
def test_zeroed_settings_file_is_named(name):
    path = settings.get_host_home() / name
    path.write_bytes(bytes(48))
    assert str(path) in run_farm("up", exit_code=2).stderr
    path.unlink()


def test_initial_base_file_is_not_needed_for_repair():
    lifecycle.start_farm(node=False)
    submit_job("first")
    lifecycle.stop_farm()
    delete_files("appendonly.aof.1.base.rdb")(open_files().directory)
    assert "`farm repair`" in run_farm("up", exit_code=2).stderr
    assert "without loss" in run_farm("repair").stderr
    lifecycle.start_farm(node=False)
    assert list_job_names() == FIRST_JOB


def test_supervisor_does_not_restart_a_crashed_store_with_an_emptied_log():
    lifecycle.start_farm(node=False)
    submit_job("first")
    files, name = open_files(), "appendonly.aof.1.incr.aof"
    wait_until(lambda: files.read_checkpoint().get(name, [0])[0])
    os.truncate(files.directory / name, 0)
    Process.from_pid_file(settings.get_host_home(), "store").stop(signal.SIGKILL, 10)
    wait_until(lambda: "is damaged" in (settings.get_host_home() / "supervisor.log").read_text())
    with pytest.raises(farm.RefusedError, match="`farm repair`"):
        lifecycle.start_farm()
    assert not lifecycle.is_up()


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (b"REDIS0099\xfa\x09redis-ver\x0631.4.1", "needs Redis 31.4 or later"),
        (b"VALKEY999\xfa\x0avalkey-ver\x0631.4.1", "needs Valkey 31.4 or later"),
    ],
)
def test_backup_from_a_newer_server_names_the_required_version(tmp_path, header, expected):
    (tmp_path / "new.rdb").write_bytes(header + b"\xff" + bytes(8))
    with pytest.raises(farm.RefusedError, match=expected):
        lifecycle.restore_backup("new.rdb")


def find_files_with(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_purge_removes_the_environment_from_every_persistence_file(monkeypatch):
    secret = os.urandom(16).hex()
    monkeypatch.setenv("TOKEN", secret)
    server = RedisServer("--rdbcompression", "no", "--save", "3600 1")
    find_copies = partial(find_files_with, server.directory, secret)
    try:
        with farm.Client(server.url) as client:
            client.submit(["true"]).cancel()
            server.redis.save()
            assert len(find_copies()) == 2
            # This rewrite forks before the purge, so its output still has the environment.
            server.redis.config_set("rdb-key-save-delay", 30_000)
            server.redis.bgrewriteaof()
            server.redis.config_set("rdb-key-save-delay", 0)
            assert client.purge(1).jobs == [1]
        assert find_copies() == []
    finally:
        server.close()


def test_purge_reports_a_denied_rewrite(server, client, capsys):
    client.submit(["true"]).cancel()
    server.redis.execute_command("ACL", "SETUSER", "default", "-bgrewriteaof")
    assert client.purge(1).jobs == [1]
    assert "purged data remains" in capsys.readouterr().err
