"""The monitor over HTTP, and Celery's remote control."""

import html
import json
import os
import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import farm
from farm.endpoint.address import StoreAddress
from farm.endpoint.broker import create_celery_app
from farm.model.limits import TASKS_PER_JOB
from farm.monitor.row_feed import RowFeed
from farm.monitor.summary import FarmSummary
from farm.monitor.task_map import TaskMap
from farm.protocol.monitoring import EventPosition, ReadTaskRecords, StateChanges
from tests.support.cluster import is_alive
from tests.support.monitor import Monitor
from tests.support.waiting import wait_until


@pytest.fixture
def monitor(cluster, tmp_path):
    monitor = Monitor(tmp_path / "monitor.log")
    yield monitor
    monitor.close()


def submit_sleep_job(cluster, **options):
    return cluster.client.submit(
        shell=f"{cluster.execution_log.make_append_command('$FARM_INDEX $$')}; exec sleep 600", **options
    )


def parse_map_data(page):
    return json.loads(html.unescape(re.search(r'data-map="([^"]*)"', page)[1]))


def parse_job_ids(page):
    return [int(job) for job in re.findall(r'<tr id="job-(\d+)"', page)]


def test_routes_require_login_and_reject_cross_site_requests(cluster, simulate, monitor):
    simulate("n1")
    job = cluster.client.submit(["true"], array="1-3")
    assert monitor.address.startswith("127.0.0.1:")
    assert len(monitor.password) >= 32
    pages = (
        "/jobs /jobs/1 /jobs/1/analysis /jobs/1/main/1 /jobs/1/main/1/output /nodes /workers /tasks /broker"
    )
    for path in [*pages.split(), "/api/tasks", "/api/workers", "/task/1", "/worker/farm@n1"]:
        assert [
            monitor.send_request(path, password=wrong_password).status
            for wrong_password in ("", "guess", "é")
        ] == [401] * 3, path
    for path in ["/jobs/1/cancel", "/jobs/1/main/1/hold", "/nodes/n1/drain", "/api/task/revoke/1"]:
        assert monitor.send_request(path, "POST", password="").status == 401
        assert monitor.send_request(path, "POST", Origin="http://elsewhere.example").status == 403
        assert monitor.send_request(path, "POST", Sec_Fetch_Site="cross-site").status == 403
        assert monitor.send_request(path, "POST", Sec_Fetch_Site="same-site").status == 403
        assert monitor.send_request(path).status in (404, 405)
    assert job.status().counts == {"queued": 3}
    assert cluster.get_node("n1").state == "up"
    assert monitor.send_request("/jobs").headers["X-Frame-Options"] == "DENY"

    for action in ["shutdown", "pool/restart", "pool/grow", "queue/add-consumer", "queue/cancel-consumer"]:
        assert monitor.send_request(f"/api/worker/{action}/farm@n1?queue=group.all", "POST").status == 403
    for action in ["apply", "async-apply", "send-task", "abort", "timeout", "rate-limit"]:
        assert monitor.send_request(f"/api/task/{action}/farm.dispatch", "POST").status == 403
    for name in ["last", "*", "1-9", "ticket-1"]:
        assert monitor.send_request(f"/api/task/revoke/{name}", "POST").status == 409
    for path in ["/jobs/9", "/jobs/1?step=other", "/jobs/1/main/4", "/jobs/1/main/0"]:
        assert monitor.send_request(path).status == 404
    assert monitor.send_request("/jobs?page=x").status == 400
    assert job.status().counts == {"queued": 3}


def test_flower_pages_show_farm_tasks_and_revoke_cancels_them(cluster, monitor):
    cluster.start_node("n1", 2, groups=["fast"])
    cluster.client.submit(shell="echo broke >&2; exit {code}", grid={"code": [0, 3]}, name="pair").wait()
    rows = wait_until(
        lambda: "1.2" in (rows := monitor.get_rows()) and rows["1.2"]["state"] == "FAILURE" and rows
    )
    fields = [rows["1.2"][field] for field in ("name", "args", "kwargs", "worker", "result")]
    assert fields == ["pair", "2", "{'code': '3'}", "farm@n1", "exit 3: broke"]
    assert rows["1.1"]["state"] == "SUCCESS"
    workers = wait_until(
        lambda: [
            worker for worker in json.loads(monitor.get_page("/workers?json=1"))["data"] if worker["status"]
        ]
    )
    assert [(worker["hostname"], worker["task-succeeded"], worker["task-failed"]) for worker in workers] == [
        ("farm@n1", 1, 1)
    ]
    assert re.findall(r"<td>(\w+\.\w+)</td>", monitor.get_page("/broker")) == [
        "group.all",
        "group.fast",
        "node.n1",
    ]

    # Both tasks have index 1, and only the revoked one may end.
    shared_index_job = submit_sleep_job(cluster, array="1", grid={"twin": ["a", "b"]})
    pids = [int(pid) for _, pid in cluster.execution_log.wait_for(2)]
    queued = submit_sleep_job(cluster)
    wait_until(lambda: {"2.1@2", "3"} <= monitor.get_rows().keys())
    assert "task-revoke" in monitor.get_page("/task/3")
    assert monitor.send_request("/api/task/revoke/3", "POST").status == 200
    assert queued.status().state == "cancelled"
    assert "task-terminate" in monitor.get_page("/task/2.1@2")
    assert monitor.send_request("/api/task/revoke/2.1@2?terminate=true", "POST").status == 200
    wait_until(lambda: monitor.get_rows()["2.1@2"]["state"] == "REVOKED")
    assert [task.state for task in shared_index_job.tasks()] == ["running", "cancelled"]
    assert sorted(map(is_alive, pids)) == [False, True]


def test_batch_rows_metrics_and_map_count_every_task(cluster, simulate, monitor):
    node = simulate("n1")
    cluster.client.submit(["true"], array="1-3000", name="secret-name")
    node.run_all(lambda claim, ordinal: "exit" if ordinal % 1000 == 500 else "succeeded")
    wait_until(lambda: monitor.get_metrics().get('farm_tasks{state="succeeded"}') == 2997)

    def count_tasks_in_rows():
        counts = Counter()
        for name, row in monitor.get_rows().items():
            if name != "1":
                counts[row["state"]] += (
                    int(row["result"].split()[0].replace(",", "")) if "batch" in name else 1
                )
        return counts

    wait_until(
        lambda: count_tasks_in_rows() == {"SUCCESS": 2997, "FAILURE": 3}, "the rows to cover every task once"
    )
    assert len(monitor.get_rows()) < 300
    assert monitor.get_rows()["1.501"]["state"] == "FAILURE"
    metrics = monitor.get_metrics()
    assert (metrics['farm_jobs{state="failed"}'], metrics["farm_job_wait_seconds_count"]) == (1, 1)
    assert "secret-name" not in monitor.send_request("/metrics").text

    cells = parse_map_data(monitor.get_page("/jobs/1"))
    assert (cells["tasks_per_cell"], cells["states"]) == (2, ["succeeded", "failed"])
    assert [cell_index for cell_index, (_, failed) in enumerate(cells["cells"]) if failed] == [250, 750, 1250]
    assert re.findall(r'href="/jobs/1/main/(\d+)"', monitor.get_page("/jobs/1?state=failed")) == [
        "501",
        "1501",
        "2501",
    ]
    last_page = re.findall(r'href="/jobs/1/main/(\d+)"', monitor.get_page("/jobs/1?state=succeeded&page=999"))
    assert last_page == [str(position) for position in range(2989, 3001)]
    assert "farm retry 1" in monitor.get_page("/jobs/1/analysis")
    zoomed = monitor.get_page("/jobs/1/analysis?from=1&count=1000")
    assert "a sample of 1 in 3" in zoomed
    assert "farm retry" not in zoomed

    huge = cluster.client.submit(["true"], array="1-2500000")
    cluster.client.select(f"{huge}.2000001").hold()
    first, last = (parse_map_data(monitor.get_page(f"/jobs/{huge}?from={start}")) for start in (1, 2_000_001))
    assert (len(first["cells"]), first["tasks_per_cell"], first["states"]) == (2000, 500, ["queued"])
    assert (last["states"], last["cells"][0]) == (["held", "queued"], [1, 249])


def test_pages_render_for_python_calls(cluster, monitor):
    cluster.start_node("n1", 1)
    with farm.Executor() as pool:
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        for path in ["/jobs", "/jobs/1", "/jobs/1/analysis", "/jobs/1/main/1", "/jobs/1/main/1/output"]:
            monitor.get_page(path)
        wait_until(lambda: monitor.get_rows().get("1.1", {}).get("state") == "FAILURE")
        assert monitor.send_request("/jobs/1/main/2").status == 404
        assert 'id="retry"' not in monitor.get_page("/jobs/1") + monitor.get_page("/jobs/1/main/1")
        assert str(TASKS_PER_JOB) not in monitor.get_page("/jobs/1")


def test_malformed_address_is_reported(cluster):
    command = [sys.executable, "-m", "farm", "monitor", "--address", "127.0.0..1"]
    assert "'127.0.0..1' is not a host" in subprocess.run(command, capture_output=True, text=True).stderr


def test_actions_that_wait_for_a_node_do_not_block_pages(cluster, simulate, monitor):
    count = min(32, os.cpu_count() + 4)
    jobs = [cluster.client.submit(["true"], array="1-2") for _ in range(count)]
    node = simulate("n1", count * 2)
    runners = node.claim_all()
    with ThreadPoolExecutor(count) as pool:
        # A cancel waits for the runners to acknowledge the recall.
        futures = [pool.submit(monitor.send_request, f"/jobs/{job}/cancel", "POST") for job in jobs]
        wait_until(lambda: len(node.send_heartbeat().recalled) >= 2 * min(count, 16))
        assert parse_job_ids(monitor.get_page("/jobs"))
        assert not any(future.done() for future in futures)
        for runner in runners:
            runner.commit("cancelled")
    assert {future.result().status for future in futures} == {200}


def test_summary_rereads_a_job_retried_during_an_event_gap(client, simulate):
    node, job = simulate(), client.submit(["false"])
    node.run_all(lambda *_: "exit")
    summary = FarmSummary(client)
    summary.update([])
    since = summary.get_store_time()
    job.retry()
    node.run_all()
    summary.invalidate_jobs(since)
    summary.update([])
    assert (summary.jobs[job.id].state, +Counter(summary.task_counts)) == ("succeeded", {"succeeded": 1})


def test_sample_covers_every_value_of_the_first_and_last_parameter(client):
    job = client.submit(["true"], grid={"a": range(20), "b": range(20), "c": range(50)})
    task_map = TaskMap.read_states(client, job.id, job.status().steps[0], range(20_000))
    tasks = client.transport.send(ReadTaskRecords([task_map.select_sample(["queued"])]))[0].tasks
    assert [len(tasks), *(len({task.params[name] for task in tasks}) for name in "ac")] == [2000, 20, 50]


def test_no_row_stays_started_when_many_tasks_end_at_once(cluster, simulate):
    class RowStates(dict):
        def has_row(self, row_id):
            return row_id in self

        def put_rows(self, rows, ended_counts):
            self.update((row.uuid, row.state) for row in rows)

    node, row_states = simulate("n1", 300), RowStates()
    job = cluster.client.submit(["true"], array="1-300")
    runners = node.claim_all()
    summary, feed = FarmSummary(cluster.client), RowFeed(cluster.client, row_states)

    def poll_row_states():
        node.send_heartbeat()
        feed.update(StateChanges(EventPosition(0, 0)), summary.update([]), summary.nodes)
        return Counter(row_states.values())

    wait_until(lambda: poll_row_states() == {"STARTED": 301})
    for runner in runners:
        runner.commit("succeeded")
    summary.invalidate_jobs(job.status().submitted_at)
    wait_until(lambda: poll_row_states() == {"SUCCESS": 301})
    assert job.status().state == "succeeded"


def test_monitor_survives_its_own_restart_and_a_store_restart(cluster, simulate, tmp_path):
    cluster.client.set_config("lease", "2s")
    for number in range(30):
        cluster.client.submit(["true"], name=f"{'Even' if number % 2 else 'odd'}-{number + 1}")
    simulate("n1").claim()
    first = Monitor(tmp_path / "monitor.log")
    first.close()
    assert first.process.returncode == 0
    monitor = Monitor(tmp_path / "monitor.log")
    try:
        assert monitor.password == first.password
        assert parse_job_ids(monitor.get_page("/jobs")) == list(range(30, 5, -1))
        assert parse_job_ids(monitor.get_page("/jobs?page=2")) == [5, 4, 3, 2, 1]
        assert parse_job_ids(monitor.get_page("/jobs?q=even-2")) == [28, 26, 24, 22, 20, 2]
        wait_until(lambda: monitor.get_metrics().get('farm_nodes{state="silent"}') == 1)
        wait_until(lambda: monitor.get_metrics()['farm_tasks{state="unknown"}'] == 1)
        assert monitor.get_metrics()["farm_longest_wait_seconds"] > 0

        cluster.server.kill()
        wait_until(lambda: monitor.get_metrics()["farm_store_up"] == 0)
        assert 'farm_tasks{state="queued"}' not in monitor.get_metrics()
        response = monitor.send_request("/jobs")
        assert (response.status, "does not answer" in response.text) == (503, True)
        cluster.server.start()
        cluster.client.job(30).cancel()
        wait_until(lambda: parse_job_ids(monitor.get_page("/jobs?state=cancelled")) == [30])
    finally:
        monitor.close()


def test_startup_errors_name_the_cause(cluster):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "another --port"
            in cluster.run_cli("monitor", "--port", listener.getsockname()[1], check=2).stderr
        )
    environment = os.environ | {"FARM_MONITOR_PASSWORD": "é"}
    assert "ASCII" in cluster.run_cli("monitor", "--port", 0, env=environment, check=2).stderr


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # kombu leaves its sockets to the garbage collector.
def test_celery_revoke_cancels_and_other_control_commands_are_rejected(cluster):
    cluster.server.redis.acl_setuser(
        "node", enabled=True, passwords=["+store-secret"], commands=["+@all"], keys=["*"], channels=["*"]
    )
    node = cluster.start_node("n1", 2, env={"FARM_URL": f"unix://node:store-secret@{cluster.server.socket}"})
    job = submit_sleep_job(cluster, array="1-2", name="sleeps")
    pids = dict(cluster.execution_log.wait_for(2))
    with create_celery_app(StoreAddress.parse(cluster.url)) as app:

        def send_command(name, **arguments):
            return app.control.broadcast(name, arguments, reply=True, limit=1, timeout=30)[0]["farm@n1"]

        for name in ["shutdown", "pool_restart", "add_consumer", "cancel_consumer", "objgraph", "rate_limit"]:
            assert "farm manages this worker" in send_command(name, queue="group.all")["error"]
        assert {queue["name"] for queue in send_command("active_queues")} == {"node.n1", "group.all"}
        assert "store-secret" not in repr([send_command(name) for name in ("stats", "conf", "report")])
        for invalid_id in ["sleeps", "last", [], None]:
            assert "error" in send_command("revoke", task_id=invalid_id)
        assert "ok" in send_command("revoke", task_id=f"{job}.2", terminate=True, signal="KILL")
    wait_until(lambda: [task.state for task in job.tasks()] == ["running", "cancelled"])
    assert (is_alive(int(pids["1"])), is_alive(int(pids["2"]))) == (True, False)
    assert cluster.get_node("n1").worker_pid == node.worker_pid
