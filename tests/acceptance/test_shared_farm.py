"""A shared farm's server, used by real accounts through the installed command."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, closing
from urllib.parse import urljoin

import psutil
import pytest

import farm
import workers.accounts
from farm.client.socket_transport import SocketTransport
from farm.model import limits
from farm.protocol import codec
from farm.protocol.framing import HEADER, FrameKind, pack_frame, read_frame
from farm.protocol.identity import GetIdentity
from tests.support.shared_farm import FARM, SharedFarm
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def lab(accounts):
    """A farm with one node. Job 1 ran before the conversion, and the URL of that time is `old_url`."""
    with closing(SharedFarm(accounts)) as lab:
        lab.run("up", "--slots", "1", FARM_SOCKET="")
        lab.run("run", "--", "echo", "history", FARM_SOCKET="", LOGNAME=accounts.alice.name)
        lab.old_url = lab.run("url", FARM_SOCKET="").stdout.strip()
        lab.run("backup", lab.directory / "old.rdb", FARM_SOCKET="")
        lab.run("up", "--shared")
        lab.run("config", "set", "admins", f"@{accounts.admin_group}")
        yield lab


def test_conversion_keeps_history_and_revokes_the_old_url(lab, accounts):
    assert lab.run("logs", 1, user=accounts.alice).stdout == "history\n"
    assert "refused the login" in lab.run("status", FARM_URL=lab.old_url, check=False).stderr


def test_redis_and_the_server_run_as_the_service_account(lab):
    for role in ("store", "server"):
        process = psutil.Process(lab.get_process(role).pid)
        assert process.username() == lab.service_user
        assert 0 not in (*process.uids(), *process.gids())


def test_identity_comes_from_the_kernel(lab, accounts):
    alice, bob, admin = accounts.alice, accounts.bob, accounts.admin
    code = f"""
import os
os.environ["USER"] = os.environ["LOGNAME"] = {alice.name!r}
print(farm.Client().submit(["true"], hold=True).status().owner)
try:
    print(farm.Client(owner={alice.name!r}).submit(["true"], hold=True).status().owner)
except farm.PermissionDeniedError:
    print("denied")
"""
    assert lab.run_python(code, bob).split() == [bob.name, "denied"]
    assert lab.run_python(code, admin).split() == [admin.name, alice.name]
    identity = json.loads(lab.run("whoami", "--json", user=admin).stdout)
    assert (identity["user"], identity["uid"], identity["role"]) == (admin.name, admin.uid, "administrator")


def test_only_the_owner_or_an_administrator_cancels(lab, accounts):
    job_id = lab.run("submit", "--hold", "--", "echo", "secret-word", user=accounts.alice).stdout.strip()
    for command in (["cancel", job_id], ["url"], ["down"], ["config", "set", "admins", accounts.bob.name]):
        result = lab.run(*command, user=accounts.bob, check=False)
        assert (result.returncode, result.stdout) == (2, "")
        assert "permission denied" in result.stderr
    lab.run("cancel", job_id, user=accounts.admin)
    shown = lab.run("show", job_id, user=accounts.bob).stdout
    assert accounts.admin.name in shown
    assert "secret-word" not in shown
    assert f"cancelled by {accounts.admin.name}" in lab.run("why", job_id, user=accounts.alice).stdout
    assert accounts.admin.name in lab.run("audit", job_id, user=accounts.alice).stdout


def test_tasks_and_calls_run_as_the_submitter_and_can_use_the_farm(lab, accounts):
    code = """
import os
job = farm.Client().submit(shell='id -un; echo "url=$FARM_URL"; farm run -- id -un', stdout="nested.out")
assert job.wait().succeeded
with farm.Executor() as executor:
    print(executor.submit(os.getuid).result())
"""
    alice = accounts.alice
    assert lab.run_python(code, alice).split() == [str(alice.uid)]
    assert (alice.home / "nested.out").read_text().split() == [alice.name, "url=", alice.name]


def test_output_files_are_read_with_the_owners_privileges(lab, accounts):
    alice, secret = accounts.alice, lab.host_home / "password"
    job_id = lab.run("submit", "-o", "link.out", "--", "echo", "mine", user=alice).stdout.strip()
    lab.run("wait", job_id, user=alice)
    assert lab.run("logs", job_id, user=alice).stdout == "mine\n"
    alice.run("ln", "-sf", secret, "link.out")
    url = lab.run("url").stdout.strip()
    for reader in ({"user": alice}, {"FARM_URL": url}):
        result = lab.run("logs", job_id, check=False, **reader)
        assert (result.stdout, result.returncode) == ("", 3)


def test_a_read_timeout_is_not_the_end_of_an_output_file(accounts, monkeypatch):
    monkeypatch.setattr(workers.accounts, "_READ_TIMEOUT_SECONDS", 0)
    with pytest.raises(farm.UnreachableError, match="timed out"):
        workers.accounts.read_block_as(None, (accounts.alice.name, accounts.alice.uid), "/dev/zero", 0, 2**20)


def test_values_of_ignored_options_are_private(lab, accounts):
    options = ["-h", "-terse", "-ac", "token=secret-word", "-b", "y", "true"]
    job_id = lab.run("qsub", *options, user=accounts.alice).stdout.strip()
    assert "secret-word" in lab.run("show", job_id, user=accounts.alice).stdout
    for command in (["show"], ["show", "--json"], ["qstat", "-j"]):
        assert "secret-word" not in lab.run(*command, job_id, user=accounts.bob).stdout


def open_connection(lab):
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(lab.socket)
    return peer


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (HEADER.pack(FrameKind.REQUEST, 2**60), "a shared farm accepts 256M"),
        (pack_frame(FrameKind.REQUEST, b"\xc1"), "malformed request"),
        (pack_frame(FrameKind.ITEM), "malformed request"),
    ],
)
def test_bad_frames_get_an_error(lab, data, message):
    with open_connection(lab) as peer, peer.makefile("rb") as reader:
        peer.sendall(pack_frame(FrameKind.HELLO) + data)
        assert read_frame(reader)[0] == FrameKind.END
        assert message in str(codec.decode_error(read_frame(reader)[1]))


def test_one_users_connections_do_not_block_another_user(lab, accounts):
    with ExitStack() as stack:
        for _ in range(limits.USER_CONNECTIONS):
            peer = stack.enter_context(open_connection(lab))
            peer.sendall(pack_frame(FrameKind.HELLO) + HEADER.pack(FrameKind.REQUEST, 100))
            peer.recv(HEADER.size)
        with pytest.raises(farm.RefusedError, match="already have 512 connections"):
            SocketTransport(lab.socket).send(GetIdentity())
        assert accounts.bob.name in lab.run("whoami", user=accounts.bob).stdout
    wait_until(lambda: lab.run("whoami", check=False).returncode == 0)


def test_a_client_survives_a_restart_of_the_server(lab):
    with closing(SocketTransport(lab.socket)) as transport:
        assert transport.send(GetIdentity()).is_admin
        server = lab.get_process("server")
        children = psutil.Process(server.pid).children()
        os.kill(server.pid, signal.SIGTERM)
        server.wait(30)
        assert not any(child.is_running() for child in children)
        assert transport.send(GetIdentity()).is_admin


def sign_in(lab, user):
    """Return a function that sends a request as `user`, and returns the status and the body."""
    link = lab.run("monitor", "--login", user=user).stdout.strip()
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
    )

    def send_request(path, data=None, **headers):
        try:
            response = opener.open(urllib.request.Request(urljoin(link, path), data, headers))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    assert send_request("/jobs")[0] == 401
    assert [send_request(link)[0] for _ in range(2)] == [200, 401]
    return send_request


def test_the_monitor_applies_the_same_rules(lab, accounts):
    arguments = ["submit", "--hold", "--grid", "x=secret-value", "--", "echo", "secret-word", "{x}"]
    page = "/jobs/" + lab.run(*arguments, user=accounts.alice).stdout.strip()
    command = [FARM, "monitor", "--port", "0"]
    with subprocess.Popen(command, env=lab.environment, stdout=subprocess.PIPE) as monitor:
        try:
            assert monitor.stdout.readline()
            alice, bob, admin = (
                sign_in(lab, user) for user in (accounts.alice, accounts.bob, accounts.admin)
            )
            assert "secret-word" in alice(page)[1]
            assert "secret-value" in admin(f"{page}/main/1")[1]
            assert (bob(page)[0], "secret" in bob(page)[1], bob("/nodes")[0]) == (200, False, 200)
            assert alice("/jobs/1/main/1/output")[0] == 200
            private_paths = [f"{page}/main/1", f"{page}/analysis", "/jobs/1/main/1/output"]
            flower_paths = ["/tasks", "/tasks/datatable", "/api/tasks", "/workers", "/worker/n1", "/broker"]
            assert {bob(path)[0] for path in private_paths + flower_paths} == {403}
            assert admin("/tasks")[0] == 200
            assert alice(f"{page}/cancel", b"", Origin="http://localhost:1")[0] == 403
            assert [user(f"{page}/cancel", b"")[0] for user in (bob, alice)] == [403, 200]
        finally:
            monitor.terminate()


def test_other_schedulers_options_pass_the_servers_validation(lab, accounts):
    script = accounts.alice.home / "job.sh"
    script.write_text("#!/bin/sh\ntrue\n")
    script.chmod(0o644)
    slurm = ["--hold", "--array=1-4%2", "--mem=100M", "--time=10", "--signal=B:USR1@60", "-o", "%A_%a.out"]
    lab.run("sbatch", *slurm, script, user=accounts.alice)
    lab.run("qsub", "-h", "-t", "1-3", "-l", "h_rt=60,h_vmem=1G", "-cwd", script, user=accounts.alice)


def test_only_the_owners_client_opens_an_output_file_of_a_stopped_node(lab, accounts):
    alice = accounts.alice
    job_id = lab.run("submit", "-o", "kept.out", "--", "echo", "kept", user=alice).stdout.strip()
    lab.run("wait", job_id, user=alice)
    lab.run("node", "stop", os.uname().nodename)
    assert lab.run("logs", job_id, user=alice).stdout == "kept\n"
    result = lab.run("logs", job_id, check=False)
    assert (result.stdout, result.returncode) == ("", 3)
    lab.run("down")
    lab.run("up")


def test_the_mode_survives_a_restart_and_an_older_backup(lab, accounts):
    lab.run("down", "--now")
    result = lab.run("submit", "--", "true", user=accounts.bob, check=False)
    assert result.returncode == 3
    assert "the shared farm at" in result.stderr
    lab.run("restore", lab.directory / "old.rdb")
    lab.run("up", "--slots", "1")
    assert lab.run("run", "--", "id", "-un", user=accounts.bob).stdout.strip() == accounts.bob.name
