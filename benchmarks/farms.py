"""A new embedded farm with default settings, for one case."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import redis

from benchmarks.bench import Bench, Stopwatch, require
from farm import Client, Selection

FARM_PROGRAM = str(Path(sys.executable).with_name("farm"))


@dataclass
class Farm:
    """A running farm, with access through the CLI and the Python client."""

    environment: dict[str, str]
    client: Client
    redis: redis.Redis
    """A direct connection for reading Redis statistics."""

    def run_cli(self, *arguments: str) -> str:
        """Run `farm` with these arguments and return its stdout."""
        return _run_cli(self.environment, *arguments)


@contextlib.contextmanager
def start_farm(bench: Bench, slots: int) -> Iterator[Farm]:
    """Start a farm with one node of `slots` slots, or only the store if `slots` is 0."""
    home = tempfile.mkdtemp(prefix="farm-", dir=bench.directory)
    environment = {**os.environ, "FARM_HOME": home, "FARM_URL": "", "XDG_CONFIG_HOME": home}
    environment["FARM_SOCKET"] = ""  # A benchmark must not use or create the socket of this host.
    try:
        _run_cli(environment, "up", f"--slots={slots}" if slots else "--no-node")
        url = _run_cli(environment, "url")
        with contextlib.closing(Client(url)) as client, redis.Redis.from_url(url) as server:
            yield Farm(environment, client, server)
            require(not (violations := client.check()), f"the store's invariants hold, but {violations[:3]}")
    finally:
        _run_cli(environment, "down", "--now")


def require_task_state(selection: Selection, state: str, total: int) -> None:
    """Raise IncompleteWorkError unless `selection` consists of `total` tasks in `state`."""
    counts = selection.progress().counts
    require(counts == {state: total}, f"{total} tasks are {state}, not {counts}")


def time_command_ms(command: list[str], environment: dict[str, str]) -> float:
    """Return the duration of `command` in milliseconds. It must succeed and write to stdout."""
    with Stopwatch() as stopwatch:
        process = subprocess.run(command, env=environment, capture_output=True, check=True)
    require(process.stdout, f"{command} writes to stdout")
    return 1000 * stopwatch.seconds


def _run_cli(environment: dict[str, str], *arguments: str) -> str:
    process = subprocess.run([FARM_PROGRAM, *arguments], env=environment, capture_output=True, text=True)
    require(process.returncode == 0, f"farm {' '.join(arguments)} succeeds: {process.stderr.strip()}")
    return process.stdout.strip()
