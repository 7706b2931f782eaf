"""Run the commands in docs/cluster.md, the systemd units and the Compose file, without systemd or Docker."""

import base64
import configparser
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from tests.support.cluster import FARM, is_alive
from tests.support.hosts import Hosts
from tests.support.manual import ROOT
from tests.support.tools import find_compose_command
from tests.support.waiting import wait_until
from workers import processes

WAITING_SCRIPT = "echo $$ >> ~/started; until [ -e ~/finish ]; do sleep 0.05; done; echo finished"


def read_guide_commands(heading):
    """Return the first shell block under `heading` in docs/cluster.md."""
    text = (ROOT / "docs/cluster.md").read_text()
    return re.search(rf"^#+ {heading}\n.*?^```sh\n(.*?)^```", text, re.M | re.S)[1]


def read_unit(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(ROOT / f"config/systemd/farm-{name}.service")
    return parser["Service"]


def install_command(home):
    (home / "farm-env/bin").mkdir(parents=True)
    (home / "farm-env/bin/farm").symlink_to(FARM)


@pytest.fixture
def make_hosts(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *names: stack.enter_context(contextlib.closing(Hosts(tmp_path / "site", names)))


def test_cluster_guide_works_without_shared_file_system(make_hosts, tmp_path):
    compute_hosts = ["calc1", "calc2", "calc3"]
    hosts = make_hosts("head", *compute_hosts)
    for name in hosts.pids:
        install_command(hosts.get_home(name))

    def build_shell_command(commands):
        # Hosts are isolated from each other, so the shell runs outside them and enters one for each command.
        logins = "".join(
            f'{name}) {shlex.join(hosts.get_command_prefix(name))} bash -c "$2";; ' for name in compute_hosts
        )
        stubs = f"""
            farm() {{ {shlex.join(hosts.get_command_prefix("head"))} farm "$@"; }}
            ssh() {{ case $1 in {logins} esac; }}
            srun() {{
                shift 2
                ssh calc1 "SLURMD_NODENAME=calc1 SLURM_JOB_ID=77 ${{*@Q}}"
            }}
        """
        return ["bash", "-ec", stubs + commands]

    def run_commands(commands):
        return subprocess.run(
            build_shell_command(commands), cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def list_nodes():
        return {
            node["name"]: node for node in map(json.loads, run_commands("farm nodes --json").splitlines())
        }

    (tmp_path / "hosts").write_text("\n".join(compute_hosts))
    ran = re.findall(r"task (\d+) ran on (\w+)", run_commands(read_guide_commands("Start")))
    assert sorted(int(index) for index, _ in ran) == list(range(1, 21))
    assert {node for _, node in ran} == set(compute_hosts)
    assert not list(hosts.get_home("head").rglob("nodes"))

    job = run_commands(f"farm submit --node calc2 --shell {shlex.quote(WAITING_SCRIPT)}").strip()
    wait_until((hosts.get_home("calc2") / "started").exists)
    before = list_nodes()
    run_commands(read_guide_commands("Upgrade"))
    assert all(
        node["state"] == "up" and node["pid"] != before[name]["pid"] for name, node in list_nodes().items()
    )
    (hosts.get_home("calc2") / "finish").touch()
    assert run_commands(f"farm wait {job} && farm logs {job}").endswith("finished\n")
    assert len((hosts.get_home("calc2") / "started").read_text().split()) == 1

    with subprocess.Popen(
        build_shell_command(read_guide_commands("Inside a Slurm allocation"))
    ) as allocation:
        try:
            assert run_commands("farm run --group slurm --shell 'echo $FARM_NODE'") == "calc1-77\n"
            assert list_nodes()["calc1-77"]["expires_at"]
            run_commands("farm node stop calc1-77")
            assert allocation.wait(60) == 0
        finally:
            allocation.kill()
    assert run_commands("farm logs last") == "calc1-77\n"
    run_commands(read_guide_commands("Stop"))
    assert hosts.run("calc1", "FARM_URL=$(cat farm.url) farm nodes", check=False) is None


def test_systemd_restart_keeps_tasks_running_and_stop_requeues_them(make_hosts):
    hosts = make_hosts("head")
    home = hosts.get_home("head")
    install_command(home)
    (home / "farm").mkdir()
    (home / "farm-store").mkdir()
    (home / "farm/redis.conf").write_text((ROOT / "config/redis.conf").read_text() + "requirepass word\n")
    variables = {"FARM_URL": "redis://:word@127.0.0.1:6379"}

    def start_service(name):
        line = re.sub("%[hES]", str(hosts.home), read_unit(name)["ExecStart"])
        return hosts.start(
            "head", re.sub(r"\$\w+", "--slots 1" * (name == "node"), line).split(), **variables
        )

    def run_farm(arguments, check=True):
        return hosts.run("head", f"farm {arguments}", check, **variables)

    def signal_node(service, setting):
        processes.send_signals(
            processes.list_children(service.pid), signal.Signals[read_unit("node")[setting]]
        )
        assert service.wait(60) == 0

    start_service("store")
    wait_until(lambda: run_farm("nodes", check=False) is not None, "the store")
    start_service("server")
    wait_until(lambda: " free, no port" in run_farm("doctor"), "the server")
    node = start_service("node")
    run_farm(f"submit --shell {shlex.quote(WAITING_SCRIPT)}")
    wait_until((home / "started").exists)
    node_pids = processes.list_process_trees(processes.list_children(node.pid))
    assert read_unit("node")["KillMode"] == "process"
    signal_node(node, "RestartKillSignal")
    assert any(map(is_alive, node_pids))
    node = start_service("node")
    (home / "finish").touch()
    run_farm("wait 1")
    assert json.loads(run_farm("tasks 1 --json"))["attempt"] == 1

    (home / "finish").unlink()
    run_farm(f"submit --shell {shlex.quote(WAITING_SCRIPT)}")
    wait_until(lambda: len((home / "started").read_text().split()) == 2)
    signal_node(node, "KillSignal")
    assert json.loads(run_farm("status 2 --json"))["counts"] == {"queued": 1}


def test_each_compose_service_runs_and_passes_its_health_check(make_hosts, tmp_path):
    command = [
        *find_compose_command(),
        "--file",
        ROOT / "docker-compose.yml",
        "--env-file",
        os.devnull,
        "config",
        "--format=json",
    ]
    secrets = {"FARM_STORE_PASSWORD": "0123abcd", "FARM_MONITOR_PASSWORD": "4567cdef"}
    for name, value in secrets.items():
        assert subprocess.run(command, env=os.environ | {name: value}, capture_output=True).returncode
    text = subprocess.run(
        command, env=os.environ | secrets, capture_output=True, text=True, check=True
    ).stdout
    services = json.loads(text.replace("$$", "$"))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }

    hosts = make_hosts(*services)
    mounts = {"/etc/farm/redis.conf": str(ROOT / "config/redis.conf"), "/data": str(hosts.home)}

    def run_commands(name, script, check=True):
        return hosts.run(name, script, check, **services[name]["environment"])

    def is_healthy(name):
        kind, *arguments = services[name]["healthcheck"]["test"]
        return (
            run_commands(name, arguments[0] if kind == "CMD-SHELL" else shlex.join(arguments), check=False)
            is not None
        )

    for names in (["redis"], ["server", "flower", "node-a", "node-b"]):
        assert not any(map(is_healthy, names[:2]))
        for name in names:
            arguments = [
                re.sub("|".join(mounts), lambda path: mounts[path[0]], argument)
                for argument in services[name]["command"]
            ]
            hosts.start(name, arguments, **services[name]["environment"])
        for name in names:
            wait_until(lambda name=name: is_healthy(name), f"{name} to be healthy")
    assert run_commands("node-a", "farm run --group long -- uname -n") == "node-b\n"
    wait_until(lambda: list(hosts.get_home("server").rglob("blobs/*/logs/1/*.log")), "shipped output")
    assert "NOAUTH" in hosts.run("node-a", "redis-cli -h redis ping")
    assert list(hosts.get_home("redis").rglob("*.aof"))
    login = base64.b64encode(b"farm:4567cdef").decode()
    fetch = "import sys, urllib.request as u; print(u.urlopen(u.Request(sys.argv[1], None, {%s})).read())"
    assert "uname" in run_commands(
        "node-a",
        shlex.join(
            ["python", "-c", fetch % f"'Authorization': 'Basic {login}'", "http://flower:5555/jobs/1"]
        ),
    )
