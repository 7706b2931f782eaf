"""Notifications, from a real server to receivers on loopback."""

import subprocess

import pytest

import farm
from farm.store.sharing import share_farm
from tests.support.cluster import FARM
from tests.support.farm_server import run_farm_server
from tests.support.receivers import SmtpHandler, WebhookHandler, run_receiver
from tests.support.waiting import wait_until


@pytest.fixture
def webhook():
    with run_receiver(WebhookHandler) as receiver:
        receiver.url = f"json://{receiver.address}/s3cret"
        yield receiver


@pytest.fixture
def smtp(client):
    with run_receiver(SmtpHandler) as receiver:
        client.set_config("notifications.mail_server", f"mailto://{receiver.address}?from=farm@lab.test")
        yield receiver


def count_undelivered(client):
    return client.transport.connection.execute_command("ZCARD", "farm:notification_outbox")


def test_one_summary_per_job_arrives_across_a_server_crash(client, simulate, webhook, smtp):
    node, name = simulate(), "é =?utf-8?q?x=0ABcc:?= <b>"
    targets = [webhook.url, "ada@lab.test"]
    job = client.submit(["true"], array="1-30", name=name, notify=targets)
    assert "until a server runs" in job.warnings[0]
    client.submit(["true"], name="quiet", notify=targets, notify_on="fail")
    purged = client.submit(["true"], name="purged", notify=webhook.url, notify_on="start,end")
    node.run_all(lambda claim, ordinal: "exit" if ordinal >= 27 else "succeeded")
    assert client.purge(purged).jobs == [purged.id]

    webhook.status = 307
    with run_farm_server(client.url) as server:
        wait_until(lambda: webhook.rejected and smtp.messages and count_undelivered(client) == 3)
        server.kill()
    assert {message["path"] for message in webhook.rejected} == {"/s3cret"}  # No redirect was followed.
    webhook.status = 200
    with run_farm_server(client.url):
        wait_until(lambda: count_undelivered(client) == 0)

    title = "farm job 1 (é = ?utf-8?q?x=0ABcc:?= <b>) failed"
    bodies = {message["title"]: message["message"] for message in webhook.messages}
    assert len(webhook.messages) == 3
    assert bodies.keys() == {title, "farm job 3 (purged) started", "farm job 3 (purged) succeeded"}
    [(recipients, mail)] = smtp.messages
    assert (recipients, mail["Subject"], mail.get_content_type()) == (["ada@lab.test"], title, "text/plain")
    for body in bodies[title], mail.get_content():
        assert "27 succeeded, 3 failed" in body
        assert "3 tasks of job 1" in body and "farm retry 1" in body


def test_dialect_mail_options_and_failed_canaries_notify(client, simulate, smtp, tmp_path):
    node = simulate()
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    for arguments in (
        ["qsub", "-m", "a", "-M", "ada@lab.test,bob"],
        ["sbatch", "--mail-type=BEGIN", "--mail-user=eve@lab.test"],
        ["sbatch", "--mail-user=unused@lab.test"],
    ):
        subprocess.run([FARM, *arguments, "job.sh"], check=True, capture_output=True)
    client.submit(["true"], array="1-9", canary=1, notify="ada@lab.test", notify_on="fail")
    node.send_heartbeat()
    node.run_all(lambda claim, _: "exit" if claim.job in (1, 4) else "succeeded")
    with run_farm_server(client.url):
        wait_until(lambda: count_undelivered(client) == 0)
    assert sorted((*recipients, mail["Subject"]) for recipients, mail in smtp.messages) == [
        ("ada@lab.test", "farm job 1 (job.sh) failed"),
        ("ada@lab.test", "farm job 4 (true) is held because a canary failed"),
        ("bob@lab.test", "farm job 1 (job.sh) failed"),
        ("eve@lab.test", "farm job 2 (job.sh) started"),
    ]


def test_submission_reports_a_missing_mail_server(client):
    job = client.submit(["true"], notify="ada@lab.test")
    assert "no mail server is configured" in job.warnings[0]
    job.cancel()
    assert count_undelivered(client) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"notify": "s3cret"}, "mail address, or a URL"),
        ({"notify": "nosuch://127.0.0.1/s3cret"}, "unknown scheme"),
        ({"notify_on": "end"}, "add --notify"),
        ({"notify": "ada@lab.test", "notify_on": "finish"}, "finish"),
    ],
)
def test_invalid_options_are_refused_without_quoting_the_url(client, options, message):
    with pytest.raises(farm.InputError, match=message) as error:
        client.submit(["true"], **options)
    assert "s3cret" not in str(error.value)
    assert client.select().job_ids == []


def test_url_is_in_no_listing_or_export(cluster, webhook, tmp_path):
    job = cluster.client.submit(["true"], notify=webhook.url)
    job.cancel()
    assert "s3cret" not in cluster.run_cli("show", job.id, "--json").stdout
    cluster.client.purge(job, export=tmp_path / "export")
    assert "s3cret" not in (tmp_path / "export").read_text()


def test_audit_log_masks_the_mail_server(cluster):
    for value in ("mailto://farm:s3cret@127.0.0.1:1", "mailto://farm:s3cret2@127.0.0.1:1", ""):
        cluster.client.set_config("notifications.mail_server", value)
    output = cluster.run_cli("audit").stdout
    assert output.count("notifications.mail_server") == 3
    assert "s3cret" not in output


def test_shared_farm_accepts_only_listed_schemes_and_hosts(client, webhook):
    share_farm(client.transport.connection)
    with pytest.raises(farm.PermissionDeniedError, match="scheme json"):
        client.submit(["true"], notify=webhook.url)
    client.set_config("notifications.allowed", [f"json://{webhook.address}", "mailto://127.0.0.1"])
    for url, message in (
        ("json://127.0.0.1:1/", "host"),
        (f"json://{webhook.address}@127.0.0.2/", "host"),
        (f"{webhook.url}?redirect=yes", "parameters"),
        ("mailto://127.0.0.1?from=a@lab.test&smtp=127.0.0.2", "parameters"),
    ):
        with pytest.raises(farm.PermissionDeniedError, match=message):
            client.submit(["true"], notify=url)
    client.submit(["true"], notify=webhook.url).cancel()
    assert count_undelivered(client) == 1
