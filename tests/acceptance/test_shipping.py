"""Output outlives its node: shipping to the head's blob store, with real nodes and a real server."""

import random
import signal
from contextlib import closing
from pathlib import Path

import pytest

import farm
from farm.store import logs
from farm.store.head import read_shipping_errors
from farm.store.nodes import set_node_state
from tests.support.namespaces import SmallDisk, fill_disk
from tests.support.shipping import delete_node_disk, list_node_logs, run_head, run_transient_nodes
from tests.support.waiting import wait_until


def read_stdout(job):
    return b"".join(output.data for output in job.output())


def test_output_survives_repeated_deletion_an_outage_of_the_head_and_the_node(cluster, client, monkeypatch):
    monkeypatch.setattr(logs, "START_SECONDS", 0)
    expected = random.Random(1).randbytes(5_000_000)
    Path("data").write_bytes(expected)
    with run_head(client):
        cluster.start_node("n1", 1)
        job = client.submit(shell="cat data; test -e pass")
        job.wait()
        wait_until(lambda: not list_node_logs(cluster, "n1"), "the node to delete its copy")
        assert read_stdout(job) == expected
    with pytest.raises(farm.MissingOutputError, match=r"the head's server on \S+ does not answer"):
        read_stdout(job)

    # The same runner appends to the log that was deleted, while the head is down.
    Path("pass").touch()
    job.retry()
    assert job.wait().succeeded and read_stdout(job) == expected
    set_node_state(client.transport.connection, "n1", "stop")
    wait_until(lambda: read_shipping_errors(client.transport.connection), "the node to report the outage")
    assert cluster.get_node("n1").state == "stopping"
    with run_head(client):
        assert cluster.nodes["n1"].wait(30) == 0
        delete_node_disk(cluster, "n1")
        for attempt in 1, 2:
            assert cluster.run_cli("logs", job.id, "--attempt", attempt, text=False).stdout == expected
        assert not read_shipping_errors(client.transport.connection)
        client.purge(job.id)
        assert not list(Path("home/blobs").rglob("*.log"))


def test_existing_logs_are_collected_and_those_in_the_heads_home_are_not_copied(cluster, client):
    cluster.spawn_node("remote", 1)
    cluster.start_node("local", 1, home=str(Path("home/host").absolute()))
    jobs = [client.submit(["echo", name], node=name) for name in ("remote", "local")]
    assert all(job.wait().succeeded for job in jobs)
    with run_head(client):
        wait_until(lambda: not list_node_logs(cluster, "remote"), "the node to delete its copy")
        for node in cluster.nodes.values():
            node.terminate()
        assert [node.wait(30) for node in cluster.nodes.values()] == [0, 0]
        assert [path.parent.name for path in Path("home/blobs").rglob("*.log")] == ["1"]
        assert [read_stdout(job) for job in jobs] == [b"remote\n", b"local\n"]
        client.purge("*")
        assert not list(Path("home").rglob("logs/**/*.log"))


def test_output_that_was_never_shipped_is_reported_as_lost(cluster, client):
    with run_head(client) as head:
        head.send_signal(signal.SIGKILL)
    cluster.start_node("n1", 1, ship_timeout=0.3)
    job = client.submit(["echo", "text"])
    assert job.wait().succeeded
    cluster.run_cli("node", "stop", "n1")
    assert cluster.nodes["n1"].wait(30) == 3
    assert "start this node again to ship it" in cluster.read_node_log("n1")
    delete_node_disk(cluster, "n1")
    client.transport.connection.execute_command("DEL", "farm:leader")
    with run_head(client):
        with pytest.raises(farm.MissingOutputError, match="the output is lost unless node n1 returns"):
            read_stdout(job)
        cluster.start_node("n1", 1)
        assert "the output is lost: node n1 was replaced" in cluster.run_cli("logs", job.id, check=3).stderr
        assert "the output is lost" in cluster.run_cli("show", job.id).stdout


def test_output_of_nodes_that_come_and_go_is_read_back_exactly(cluster):
    run_transient_nodes(cluster, 3, 2, random.Random(1))


def test_a_full_head_delays_shipping_and_a_backup_restores_the_output(cluster, client, tmp_path, monkeypatch):
    with closing(SmallDisk(tmp_path / "disk", "8m")) as disk:
        cluster.spawn_node("n1", 1)
        with run_head(client, prefix=disk.command_prefix, blob_directory=disk.path / "blobs"):
            filler = fill_disk(disk.external_path)
            job = client.submit(["echo", "text"])
            assert job.wait().succeeded
            wait_until(lambda: read_shipping_errors(client.transport.connection), "shipping to fail")
            assert "node n1 has output that the head lacks" in cluster.run_cli("doctor", check=1).stdout
            assert read_stdout(job) == b"text\n"
            filler.unlink()
            client.stop_node("n1")
            assert cluster.nodes["n1"].wait(30) == 0
            cluster.run_cli("backup", "farm.zip", "--with-output")
    delete_node_disk(cluster, "n1")
    monkeypatch.delenv("FARM_URL")
    Path("cut.zip").write_bytes(Path("farm.zip").read_bytes()[:-100])
    assert "is not a whole backup" in cluster.run_cli("restore", "cut.zip", check=2).stderr
    cluster.run_cli("restore", "farm.zip")
    cluster.run_cli("up", "--no-node")
    wait_until(lambda: cluster.run_cli("logs", job.id, check=False).stdout == "text\n", "the restored output")
    cluster.run_cli("down")
