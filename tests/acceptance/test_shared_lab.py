"""Run docs/shared.md on three hosts in network namespaces, with real accounts."""

import json
import shlex
import subprocess
from contextlib import closing

from tests.support.hosts import Hosts
from tests.support.manual import read_code_blocks


def test_the_manual_sets_up_a_three_node_lab(accounts):
    root_commands, user_commands = read_code_blocks("shared.md", "sh")
    with closing(Hosts(accounts.directory / "lab", ["head", "calc1", "calc2"])) as hosts:
        # Each host has its own directory at this path.
        variables = {
            "FARM_SOCKET": hosts.directory / "run/farm.sock",
            "FARM_SERVICE_HOME": hosts.directory / "service",
            "FARM_SERVICE_USER": accounts.create_service_user(),
        }
        logins = {name: shlex.join(hosts.get_command_prefix(name, **variables)) for name in hosts.pids}
        # The hosts are isolated from each other, so the shell runs outside them and enters one per command.
        cases = "".join(f'{name}) {login} bash -c "$2";; ' for name, login in logins.items())
        stubs = f'farm() {{ {logins["head"]} farm "$@"; }}\nssh() {{ case $1 in {cases} esac; }}\n'
        script = stubs + root_commands.replace("@ops", f"@{accounts.admin_group}")
        subprocess.run(["bash", "-ec", script], check=True, timeout=100)

        def run_as(user, host, commands, check=True):
            return hosts.run(
                host, shlex.join([*user.command_prefix, "bash", "-ec", commands]), check, **variables
            )

        alice, bob = accounts.alice, accounts.bob
        output = run_as(alice, "calc1", user_commands)
        assert alice.name in output.splitlines()
        assert output.splitlines()[-1].split()[-4:-1] == [alice.name, "cancel", "2"]
        nodes = map(json.loads, run_as(bob, "calc2", "farm nodes --json").splitlines())
        assert {node["name"]: node["state"] for node in nodes} == dict.fromkeys(hosts.pids, "up")
        for command in ("farm logs 1", "farm node drain calc1", f"cat {hosts.home}/farm.url"):
            assert run_as(bob, "calc2", command, check=False) is None
        assert run_as(accounts.admin, "calc2", "farm logs 1") == f"{alice.name}\n"
