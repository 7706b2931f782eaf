"""`farm monitor` on a benchmark's farm."""

import base64
import contextlib
import http.client
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from benchmarks.bench import require
from benchmarks.farms import FARM_PROGRAM, Farm


@dataclass
class Monitor:
    """A running monitor."""

    address: str
    credentials: str

    def get_page(self, path: str) -> str:
        """Fetch a page."""
        with contextlib.closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Basic {self.credentials}"})
            response = connection.getresponse()
            require(response.status == 200, f"{path} returns status 200, not {response.status}")
            return response.read().decode()

    def get_metric(self, name: str) -> float:
        """Return the metric `name`, or 0 if it is absent."""
        match = re.search(rf"^{re.escape(name)} (\S+)$", self.get_page("/metrics"), re.MULTILINE)
        return float(match[1]) if match else 0


@contextlib.contextmanager
def start_monitor(farm: Farm) -> Iterator[Monitor]:
    """Start a monitor on a free port."""
    command = [FARM_PROGRAM, "monitor", "--port=0"]
    with subprocess.Popen(command, env=farm.environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            url, user, password = (process.stdout.readline().split()[1] for _ in range(3))
            yield Monitor(urlsplit(url).netloc, base64.b64encode(f"{user}:{password}".encode()).decode())
        finally:
            process.terminate()
