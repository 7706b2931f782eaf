"""Test file permissions, the secrecy of passwords, JSON-only Celery and the manual's TLS instructions."""

import base64
import json
import os
import pickle
import re
import socket
import stat
import subprocess
from pathlib import Path

import pytest

import farm
from farm.embedded import lifecycle, settings
from farm.embedded.processes import Process
from farm.endpoint.address import CELERY_PREFIX, DISPATCH_TASK
from tests.support.cluster import FARM, find_processes_with
from tests.support.manual import read_code_blocks
from tests.support.waiting import wait_until


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(FARM).parent}:{os.environ['PATH']}")
    yield tmp_path / "home"
    lifecycle.stop_farm("now")


def run_shell(script, check=True):
    result = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, timeout=90)
    assert not (check and result.returncode), result.stderr
    return result.stdout + result.stderr


def test_state_is_private_and_no_secret_is_shown(home, monkeypatch):
    secret = os.urandom(8).hex()
    monkeypatch.setenv("TOKEN", secret)
    line = 'echo "${#TOKEN}"; touch began; until [ -e gate ]; do sleep 0.02; done; exit 1'
    output = run_shell(f"umask 0; farm submit --env OTHER=$TOKEN --shell '{line}'")
    wait_until(Path("began").exists)
    command_lines = ""
    store = Process.from_pid_file(settings.get_host_home(), "store")
    for pid in (store.pid, *find_processes_with(f"FARM_HOME={home}")):
        command_lines += run_shell(f"cat /proc/{pid}/cmdline", check=False)
    assert "redis" in command_lines and "workers" in command_lines
    # Kill the store, because the resulting log messages contain its address.
    run_shell(f"kill -9 {store.pid}; farm up; touch gate")
    queries = ("wait 1", "logs 1", "show 1", "show 1 --json", "why 1", "events 1 --json", "doctor")
    output += run_shell("".join(f"farm {query} || true\n" for query in queries))
    output += run_shell("FARM_URL=$(farm url)-gone farm status", check=False)
    assert "\n16\n" in output and "does not answer" in output

    for text in (output, command_lines, *(path.read_text(errors="replace") for path in home.rglob("*.log"))):
        assert secret not in text and settings.get_embedded_password() not in text
    assert not [path for path in (home, *home.rglob("*")) if stat.S_IMODE(path.lstat().st_mode) & 0o077]


class Marker:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)


def test_celery_rejects_pickle_and_keeps_running(one_node):
    message = {
        "body": base64.b64encode(pickle.dumps(([Marker(), "1:1", 0], {}, {}))).decode(),
        "content-type": "application/x-python-serialize",
        "content-encoding": "binary",
        "headers": {"task": DISPATCH_TASK, "id": "p"},
        "properties": {
            "body_encoding": "base64",
            "delivery_tag": "p",
            "delivery_info": {"exchange": "", "routing_key": "node.n1"},
        },
    }
    one_node.server.redis.lpush(f"{CELERY_PREFIX}node.n1", json.dumps(message))
    wait_until(lambda: "Refusing to deserialize" in one_node.read_node_log("n1"))
    assert one_node.client.submit(["true"]).wait(timeout=60).succeeded
    assert not Path("unpickled").exists()
    # Clear the expected traceback, since the fixture fails on any traceback in a node's log.
    (one_node.directory / "n1.log").write_text("")


def test_tls_instructions_in_manual_work(home):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    commands = "".join(read_code_blocks("security.md", "sh"))
    substitutions = {"head": "localhost", "0.0.0.0": "127.0.0.1", "6391": str(port), "/etc": str(home)}
    assert "hello\n" in run_shell(
        re.sub("|".join(map(re.escape, substitutions)), lambda word: substitutions[word[0]], commands)
    )

    url = Path("farm.url").read_text().strip()
    unknown_authority, other_name = url.partition("?")[0], url.replace("localhost", "127.0.0.1")
    no_verification = "ssl_cert_reqs=none&ssl_check_hostname=false"
    for bad in (
        unknown_authority,
        f"{unknown_authority}?{no_verification}",
        other_name,
        f"{other_name}&{no_verification}",
    ):
        with farm.Client(bad) as client, pytest.raises(farm.UnreachableError, match="certificate") as error:
            client.nodes()
        assert settings.get_embedded_password() not in str(error.value)
