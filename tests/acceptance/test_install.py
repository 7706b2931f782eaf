"""Test the built wheel and the search for a Redis server. scripts/check-install tests real installations."""

import os
import socket
import subprocess
import sys
import zipfile

import pytest

from farm.embedded.redis_binary import find_server
from farm.errors import RefusedError
from tests.support.manual import ROOT


def write_fake_server(path, version):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'Server v={version} sha=00000000:0 bits=64'\n")
    path.chmod(0o755)
    return str(path)


def test_built_wheel_is_complete_and_runs_outside_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    names = sorted(path.name for path in site.iterdir() if path.suffix != ".dist-info")
    assert names == ["_farm_command.py", "farm", "farm_pickling", "workers"]
    [entry_points] = site.glob("*.dist-info/entry_points.txt")
    assert "farm = _farm_command:main" in entry_points.read_text()
    scripts = [path.relative_to(ROOT) for path in ROOT.glob("farm/**/*.lua")]
    assert scripts
    assert [script for script in scripts if not (site / script).exists()] == []

    (tmp_path / "job").mkdir()
    for module in ("farm", "workers", "redis", "typer"):
        (tmp_path / f"job/{module}.py").write_text("raise SystemExit('imported a module of the job')")
    environment = {
        **os.environ,
        "PYTHONPATH": f"{tmp_path / 'job'}:{site}",
        "FARM_URL": "",
        "FARM_HOME": str(tmp_path / "home"),
        "XDG_CONFIG_HOME": str(tmp_path / "config"),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)

    def run_farm(*arguments):
        command = [sys.executable, "-P", "-c", "from _farm_command import main; main()", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True
        ).stdout

    try:
        output = run_farm("run", "--array", "1-2", "--", "echo", "hello", "{index}")
    finally:
        run_farm("down", "--now")
    assert sorted(output.splitlines()) == [b"hello 1", b"hello 2"]
    assert (site / "workers/__pycache__").exists(), "the node ran from the checkout"


def test_outdated_server_is_skipped(tmp_path, monkeypatch):
    write_fake_server(tmp_path / "first/redis-server", "6.2.14")
    valkey = write_fake_server(tmp_path / "second/valkey-server", "8.1.0")
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second")
    assert find_server() == valkey
    newer = write_fake_server(tmp_path / "second/redis-server", "10.0.1")
    assert find_server() == newer


def test_missing_server_without_network_gives_installation_instructions(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    # A bound port that is not listening simulates a network outage.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(RefusedError, match="apt install redis-server") as error:
            find_server()
    assert len(str(error.value).splitlines()) == 2
