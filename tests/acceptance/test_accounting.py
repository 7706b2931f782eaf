"""`farm usage`, `purge`, `backup` and `restore`, and stores of this and other formats."""

import json
import os
import shutil
import stat
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import farm
from farm.client import archive
from farm.embedded import lifecycle
from farm.store.formats import FORMAT
from tests.support.cluster import FARM
from tests.support.waiting import wait_until

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1.rdb"


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_usage_is_the_sum_of_the_records(one_node):
    client = one_node.client
    with farm.Client(owner="ada") as ada:
        array_job = ada.submit(
            shell="exit $(({index} % 2))", array="1-4", cpus=2, retries=1, node_prepare="true"
        )
        array_job.wait(timeout=60)
    client.submit(["true"]).wait(timeout=60)
    attempts = [attempt for task in array_job.tasks() for attempt in task.attempts] + array_job.hooks()

    by_owner = {row["owner"]: row for row in parse_json_lines(one_node.run_cli("usage", "--json").stdout)}
    total = by_owner["ada"]
    assert (total["attempts"], total["succeeded"], total["failed"], total["unmeasured"]) == (7, 3, 4, 0)
    assert total["cpu_seconds"] == pytest.approx(sum(each.cpu_seconds for each in attempts))
    assert total["slot_seconds"] == pytest.approx(sum(each.cpus * each.seconds for each in attempts))
    assert by_owner[client.owner]["attempts"] == 1
    assert [(row.key, row.attempts) for row in client.usage("node", since="1h")] == [("n1", 8)]
    assert [row.key for row in client.usage("job")] == [1, 2]
    assert client.usage(until="1h") == client.usage(since="2100-01-01") == []
    assert "grouping" in one_node.run_cli("usage", "--by", "colour", check=2).stderr


def test_unmeasured_usage_is_none(client, simulate):
    client.submit(["true"])
    simulate().claim()
    (row,) = client.usage()
    assert (row.attempts, row.unmeasured, row.seconds, row.cpu_seconds) == (1, 1, None, None)


def test_purge_exports_and_deletes_records_and_logs_but_keeps_user_files(one_node):
    client, logs = one_node.client, one_node.directory / "nodes/nodes/n1/logs"
    line = """echo out; echo err >&2; echo '{"n": 1}' > $FARM_RESULT"""
    old, kept = (
        client.submit(shell=line, array="1-3", stdout="mine", env={"K": "secret-value"}) for _ in range(2)
    )
    client.select().wait(timeout=60)
    assert one_node.run_cli("purge", old, "--dry-run").stdout == "Would purge 1 job with 3 tasks.\n"
    assert one_node.run_cli("purge", "--older-than", "1h").stdout == "No job to purge.\n"
    one_node.run_cli("purge", old, "--older-than", "0s", "--export", "old.jsonl")

    job, *tasks = parse_json_lines(Path("old.jsonl").read_text())
    assert (job["record"], job["job"], job["commands"]["main"]["shell"]) == ("job", old.id, line)
    assert [(task["index"], task["attempts"][0]["node"], task["result"]) for task in tasks] == [
        (index, "n1", '{"n": 1}\n') for index in (1, 2, 3)
    ]
    assert "secret-value" not in Path("old.jsonl").read_text()
    wait_until(lambda: [path.name for path in logs.glob("*/*")] == [str(kept.id)], "the logs to be deleted")
    assert client.select().job_ids == [kept.id] and Path("mine").read_text() == "out\n" * 6


def test_purging_everything_leaves_no_key_of_a_job(client, server, simulate):
    node = simulate()
    upstream = client.submit(["true"], grid={"a": [1, 2], "b": [1, 2]}, retries=1, node_release="true")
    client.submit(["true"], grid={"a": [1, 2]}, after_each=upstream, key="k")
    client.submit(["true"], after_any=upstream)
    node.run_all(lambda claim, ordinal: "exit" if ordinal == 3 else "succeeded")
    assert client.purge("*").jobs == [1, 2, 3]
    global_keys = """meta nodes owners node_heartbeats available_nodes events job_completions
        pending_dispatches celery submit_token last_request_serial audit purged_usage"""
    assert {key.decode().split(":")[1] for key in server.redis.keys("*")} <= set(global_keys.split())


@pytest.mark.parametrize("option", ["after", "after_each"])
def test_purge_keeps_live_jobs_and_their_dependencies(client, simulate, option):
    node, upstream = simulate(), client.submit(["true"], array="1-2")
    node.run_all()
    downstream = client.submit(["true"], array="1-2", hold=True, **{option: upstream})
    done = client.purge("*")
    assert (done.jobs, done.live, done.needed) == ([], [downstream.id], [upstream.id])
    downstream.release()
    node.run_all(lambda *_: "exit")
    assert client.purge(upstream).jobs == [upstream.id]
    downstream.retry()
    node.run_all()
    assert downstream.status().state == "succeeded"


def test_usage_by_node_and_by_time_of_day(cluster, simulate):
    client = cluster.client
    client.submit(["true"], retries=1)
    simulate("n1").claim().commit("exit")
    simulate("n2").claim().commit("succeeded")
    for node, failed in (("n1", 1), ("n2", 0)):
        [row] = parse_json_lines(
            cluster.run_cli("usage", "1", "--ran-on", node, "--by", "node", "--json").stdout
        )
        assert (row["node"], row["attempts"], row["failed"]) == (node, 1, failed)
    before, later = (f"{datetime.now(UTC) + timedelta(hours=hours):%H:%M}Z" for hours in (-1, 1))
    assert [row.attempts for row in client.usage(since=before)] == [2]
    assert [row.attempts for row in client.usage(since=before, until=later)] == [2]
    assert client.usage(until=before) == []
    with pytest.raises(farm.InputError, match="a time of day or an age"):
        client.usage(since="09:00:00")


def test_concurrent_export_does_not_overwrite_the_first(tmp_path):
    def yield_after_competing_export():
        archive.write_new_file(tmp_path / "same", [b"first"])
        yield b"second"

    with pytest.raises(farm.RefusedError, match="same exists"):
        archive.write_new_file(tmp_path / "same", yield_after_competing_export())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_purge_requires_a_selection_and_a_complete_export(client, simulate, monkeypatch):
    node, job = simulate(), client.submit(["true"], array="1-2")
    node.run_all(lambda *_: "exit")
    Path("existing").write_text("earlier")
    for selectors, export, error, expected_message in [
        ((), None, farm.InputError, "older"),
        (("1.1",), None, farm.InputError, "only whole jobs"),
        ((1,), "existing", farm.RefusedError, "existing exists"),
        ((1,), "no/such/directory", farm.RefusedError, "cannot write"),
    ]:
        with pytest.raises(error, match=expected_message):
            client.purge(*selectors, export=export)
    assert Path("existing").read_text() == "earlier"

    def write_during_retry(path, chunks):
        ended = job.status().ended_at
        list(chunks)
        wait_until(lambda: job.retry() and node.run_all(lambda *_: "exit") and job.status().ended_at != ended)

    monkeypatch.setattr(archive, "write_new_file", write_during_retry)
    assert client.purge(job, export="new").jobs == [] and client.select().job_ids == [job.id]


@pytest.fixture
def restore_backup(tmp_path, monkeypatch):
    """A function that runs `farm restore` on the embedded farm and returns the completed process."""

    def restore_backup(path):
        monkeypatch.delenv("FARM_URL", raising=False)
        return subprocess.run([FARM, "restore", path], capture_output=True, text=True)

    yield restore_backup
    lifecycle.stop_farm("now")


@pytest.mark.parametrize("diskless", ["yes", "no"])
def test_a_backup_of_a_running_farm_is_restored_elsewhere(cluster, simulate, restore_backup, diskless):
    cluster.server.redis.config_set("repl-diskless-sync", diskless, "repl-diskless-sync-delay", 0)
    node, done = simulate(), cluster.client.submit(["true"], array="1-300")
    node.run_all()
    running = cluster.client.submit(["true"])
    node.claim()
    cluster.run_cli("backup", "copy.rdb")
    assert stat.S_IMODE(os.stat("copy.rdb").st_mode) == 0o600
    assert "exists" in cluster.run_cli("backup", "copy.rdb", check=2).stderr
    cluster.client.submit(["true"])

    Path("truncated.rdb").write_bytes(Path("copy.rdb").read_bytes()[:-100])
    assert "not a whole backup" in restore_backup("truncated.rdb").stderr
    assert restore_backup("copy.rdb").returncode == 0
    lifecycle.start_farm(slots=1)
    assert "farm down" in restore_backup("copy.rdb").stderr
    with farm.Client() as client:
        assert client.select().job_ids == [done.id, running.id]
        assert list(client.job(done.id).tasks()) == list(done.tasks())
        # The node of the backup is gone. Its claim keeps the lease that it had, so it is removed.
        client.set_config("lease", 2)
        wait_until(lambda: "silent" in [node.state for node in client.nodes()])
        client.remove_node("n1")
        assert client.job(running.id).wait(timeout=60).succeeded and client.check() == []
    lifecycle.stop_farm()
    previous_directory = restore_backup("copy.rdb").stderr.split()[-1]
    assert list(Path(previous_directory).glob("*.aof"))


def test_a_store_of_the_first_format_opens_and_its_waiting_work_runs(restore_backup, tmp_path):
    assert restore_backup(shutil.copy(FORMAT_1, tmp_path)).returncode == 0
    lifecycle.start_farm(slots=2)
    with farm.Client(owner="ada") as client:
        assert client.check() == []
        states = {status.name: status.state for status in client.select().jobs()}
        assert states.pop("running") in ("running", "unknown")
        assert states.pop("queued") in ("queued", "running", "succeeded")
        assert states == {
            name: name for name in ("succeeded", "failed", "cancelled", "skipped", "held", "waiting")
        }
        results = client.job("succeeded").results()
        assert [(int(row["x"]), row["square"]) for row in results] == [(1, 1), (2, 4), (3, 9)]
        assert [each.reason for each in next(client.job("failed").tasks()).attempts] == ["exit", "exit"]
        client.job("held").release()
        assert client.select("held", "waiting", "queued").wait(timeout=60).succeeded
        assert b"".join(chunk.data for chunk in client.job("waiting").output()) == b"1\n2\n3\n"
        assert client.check() == []


@pytest.mark.parametrize(("change", "expected_advice"), [(1, "upgrade farm"), (-1, "farm migrate")])
def test_store_of_another_format_is_refused_without_writes(cluster, change, expected_advice):
    cluster.client.submit(["true"])
    cluster.server.redis.hset("farm:meta", "format", FORMAT + change)
    writes = cluster.server.redis.info("persistence")["rdb_changes_since_last_save"]
    assert expected_advice in cluster.run_cli("submit", "--", "true", check=2).stderr
    assert cluster.spawn_node().wait(60) == 2 and expected_advice in cluster.read_node_log("n1")
    assert cluster.server.redis.info("persistence")["rdb_changes_since_last_save"] == writes
    cluster.server.redis.hset("farm:meta", "format", FORMAT)
