"""`farm doctor`."""

import platform
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import typer

from farm.cli.commands import get_version
from farm.cli.doctor_server import check_server
from farm.cli.listing import Column, Listing, OutputFormat, with_output_format
from farm.cli.selection import connect
from farm.display.text import format_bytes, format_state_counts, format_timestamp
from farm.display.warnings import mask_password
from farm.errors import FarmError
from farm.protocol.identity import GetIdentity
lazy from farm import Client

# Each entry is a key of `Client.server`, its expected value, and the risk of any other value.
_STORE_SETTINGS = (
    ("appendonly", "yes", "a restart of the store loses work"),
    ("appendfsync", "always", "a power cut can lose acknowledged work"),
    ("maxmemory_policy", "noeviction", "the store drops records when its memory is full"),
)


class Finding(NamedTuple):
    state: str
    """`ok`, `note` or `problem`."""
    check: str
    detail: str


FINDINGS = Listing(
    Finding._fields,
    (
        Column("STATE", lambda finding: finding.state),
        Column("CHECK", lambda finding: finding.check),
        Column("DETAIL", lambda finding: finding.detail),
    ),
)


@with_output_format
def check_farm(output_format: OutputFormat) -> None:
    """Check the installation, the store, the server and the nodes.

    The exit code is 1 if a problem is found, and 3 if the farm is unreachable.

    Examples:
        farm doctor
    """
    findings = [_check_installation()]
    try:
        client = connect()
        findings += _check_store(client)
        findings += map(Finding._make, check_server(client))
        findings += _check_nodes(client)
    except FarmError as error:
        FINDINGS.write([*findings, Finding("problem", "store", mask_password(str(error)))], output_format)
        raise typer.Exit(error.exit_code) from None
    FINDINGS.write(findings, output_format)
    if any(finding.state == "problem" for finding in findings):
        raise typer.Exit(1)


def _check_installation() -> Finding:
    detail = f"farm {get_version()}, Python {platform.python_version()}, {platform.system()}"
    if platform.system() != "Linux":
        return Finding("note", "installation", f"{detail}; only Linux can run a node")
    return Finding("ok", "installation", detail)


def _check_store(client: Client) -> Iterator[Finding]:
    server, address = client.server(), mask_password(client.url) or client.transport.address
    yield Finding(
        "ok",
        "store",
        f"version {server['version']}, format {server['format']}, "
        f"using {format_bytes(server['used_memory'])}, at {address}",
    )
    for key, expected, risk in _STORE_SETTINGS:
        name, value = key.replace("_", "-"), server.get(key)
        if value == expected:
            yield Finding("ok", name, expected)
        elif value is None:
            yield Finding("note", name, f"the store does not report it; it should be {expected}")
        else:
            yield Finding("problem", name, f"is {value}, so {risk}; set it to {expected} in redis.conf")
    if not client.transport.send(GetIdentity()).is_admin:
        return
    violations = client.check()
    yield from (Finding("problem", "invariants", text) for text in violations)
    if not violations:
        yield Finding("ok", "invariants", "all hold")


def _check_nodes(client: Client) -> Iterator[Finding]:
    nodes = client.nodes()
    states = Counter(node.state for node in nodes)
    if states["up"]:
        yield Finding("ok", "nodes", format_state_counts(states))
    else:
        yield Finding("note", "nodes", "none is up, so nothing can run; `farm node start` adds one")
    for node in nodes:
        if node.state == "silent":
            remedy = f"start it again, or `farm node remove {node.name}`"
            yield Finding(
                "problem", "nodes", f"{node.name} is silent since {format_timestamp(node.seen_at)}; {remedy}"
            )
        elif node.state == "drained":
            yield Finding("note", "nodes", f"{node.name} is drained: {node.reason or 'no reason given'}")
