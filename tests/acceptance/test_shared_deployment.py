"""Run the Compose profile and the system units of a shared farm, without Docker or systemd."""

import configparser
import json
import os
import shlex
import subprocess
import time
from contextlib import closing

import pytest

from tests.support.cluster import FARM
from tests.support.hosts import Hosts
from tests.support.manual import ROOT
from tests.support.tools import find_compose_command
from tests.support.waiting import wait_until


def read_compose_services():
    compose = find_compose_command()
    options = ["--file", ROOT / "docker-compose.yml", "--env-file", os.devnull, "--profile", "shared"]
    secrets = {"FARM_STORE_PASSWORD": "0123abcd", "FARM_MONITOR_PASSWORD": "4567cdef"}
    text = subprocess.check_output(
        [*compose, *options, "config", "--format=json"], env=os.environ | secrets, text=True
    )
    return json.loads(text.replace("$$", "$"))["services"]


def read_unit_command(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(ROOT / f"config/systemd/system/farm-{name}.service")
    return ["sh", "-c", "exec " + parser["Service"]["ExecStart"].replace("/opt/farm/bin/farm", FARM)]


@pytest.mark.timeout(300)
def test_compose_profile_and_system_units_form_one_shared_farm(accounts):
    services, directory = read_compose_services(), accounts.directory / "deployment"
    with closing(Hosts(directory, ["lab-head", "lab-node", "calc", "login"])) as hosts:
        join_directory, alice = directory.with_name("join"), accounts.alice
        join_directory.mkdir(0o700)
        variables = {
            "FARM_SOCKET": hosts.home / "farm.sock",
            "FARM_SERVICE_HOME": hosts.home / "service",
            "FARM_SERVICE_USER": accounts.create_service_user(),
        }

        def wait_for_command(name, line):
            """Each try starts an interpreter, so there is a delay between them."""
            wait_until(
                lambda: time.sleep(1) or hosts.run(name, line, False, **variables) is not None, line, 90
            )

        for name in ("lab-head", "lab-node"):
            *command, check = (
                word.replace("/join", str(join_directory))
                for word in (*services[name]["command"], services[name]["healthcheck"]["test"][1])
            )
            hosts.start(name, command, **variables)
            wait_for_command(name, check)
        url = (join_directory / "farm.url").read_text().strip()
        hosts.start(
            "calc", read_unit_command("node"), FARM_URL=url, FARM_NODE_OPTIONS="--slots 1", **variables
        )
        hosts.start("login", read_unit_command("server"), FARM_URL=url, **variables)
        wait_for_command("login", "farm nodes --csv | grep -q ^calc,up")
        for node in ("lab-node", "calc"):
            # The inner command reaches the farm through the socket of the task's node.
            line = f"farm run --node {node} -- sh -c 'id -un; uname -n; farm whoami; env'"
            output = hosts.run("login", f"{shlex.join(alice.command_prefix)} {line}", **variables)
            assert output.split()[:2] == [alice.name, node]
            assert "shared" in output and "FARM_URL" not in output
