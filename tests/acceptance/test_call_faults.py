"""Executor behaviour under memory pressure, store outages and faults in the user's code."""

import concurrent.futures as futures
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

import farm
from farm.model.limits import CALL_BYTES
from farm.store.connection import StoreConnection
from tests.support.calls import append_line
from tests.support.relay import Relay
from tests.support.waiting import wait_until


def script(text):
    arguments = [sys.executable, "-c", f"import farm, os, time\n{text}"]
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_futures_keep_no_copies_of_a_large_function(client):
    large, too_large = bytes(2**22), bytes(CALL_BYTES)
    with farm.Executor(hold=True) as pool:
        tracemalloc.start()
        try:
            waiting = [pool.submit(lambda: large) for _ in range(20)]
            failed = [pool.submit(len, too_large) for _ in range(4)]
            results = pool.map(lambda _: too_large, range(1000))
            kept = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            pool.job.cancel()
    assert kept < CALL_BYTES
    assert all(future.cancelled() for future in waiting)
    assert all(isinstance(future.exception(), farm.InputError) for future in failed)
    with pytest.raises(farm.InputError, match="put the data in a file"):
        next(results)


def test_a_store_that_our_own_calls_have_filled_only_delays_the_rest(one_node):
    redis = one_node.server.redis
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 30 * 2**20)
    with farm.Executor(hold=True) as pool:
        sent = [pool.submit(len, bytes(2**20)) for _ in range(60)]
        wait_until(lambda: pool.job.status().total >= 10)
        threading.Timer(0.5, pool.job.release).start()
    assert [future.result() for future in sent] == [2**20] * 60
    assert redis.keys("farm:calls:*") == []
    with farm.Executor() as pool:
        redis.set("farm:full", "the disk is full")
        assert "the disk is full" in str(pool.submit(len, bytes(2**20)).exception())
    assert redis.keys("farm:calls:*") == []


def test_results_wait_for_a_slow_reader(one_node):
    reader_resumed = threading.Event()
    with farm.Executor(hold=True) as pool:
        sent = [pool.submit(bytes, size) for size in [0] + [15 * 2**20] * 14]
        sent[0].add_done_callback(lambda _: reader_resumed.wait())
        pool.job.release()
        try:
            wait_until(lambda: any("yet to collect" in line for line in pool.job.why()))
        finally:
            reader_resumed.set()
    assert [len(future.result()) for future in sent[1:]] == [15 * 2**20] * 14


def test_c_code_sees_each_calls_environment_and_its_output_stays_with_the_call(one_node, monkeypatch):
    def print_output():
        libc = ctypes.CDLL(None)
        libc.getenv.restype = ctypes.c_void_p
        address = libc.getenv(b"FARM_INDEX")
        libc.printf(b"%s", ctypes.c_void_p(address))
        return address, os.environ.pop("FARM_INDEX")

    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with farm.Executor(1) as pool:
        addresses, indices = zip(*pool.map(lambda _: print_output(), range(12)), strict=True)
    assert list(indices) == [str(index) for index in range(1, 13)]
    assert len(set(addresses)) == 1
    assert [(chunk.task.index, int(chunk.data)) for chunk in pool.job.output()] == [
        (n, n) for n in range(1, 13)
    ]


def test_callbacks_that_exit_or_shut_down_harm_no_other_call(one_node):
    with farm.Executor(hold=True) as pool:
        sent = [pool.submit(abs, -number) for number in range(300)]
        for future in sent[::50]:
            future.add_done_callback(sys.exit)
        sent[1].add_done_callback(lambda _: pool.shutdown())
        pool.job.release()
    assert [future.result(0) for future in sent] == list(range(300))


def test_an_initializer_that_never_works_breaks_the_executor(one_node):
    with farm.Executor(initializer=int, initargs="x") as pool:
        sent = [pool.submit(abs, 1) for _ in range(500)]
    assert isinstance(sent[-1].exception(), futures.BrokenExecutor)
    assert "the initializer failed: ValueError" in str(sent[-1].exception())
    assert pool.job.status().counts["failed"] < 250


def test_a_multiprocessing_child_waits_for_its_calls(one_node):
    text = """
import multiprocessing
def child():
    global pool
    pool = farm.Executor()
    pool.submit(lambda: (time.sleep(0.1), open("ran", "w").close()))
multiprocessing.get_context("fork").Process(target=child).start()
"""
    with script(text) as process:
        process.communicate()
    assert (Path("ran").exists(), one_node.client.job("last").status().state) == (True, "succeeded")


def test_outage_prints_warning_and_ctrl_c_exits(server, client):
    text = """
client = farm.Client()
with farm.Executor(client=client) as done:
    client.transport.connection._retry_timeout = 0
with farm.Executor(client=client, hold=True) as pool:
    future = pool.submit(abs, 1)
    print(flush=True)
    while True:
        assert not future.running()
        time.sleep(0.01)
"""
    with script(text) as process:
        try:
            process.stdout.readline()
            server.kill()
            assert any("the calls of job 2 wait" in line for line in iter(process.stderr.readline, ""))
            process.send_signal(signal.SIGINT)
            process.wait(30)
        finally:
            process.kill()
        errors = process.stderr.read()
    assert "use `farm cancel 2`" in errors
    assert errors.endswith("KeyboardInterrupt\n")


def test_socket_timeout_applies_per_chunk(server):
    connection, sizes = StoreConnection(server.url), []
    link = connection.redis.connection_pool.make_connection()

    class Recorder(socket.socket):
        def sendall(self, data):
            sizes.append(len(data))

    with Recorder() as link._sock:
        link.send_command("SET", "key", bytes(CALL_BYTES))
    link._sock = None
    assert sum(sizes) > CALL_BYTES
    assert max(sizes) <= 2**18


@pytest.mark.parametrize("free_memory", ["unknown", "little", "plenty"])
def test_a_program_that_was_suspended_gets_every_result(one_node, free_memory):
    client, redis = one_node.client, one_node.server.redis
    redis.config_set("maxmemory", {"unknown": 0, "little": 2**27, "plenty": 2**30}[free_memory])
    client.set_config("lease", "2s")
    text = """
with farm.Executor(hold=True) as pool:
    results = pool.map(bytes, [15 * 2**20] * 8)
print(sum(map(len, results)) >> 20)
"""
    with script(text) as process:
        try:
            wait_until(lambda: [status.total for status in client.select().jobs()] == [8])
            process.send_signal(signal.SIGSTOP)
            job = client.job("last")
            job.release()
            wait_until(lambda: job.status().final or any("has been silent" in line for line in job.why()))
            final = job.status().final
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.communicate() == ("120\n", "")
    assert final == (free_memory == "plenty")


def test_calls_see_the_scripts_globals_as_the_initializer_left_them(one_node):
    text = """
import functools
model, cache, scale = None, {}, 1
def start(name):
    global model, only_there
    model, cache["key"], only_there = name, "cached", "new"
def inner():
    return model, cache["key"], only_there, scale
with farm.Executor(1, initializer=start, initargs=["loaded"]) as pool:
    scale = 2
    sent = [pool.submit(inner), pool.submit(functools.partial(lambda: inner()))]
    sent.append(pool.submit(lambda given: given(), inner))
print({future.result() for future in sent})
"""
    with script(text) as process:
        assert process.communicate() == ("{('loaded', 'cached', 'new', 2)}\n", "")


def test_a_call_whose_arguments_come_after_its_lease_does_not_start(cluster):
    stalled, resumed = threading.Event(), threading.Event()

    class StallingRelay(Relay):
        def _forward(self, connection):
            with suppress(OSError):
                if b"large" * 100 in connection.recv(65536, socket.MSG_PEEK):
                    stalled.set()
                    resumed.wait()
            return super()._forward(connection)

    cluster.client.set_config("lease", "2s")
    relay, execution_log = StallingRelay(cluster.server.socket), cluster.execution_log.path
    try:
        cluster.start_node("far", 1, env={"FARM_URL": relay.url})
        cluster.start_node("near", 1)
        cluster.client.drain("near")
        with farm.Executor() as pool:
            pool.submit(append_line, os.devnull, "the interpreter is warm").result()
            future = pool.submit(
                lambda _: append_line(execution_log, os.environ["FARM_NODE"]), b"large" * 10_000
            )
            wait_until(stalled.is_set)
            cluster.client.resume("near")
            assert future.result() == "near"
            resumed.set()
        wait_until(lambda: list(pool.job.tasks())[1].attempts[0].reason != "lost")
    finally:
        resumed.set()
        relay.close()
    assert cluster.execution_log.read_lines() == ["near"]
