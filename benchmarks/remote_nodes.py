"""A node with a private FARM_HOME, which ships its output to the head's TLS port."""

import socket
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.bench import Bench, require
from benchmarks.farms import FARM_PROGRAM, Farm

_TIMEOUT_SECONDS = 600


def start_remote_node(bench: Bench, farm: Farm, slots: int, *, ships: bool = True) -> Path:
    """Make `farm` listen on loopback, start the node `remote`, and return its FARM_HOME.

    Without `ships`, the node shares the head's FARM_HOME, so that it copies nothing.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    farm.run_cli("up", f"--listen=127.0.0.1:{port}")
    home = Path(tempfile.mkdtemp(dir=bench.directory) if ships else farm.environment["FARM_HOME"])
    # With another hostname, the node uses the head's port and not its Unix socket.
    rename_host = ["unshare", "--map-root-user", "--uts", "sh", "-c", 'hostname remote && exec "$@"', "-"]
    subprocess.run(
        [*rename_host, FARM_PROGRAM, "node", "start", "--detach", f"--slots={slots}"],
        env=farm.environment | {"FARM_HOME": str(home), "FARM_URL": farm.run_cli("url")},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return home


def wait_for_shipping(home: Path) -> None:
    """Wait until the node with the FARM_HOME `home` has deleted all its logs."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while any(home.glob("*/nodes/*/logs/*/*/*.log")):
        require(time.monotonic() < deadline, "the node ships its output")
        time.sleep(0.05)
