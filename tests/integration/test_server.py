"""The server's background loop, its leader election and the head's port."""

import random
import signal
import subprocess
from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest

import farm
from farm.endpoint.head import call_head, connect_to_head
from farm.store import leadership
from farm.store.head import read_head_address
from tests.support.cluster import FARM
from tests.support.farm_server import run_farm_server
from tests.support.shipping import append_log, run_head
from tests.support.waiting import wait_until


def test_only_one_server_leads_until_it_resigns(client):
    connection = client.transport.connection
    assert [leadership.run_tick(connection, name).is_leader for name in "aba"] == [True, False, True]
    leadership.run_tick(connection, "b", resign=True)
    assert leadership.has_leader(connection)
    leadership.run_tick(connection, "a", resign=True)
    assert leadership.run_tick(connection, "b").is_leader


def test_timers_and_leases_advance_with_no_node_but_an_outage_restarts_leases(client, server, simulate):
    client.set_config("lease", 2)
    with run_farm_server(client.url) as process:
        job, delayed = client.submit(["true"]), client.submit(["true"], begin="+1s")
        simulate().claim()
        # To the store, a stopped server and no heartbeats are the same as an outage.
        process.send_signal(signal.SIGSTOP)
        started_at = server.redis.time()[0]
        wait_until(lambda: server.redis.time()[0] > started_at + 2, "the lease to pass")
        assert delayed.status().counts == {"waiting": 1}
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: delayed.status().counts == {"queued": 1}, "the begin time")
        assert job.status().counts == {"unknown": 1}
        wait_until(lambda: job.status().counts == {"queued": 1}, "the lease to expire")
    assert process.returncode == 0 and not leadership.has_leader(client.transport.connection)


def test_the_port_needs_the_token_and_stores_each_byte_once(client):
    with run_head(client, listen="127.0.0.1"):
        address = read_head_address(client.transport.connection)._replace(hostname="elsewhere")
        with pytest.raises(farm.UnreachableError, match="does not match the fingerprint"):
            connect_to_head(address._replace(fingerprint="0" * 64), None)
        with pytest.raises(farm.UnreachableError):
            connect_to_head(address._replace(token="0" * 64), None)
        with closing(connect_to_head(address, None)) as channel:
            generator, size = random.Random(1), 0
            expected = generator.randbytes(2000)
            while size < len(expected):
                offset = max(0, size + generator.randint(-200, 50))
                data = expected[offset : offset + generator.randint(0, 300)]
                new_size = append_log(channel, 1, "abc", offset, data)
                assert new_size == (size if offset > size else max(size, offset + len(data)))
                size = new_size
            payload = bytearray(zstd.compress(expected, options={zstd.CompressionParameter.checksum_flag: 1}))
            payload[100] ^= 1
            with pytest.raises(farm.RefusedError, match="corrupt"):
                call_head(channel, {"operation": "append_logs", "chunks": [(1, "abc", 2000, 2000)]}, payload)
            with pytest.raises(farm.RefusedError, match="do not name a log"):
                append_log(channel, 1, "../abc", 0, b"text")
        assert [path.read_bytes() for path in Path("home").rglob("abc.log")] == [expected]
        second = subprocess.run(
            [FARM, "server", "start", "--head"], capture_output=True, text=True, timeout=30
        )
        assert second.returncode and "another server holds the farm's blob store" in second.stderr
