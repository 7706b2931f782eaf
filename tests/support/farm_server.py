"""A real server process for a test's farm."""

import json
import os
import subprocess
from contextlib import closing, contextmanager

from farm.embedded.background import build_module_command
from farm.store.connection import StoreConnection
from farm.store.leadership import has_leader
from tests.support.waiting import wait_until


@contextmanager
def run_farm_server(url, prefix=(), **options):
    """Run a server with the fields of ServerOptions in `options`. Yield its process once a leader exists."""
    command = build_module_command("farm.server", json.dumps(options, default=str))
    with subprocess.Popen([*prefix, *command], env={**os.environ, "FARM_URL": url}) as process:
        try:
            with closing(StoreConnection(url)) as connection:
                wait_until(lambda: process.poll() is not None or has_leader(connection))
            assert process.poll() is None
            yield process
        finally:
            process.terminate()
