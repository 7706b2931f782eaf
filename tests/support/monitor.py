import base64
import http.client
import json
import re
import subprocess
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.cluster import FARM


class Response(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


class Monitor:
    """Runs `farm monitor` on a free port, and sends requests with the credentials that it prints."""

    def __init__(self, log):
        self.log = log
        with open(log, "ab") as log_file:
            self.process = subprocess.Popen(
                [FARM, "monitor", "--port", "0"], stdout=subprocess.PIPE, stderr=log_file, text=True
            )
        lines = [self.process.stdout.readline() for _ in range(3)]
        assert all(lines), log.read_text()
        url, self.user, self.password = (line.split()[1] for line in lines)
        self.address = urlsplit(url).netloc
        self.url = f"http://{self.address}"

    def send_request(self, path, method="GET", *, password=None, **headers):
        """Send one request, without credentials if `password` is empty."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if password != "":
            credentials = f"{self.user}:{password or self.password}"
            headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
        connection = http.client.HTTPConnection(self.address, timeout=60)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            return Response(response.status, response.read().decode(), response.headers)
        finally:
            connection.close()

    def get_page(self, path):
        response = self.send_request(path)
        assert response.status == 200, (response.status, self.log.read_text())
        return response.text

    def get_rows(self):
        """Return the rows of Flower's Tasks page by id."""
        return json.loads(self.get_page("/api/tasks"))

    def get_metrics(self):
        text = self.send_request("/metrics", password="").text
        return {name: float(value) for name, value in re.findall(r"^(farm_\S+) (\S+)$", text, re.M)}

    def close(self):
        self.process.terminate()
        self.process.communicate()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()
