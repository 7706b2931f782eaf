"""On a shared farm, a node runs tasks and opens their files as the submitter."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import farm
from farm.store.connection import StoreConnection
from farm.store.sharing import share_farm
from tests.support.cluster import Cluster, is_alive
from tests.support.server import RedisServer
from tests.support.waiting import wait_until


class SharedFarm:
    """A shared farm with one node, which root starts with a supplementary group and an open descriptor."""

    def __init__(self, cluster, stack):
        self.cluster, self._stack = cluster, stack

    def connect(self, name):
        return self._stack.enter_context(farm.Client(self.cluster.url, owner=name))

    def submit(self, account, line, **options):
        return self.connect(account.name).submit(shell=line, **({"cwd": str(account.home)} | options))

    def run(self, account, line, **options):
        """Run a shell line, and return its task and its output."""
        job = self.submit(account, line, **options)
        job.wait(timeout=60)
        return next(iter(job.tasks())), read_output(job)


def read_output(job):
    return b"".join(output.data for output in job.output(streams=["stdout", "stderr"])).decode()


def wait_for_pid(path):
    return int(wait_until(lambda: path.exists() and path.read_text(), f"a pid in {path}"))


@pytest.fixture(scope="module")
def lab(accounts, tmp_path_factory):
    server, directory = RedisServer(), tmp_path_factory.mktemp("farm")
    with ExitStack() as stack:
        stack.callback(server.close)
        connection = StoreConnection(server.url)
        share_farm(connection)
        connection.close()
        cluster = Cluster(server, stack.enter_context(farm.Client(server.url)), directory)
        environment = {"FARM_URL": server.url, "FARM_HOME": str(directory), "FARM_SOCKET": "/run/lab.sock"}
        prefix = [
            "setpriv",
            f"--groups={accounts.admin.gid}",
            "bash",
            "-c",
            'exec "$@" 7</etc/shadow',
            "bash",
        ]
        stack.callback(cluster.kill_nodes)
        cluster.start_node("n1", 1, env=environment, prefix=prefix)
        yield SharedFarm(cluster, stack)
        assert cluster.get_node("n1").state == "up"
        cluster.nodes["n1"].terminate()
        cluster.nodes["n1"].wait(60)
        assert cluster.client.check() == []
        assert "Traceback" not in cluster.read_node_log("n1"), cluster.read_node_log("n1")
        assert not [path for path in Path("/tmp").glob("farm-*") if path.lstat().st_uid == accounts.alice.uid]


@pytest.fixture(autouse=True)
def read_files_through_node(monkeypatch):
    """A client would open a file on its own host by itself, and this one is root."""
    monkeypatch.setattr("farm.store.logs.NodeFiles.is_local", lambda *_: False)


def test_tasks_have_exactly_their_submitters_ids_and_groups(lab, accounts):
    for account in (accounts.alice, accounts.bob, accounts.alice):
        line = "id -u; id -g; id -G | xargs -n1 | sort; grep -E '^(Uid|Gid|CapPrm|CapEff)' /proc/self/status"
        assert lab.run(account, line)[1] == account.run("bash", "-c", line).stdout


def test_launcher_is_reused_until_the_groups_change(lab, accounts):
    carol, group = accounts.create_user("carol"), accounts.create_group("new")
    assert lab.run(carol, "echo $PPID")[1] == lab.run(carol, "echo $PPID")[1]
    subprocess.run(["usermod", "--append", "--groups", group, carol.name], check=True)
    assert group in lab.run(carol, "id -Gn")[1].split()


def test_output_result_script_and_tmpdir_belong_to_the_submitter(lab, accounts):
    alice, script = accounts.alice, accounts.alice.home / "job.sh"
    script.write_text('echo \'{"x": 1}\' > "$FARM_RESULT"\nstat -c %U "$0" "$TMPDIR" "$FARM_RESULT"\n')
    job = lab.connect(alice.name).submit(script=script, cwd=alice.home, stdout="out/{index}", tmpdir=True)
    job.wait(timeout=60)
    assert read_output(job).split() == [alice.name] * 3
    assert [row["x"] for row in job.results()] == [1]
    assert {path.stat().st_uid for path in (alice.home / "out", *alice.home.glob("out/*"))} == {alice.uid}
    assert not list(alice.home.glob(".farm-*"))


@pytest.mark.parametrize("option", ["stdout", "stdin"])
def test_symlink_to_another_users_file_is_not_opened(lab, accounts, option):
    secret, link = accounts.bob.home / f"secret-{option}", accounts.alice.home / f"link-{option}"
    secret.write_text("secret")
    link.symlink_to(secret)
    task, output = lab.run(accounts.alice, "cat", **{option: str(link)})
    assert (task.reason, output, secret.read_text()) == ("launch", "", "secret")
    assert "Permission denied" in task.attempts[-1].message


def test_result_and_output_file_replaced_by_symlinks_reveal_nothing(lab, accounts):
    secret = accounts.bob.home / "secret.json"
    secret.write_text('{"secret": 1}')
    line = f'ln -s {secret} "$FARM_RESULT"; ln -sf {secret} swapped-$FARM_JOB'
    job = lab.submit(accounts.alice, line, stdout="swapped-{job}")
    job.wait(timeout=60)
    assert not any("secret" in row for row in job.results())
    with pytest.raises(farm.FarmError, match="moved or deleted"):
        read_output(job)


def test_directory_under_a_closed_ancestor_is_not_entered_or_recorded(lab, accounts):
    directory = accounts.bob.home / "open"
    directory.mkdir(0o777)
    task, _ = lab.run(accounts.alice, "ls", cwd=str(directory))
    assert task.reason == "launch" and "Permission denied" in task.attempts[-1].message


def test_task_inherits_no_descriptor_or_url_and_cannot_inspect_its_launcher(lab, accounts):
    line = (
        "ls /proc/$$/fd; echo $FARM_SOCKET; env; ls /proc/$PPID/fd; cat /proc/$PPID/environ /proc/$PPID/mem"
    )
    _, output = lab.run(accounts.alice, line, merge_stderr=True)
    assert output.split()[:4] == ["0", "1", "2", "/run/lab.sock"]
    assert lab.cluster.server.socket not in output
    assert output.count("Permission denied") == 3


def test_loader_variables_of_a_job_reach_only_its_task(lab, accounts):
    pid_file = accounts.bob.home / "preload-pid"
    variables = {"LD_PRELOAD": "/missing/library.so", "PYTHONPATH": str(accounts.bob.home)}
    job = lab.submit(accounts.bob, f"echo $PPID > {pid_file}", env=variables)
    job.wait(timeout=60)
    environment = Path(f"/proc/{wait_for_pid(pid_file)}/environ").read_text()
    assert not any(name in environment for name in (*variables, "FARM_URL"))
    assert "/missing/library.so" in read_output(job)
    assert "library.so" not in lab.cluster.read_node_log("n1")


def test_task_cannot_signal_its_runner(lab, accounts):
    task, output = lab.run(accounts.alice, "kill -0 $(awk '/^PPid/ {print $2}' /proc/$PPID/status)")
    assert task.state == "failed" and "Operation not permitted" in output


def test_task_that_keeps_stopping_its_launcher_still_times_out(lab, accounts):
    task, _ = lab.run(accounts.alice, "while :; do kill -STOP $PPID; sleep 0.01; done", time="0.5s")
    assert task.reason == "timeout"


def test_task_that_kills_its_launcher_is_killed_and_its_files_are_removed(lab, accounts):
    script = accounts.alice.home / "kill.sh"
    script.write_text('setsid sleep 600 & echo $! "${FARM_RESULT%/*}"; sleep 0.2; kill -KILL $PPID; wait\n')
    job = lab.connect(accounts.alice.name).submit(script=script, cwd=accounts.alice.home, no_rerun=True)
    job.wait(timeout=60)
    (task,), (pid, directory) = job.tasks(), read_output(job).split()
    assert task.reason == "lost" and "farm-launcher" in task.attempts[-1].message
    assert not (is_alive(pid) or os.path.exists(directory) or list(accounts.alice.home.glob(".farm-*")))
    assert lab.run(accounts.alice, "true")[0].state == "succeeded"


def test_killed_runner_leaves_no_process_or_file(lab, accounts):
    script, pid_file = accounts.bob.home / "long.sh", accounts.bob.home / "long-pid"
    script.write_text(f"echo $$ > {pid_file}; sleep 600\n")
    job = lab.connect(accounts.bob.name).submit(script=script, cwd=accounts.bob.home, no_rerun=True)
    pid = wait_for_pid(pid_file)
    for runner in lab.cluster.find_node_processes("n1", "runner"):
        os.kill(runner, signal.SIGKILL)
    job.wait(timeout=60)
    assert not (is_alive(pid) or list(accounts.bob.home.glob(".farm-*")))


def test_cancel_and_memory_limit_apply(lab, accounts):
    pid_file = accounts.alice.home / "cancel-pid"
    job = lab.submit(accounts.alice, f"echo $$ > {pid_file}; sleep 600")
    pid = wait_for_pid(pid_file)
    job.cancel()
    job.wait(timeout=60)
    assert not is_alive(pid)
    assert (
        lab.run(accounts.alice, "(head -c 80M /dev/zero; sleep 60) | tail", mem="20M")[0].reason == "memory"
    )


def test_hooks_run_as_the_submitter(lab, accounts, monkeypatch):
    monkeypatch.chdir(accounts.bob.home)
    hooks = {"node_prepare": "id -un >> hooks", "node_release": "id -un >> hooks"}
    lab.run(accounts.bob, "true", **hooks)
    assert (accounts.bob.home / "hooks").read_text().split() == [accounts.bob.name] * 2


def test_calls_run_as_the_submitter(lab, accounts, monkeypatch):
    monkeypatch.chdir(accounts.alice.home)
    # The user may be unable to follow symbolic links to the installation.
    monkeypatch.setattr("sys.executable", os.path.realpath(sys.executable))
    monkeypatch.setattr("sys.path", list(map(os.path.realpath, sys.path)))
    with farm.Executor(client=lab.connect(accounts.alice.name)) as pool:
        assert {future.result(60) for future in [pool.submit(os.getuid) for _ in range(200)]} == {
            accounts.alice.uid
        }
        assert pool.submit(bytes.upper, b"a" * 2**21).result(60) == b"A" * 2**21


def test_root_runs_no_task_until_it_is_configured(lab):
    client = lab.connect("root")
    job = client.submit(shell="id -u", cwd="/")
    wait_until(lambda: "system account root" in str(job.why()), "the placement reason")
    assert not next(iter(job.tasks())).attempts
    client.set_config("system_accounts", ["root"])
    job.wait(timeout=60)
    assert read_output(job) == "0\n"
    client.set_config("system_accounts", None)


def test_node_with_a_missing_account_or_another_uid_is_not_used(lab, accounts):
    cluster, passwd = lab.cluster, lab.cluster.directory / "passwd"
    lines = [line for line in Path("/etc/passwd").read_text().splitlines() if accounts.bob.name not in line]
    passwd.write_text("\n".join(lines).replace(f":x:{accounts.alice.uid}:", ":x:54321:") + "\n")
    prefix = ["unshare", "--mount", "sh", "-c", f'mount --bind {passwd} /etc/passwd && exec "$@"', "sh"]
    cluster.start_node("n2", 1, env={"FARM_URL": cluster.url}, prefix=prefix)
    reasons = {accounts.alice: "n2 has uid 54321", accounts.bob: "n2 has no account named"}
    for account, reason in reasons.items():
        anywhere = lab.submit(account, "true", array="1-20")
        pinned = lab.submit(account, "true", node="n2")
        wait_until(lambda job=pinned, reason=reason: reason in str(job.why()), reason)
        anywhere.wait(timeout=60)
        assert {(task.state, task.node, task.attempt) for task in anywhere.tasks()} == {
            ("succeeded", "n1", 1)
        }
        pinned.cancel()
    cluster.nodes["n2"].terminate()
    cluster.nodes["n2"].wait(60)
