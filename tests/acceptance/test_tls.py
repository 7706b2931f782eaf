"""`farm up --listen` with its generated certificate."""

import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from kombu.exceptions import OperationalError

import farm
from farm.embedded import lifecycle, settings
from farm.embedded.certificate import ensure_certificate
from farm.endpoint.address import StoreAddress
from farm.endpoint.broker import create_celery_app
from tests.support.embedded import find_free_port, run_farm


@pytest.fixture(autouse=True)
def stop_farm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    lifecycle.stop_farm("now")


def connect_client(url):
    with farm.Client(url) as client:
        client.nodes()


def connect_broker(url):
    with create_celery_app(StoreAddress.parse(url)).connection() as connection:
        connection.ensure_connection(max_retries=0)


def test_url_alone_lets_a_node_and_a_client_connect(tmp_path):
    port = find_free_port()
    run_farm("up", "--no-node", "--listen", f"127.0.0.1:{port}")
    url = run_farm("url").stdout.strip()
    remote_url = url.replace("rediss://", "REDISS://").replace("127.0.0.1", "localhost")
    environment = os.environ | {"FARM_URL": remote_url, "FARM_HOME": str(tmp_path / "remote")}
    run_farm("node", "start", "--detach", "--slots", "1", env=environment)
    assert run_farm("run", "--", "echo", "hello", env=environment).stdout == "hello\n"
    run_farm("backup", "copy.rdb", env=environment)
    with pytest.raises(farm.UnreachableError):
        connect_client(f"redis://:{settings.get_embedded_password()}@127.0.0.1:{port}")
    with pytest.raises(farm.UnreachableError, match="not trusted"):
        connect_client(url.partition("?")[0])


@pytest.mark.parametrize("connect", [connect_client, connect_broker])
def test_password_is_not_sent_to_a_server_with_another_certificate(connect):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ensure_certificate())
    context.num_tickets = 0

    def receive_request(listener):
        with listener, context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            return connection.recv(1000)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.settimeout(60)
    url = f"rediss://:secret@127.0.0.1:{listener.getsockname()[1]}/0?ssl_fingerprint={'0' * 64}"
    with ThreadPoolExecutor() as pool:
        request = pool.submit(receive_request, listener)
        with pytest.raises((farm.UnreachableError, OperationalError), match="ssl_fingerprint"):
            connect(url)
        assert request.result() == b""


def test_listener_switches_between_tls_and_plain_tcp():
    first, second = (f"127.0.0.1:{find_free_port()}" for _ in range(2))
    lifecycle.start_farm(node=False)
    for address, tls in [(first, False), (first, True), (first, False), (second, True), (first, True)]:
        lifecycle.start_farm(listen=address, tls=tls)
        url = lifecycle.get_public_url()
        assert url.startswith("rediss://" if tls else "redis://")
        connect_client(url)
    lifecycle.stop_farm()
    lifecycle.start_farm(node=False, listen=first)
    assert lifecycle.get_public_url() == url
    connect_client(url)


def test_saved_options_without_tls_key_keep_plain_listener():
    options = f'{{"slots": null, "node": false, "listen": "127.0.0.1:{find_free_port()}"}}'
    (settings.get_host_home() / "plan.json").write_text(options)
    assert "without TLS" in run_farm("up").stderr
    connect_client(lifecycle.get_public_url())
