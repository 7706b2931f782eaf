"""The checks of `farm doctor` for the server, the blob store and shipping."""

import time
from collections.abc import Iterator

from farm.display.text import format_bytes
from farm.embedded.settings import get_configured_url
from farm.protocol.blobs import BackgroundStatus, GetBackgroundStatus, HeadStatus
lazy from farm import Client

_SERVER_START_SECONDS = 5


def _read_status(client: Client) -> BackgroundStatus:
    """Return the status. The embedded farm's server starts after `farm up` returns, so it is awaited."""
    deadline = time.monotonic() + (0 if get_configured_url() else _SERVER_START_SECONDS)
    while not (status := client.transport.send(GetBackgroundStatus())).has_leader:
        if time.monotonic() >= deadline:
            break
        time.sleep(0.1)
    return status


def check_server(client: Client) -> Iterator[tuple[str, str, str]]:
    """Yield the state, the check and the detail of each finding."""
    status = _read_status(client)
    if status.has_leader:
        yield "ok", "server", "the background loop is running"
    else:
        consequence = "--begin times, lease expiry and deferred work advance only while a node is up"
        yield "note", "server", f"none is running, so {consequence}; run `farm server start`"
    state, detail = _check_head(status.head)
    yield state, "blob store", detail
    for node, error in sorted(status.shipping_errors.items()):
        yield "problem", "shipping", f"node {node} has output that the head lacks: {error}"


def _check_head(head: HeadStatus | None) -> tuple[str, str]:
    if head is None:
        remedy = "run `farm server start --head --listen HOST:PORT` on one machine"
        return "note", f"there is none, so output is unavailable while its node is down; {remedy}"
    location = f"{head.hostname}:{head.directory}"
    if head.error:
        return "problem", f"{head.error}, so shipped output is unavailable; start it"
    if head.free_bytes is None:
        return "note", f"{location} has no port, so this machine cannot use it; give its server --listen"
    if head.free_bytes == 0:
        return "problem", f"the disk of {location} is nearly full, so shipping waits; see `farm purge`"
    port = f"port {head.port}" if head.port else "no port"
    return "ok", f"{location}, {format_bytes(head.free_bytes)} free, {port}"
