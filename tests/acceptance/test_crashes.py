"""Real nodes whose processes, store or network fail under a running task."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest

import farm
from tests.support.cluster import is_alive, read_process_stat
from tests.support.relay import Relay
from tests.support.waiting import wait_until
from workers import processes, spool


class GatedTask:
    """A running task that logs its pid and node, waits for the file `gate`, and exits with code 7."""

    def __init__(self, cluster, **options):
        self.cluster, self.submitted_at = cluster, time.time()
        log_command = cluster.execution_log.make_append_command("$$ $FARM_NODE $FARM_RESULT")
        line = f"{log_command}; until [ -e gate ]; do sleep 0.02; done; exit 7"
        self.job = cluster.client.submit(shell=line, **options)
        pid, _, result = cluster.execution_log.wait_for(1)[0]
        self.pid, self.spool = int(pid), Path(result).with_name("spool")
        self.runner = int(read_process_stat(self.pid)[1])

    def open_gate(self):
        self.released_at = time.time()
        Path("gate").touch()

    def exit_and_wait_for_spool(self):
        """Let the task exit, and wait until its report is in the spool or the spool has been removed."""
        self.open_gate()

        def is_spooled():
            try:
                return b"exit" in self.spool.read_bytes()
            except FileNotFoundError:
                return True

        wait_until(is_spooled, "the spool")
        self.spooled_at = time.time()

    def wait_for_attempts(self):
        self.job.wait(timeout=60)
        (self.task,) = self.job.tasks()
        return [(item.node, item.reason, item.exit_code) for item in self.task.attempts]

    def assert_recorded_once(self):
        assert (
            self.wait_for_attempts() == [("n1", "exit", 7)]
            and len(self.cluster.execution_log.read_lines()) == 1
        )
        started, ended = self.task.started_at.timestamp(), self.task.ended_at.timestamp()
        assert self.submitted_at <= started <= self.released_at and started < ended <= self.spooled_at
        assert self.task.cpu_seconds > 0


def is_suspended(pid):
    # A shell that is stopped inside vfork shows as D, and its child as T.
    return any(
        is_alive(item) and read_process_stat(item)[0] == "T" for item in (pid, *processes.list_children(pid))
    )


@pytest.fixture
def relay(cluster):
    """A proxy that can partition the node n1 from the store. The lease is 2 seconds."""
    relay = Relay(cluster.server.socket)
    cluster.client.set_config("lease", 2)
    cluster.start_node("n1", 1, env={"FARM_URL": relay.url})
    yield relay
    relay.close()


def test_task_that_exits_while_redis_is_down_is_recorded_once(one_node):
    task = GatedTask(one_node)
    one_node.server.kill()
    task.exit_and_wait_for_spool()
    one_node.server.start()
    task.assert_recorded_once()
    assert one_node.client.submit(["true"]).wait(timeout=60).succeeded


def test_task_that_exits_while_celery_worker_is_dead_is_recorded_once(one_node):
    task = GatedTask(one_node)
    supervisor, (worker,) = one_node.nodes["n1"], one_node.find_node_processes("n1", "celery")
    supervisor.send_signal(signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    task.exit_and_wait_for_spool()
    task.assert_recorded_once()
    supervisor.send_signal(signal.SIGCONT)
    assert one_node.client.submit(["true"]).wait(timeout=60).succeeded


def test_task_survives_node_restart(one_node):
    task = GatedTask(one_node)
    one_node.nodes["n1"].kill()
    one_node.nodes["n1"].wait()
    one_node.start_node("n1")
    task.exit_and_wait_for_spool()
    task.assert_recorded_once()


def test_spooled_report_is_committed_before_node_registers(one_node):
    task = GatedTask(one_node)
    one_node.server.kill()
    task.exit_and_wait_for_spool()
    one_node.kill_nodes()
    wait_until(lambda: not is_alive(task.runner))
    one_node.server.start()
    one_node.start_node("n1")
    assert task.job.status().final
    task.assert_recorded_once()


@pytest.mark.parametrize("no_rerun", [False, True])
def test_task_of_killed_runner_is_killed_and_recorded_as_lost(one_node, no_rerun):
    task = GatedTask(one_node, no_rerun=no_rerun)
    os.kill(task.runner, signal.SIGKILL)
    wait_until(lambda: next(task.job.tasks()).attempts[0].reason == "lost")
    assert not is_alive(task.pid)
    task.open_gate()
    assert task.wait_for_attempts() == [("n1", "lost", None), ("n1", "exit", 7)][: 2 - no_rerun]


def test_node_kills_orphaned_tasks_before_claiming(one_node):
    task = GatedTask(one_node)
    one_node.nodes["n1"].kill()
    one_node.nodes["n1"].wait()
    os.kill(task.runner, signal.SIGKILL)
    assert is_alive(task.pid)
    one_node.start_node("n1")
    assert not is_alive(task.pid)
    task.open_gate()
    assert task.wait_for_attempts() == [("n1", "lost", None), ("n1", "exit", 7)]


def test_runner_of_previous_node_process_is_monitored_during_store_outage(one_node):
    task = GatedTask(one_node)
    one_node.nodes["n1"].kill()
    one_node.nodes["n1"].wait()
    one_node.start_node("n1")
    one_node.server.kill()
    os.kill(task.runner, signal.SIGKILL)
    wait_until(lambda: not is_alive(task.pid), "the orphaned task to be killed")


def test_partition_suspends_task_and_reconnection_resumes_it(cluster, relay):
    task = GatedTask(cluster)
    relay.disconnect()
    wait_until(lambda: is_suspended(task.pid), "the task to be suspended")
    wait_until(lambda: task.job.status().state == "unknown")
    relay.reconnect()
    task.exit_and_wait_for_spool()
    task.assert_recorded_once()


def test_suspension_does_not_count_against_time_limit(cluster, relay):
    task = GatedTask(cluster, time="4s")
    started = time.monotonic()
    relay.disconnect()
    wait_until(lambda: is_suspended(task.pid), "the task to be suspended")
    task.open_gate()
    wait_until(lambda: time.monotonic() > started + 4, "the limit to pass")
    relay.reconnect()
    assert task.wait_for_attempts() == [("n1", "exit", 7)]


def test_waiting_client_survives_redis_restart(one_node):
    task, restarted = GatedTask(one_node), []

    def restart(progress):
        if not restarted:
            one_node.server.kill()
            task.exit_and_wait_for_spool()
            restarted.append(threading.Timer(0.3, one_node.server.start))
            restarted[0].start()

    assert task.job.wait(timeout=60, on_progress=restart).counts == {"failed": 1}
    restarted[0].join()


def test_partition_requeues_task_and_kills_stopped_process(cluster, relay):
    task = GatedTask(cluster)
    cluster.start_node("n2", 1)
    relay.disconnect()
    assert cluster.execution_log.wait_for(2)[1][1] == "n2" and is_suspended(task.pid)
    task.open_gate()
    assert task.wait_for_attempts() == [("n1", "lost", None), ("n2", "exit", 7)]
    relay.reconnect()
    wait_until(
        lambda: next(task.job.tasks()).attempts[0].signal == signal.SIGKILL, "the lost attempt's report"
    )
    assert not is_alive(task.pid)


def test_cancel_reports_silent_node_and_applies_after_reconnection(cluster, relay):
    task = GatedTask(cluster)
    relay.disconnect()
    assert "silent node n1" in cluster.run_cli("cancel", task.job, check=1).stderr
    assert next(task.job.tasks()).state == "unknown"
    relay.reconnect()
    task.job.wait(timeout=60)
    assert task.job.status().state == "cancelled" and not is_alive(task.pid)


def test_wiped_store_stops_node_and_kills_its_task(cluster):
    cluster.client.set_config("lease", 4)
    cluster.start_node("n1")
    task = GatedTask(cluster)
    cluster.server.redis.flushall()
    assert cluster.nodes["n1"].wait(60) == 3 and "wiped" in cluster.read_node_log("n1")
    wait_until(lambda: not is_alive(task.pid))
    with farm.Client() as new_client:
        assert new_client.select().job_ids == []


def test_task_from_before_rollback_is_not_recorded_on_job_that_reuses_its_id(one_node, tmp_path):
    server, client = one_node.server, one_node.client
    shutil.copytree(server.directory / "appendonlydir", tmp_path / "earlier")
    task = GatedTask(one_node)
    server.kill()
    shutil.rmtree(server.directory / "appendonlydir")
    shutil.move(tmp_path / "earlier", server.directory / "appendonlydir")
    server.start()
    new_job = client.submit(["true"], hold=True)
    wait_until(lambda: not is_alive(task.pid), "the task of the rolled-back job to be killed")
    assert new_job.id == task.job.id and next(new_job.tasks()).attempts == ()
    new_job.release()
    assert new_job.wait(timeout=60).succeeded


def test_spool_from_before_reboot_is_reported_as_incomplete(tmp_path, monkeypatch):
    writer = spool.Spool(tmp_path)
    writer.add(1, (0, "exit", b"record"))
    assert spool.read_spool(tmp_path, 1) == ([(0, "exit", b"record")], True)
    monkeypatch.setattr(spool, "read_boot_id", lambda: "another")
    assert spool.read_spool(tmp_path, 1) == ([(0, "exit", b"record")], False)
