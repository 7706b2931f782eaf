"""Runs each contract test over every transport, and checks that it sends the requests that it claims to."""

from functools import partial

import pytest

import farm
from farm.client.in_process import InProcessTransport
from farm.client.socket_transport import SocketTransport
from tests.contract.transports import RecordingTransport, serve_without_accounts


@pytest.fixture(params=["in_process", "socket"])
def create_transport(request, client):
    """Return a function that makes the transport under test for a user."""
    if request.param == "in_process":
        yield partial(InProcessTransport, client.url)
        return
    with serve_without_accounts(client.url) as path:
        yield partial(SocketTransport, path)


@pytest.fixture
def connect(request, client, create_transport):
    """Return a function that makes a client for a user, over the transport under test."""
    sent_types, clients = set(), []

    def connect_as(user):
        transport = create_transport(user)
        clients.append(farm.Client(client.url, owner=user))
        clients[-1].transport = RecordingTransport(transport, sent_types)
        return clients[-1]

    yield connect_as
    for each in clients:
        each.close()
    assert set(getattr(request.function, "covered_types", ())) <= sent_types


@pytest.fixture
def api(connect):
    """A client of the user `alice` over the transport under test."""
    return connect("alice")


@pytest.fixture
def transport(api):
    """The transport under test, for the user `alice`."""
    return api.transport
