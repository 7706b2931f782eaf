"""Shared fixtures. Each test gets its own store, whose invariants are checked at teardown."""

import os
import signal
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

import farm
from tests.support.accounts import Accounts
from tests.support.cluster import Cluster, find_processes_with
from tests.support.server import RedisServer
from tests.support.simulation import SimulatedNode
from tests.support.waiting import wait_until
from workers import processes

settings.register_profile(
    "farm", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("farm")
# A background job starts with SIGINT ignored, which the subprocesses of the Ctrl-C tests would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def server():
    server = RedisServer()
    yield server
    server.close()


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    """A client of an empty store. The test runs in its own directory, with FARM_URL and FARM_HOME set."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_URL", server.url)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    with farm.Client() as client:
        yield client
    if server.process.poll() is not None:
        server.start()
    with farm.Client(server.url) as checker:
        assert checker.check() == []


@pytest.fixture
def simulate(client):
    """A factory of simulated nodes, which are closed at teardown."""
    nodes = []

    def create_node(*arguments, **options):
        nodes.append(SimulatedNode(client.url, *arguments, **options))
        return nodes[-1]

    yield create_node
    for node in nodes:
        node.connection.close()


@pytest.fixture
def cluster(server, client, tmp_path):
    """A farm without nodes. Teardown kills the test's processes and checks the node logs for tracebacks."""
    cluster = Cluster(server, client, tmp_path)
    yield cluster
    cluster.kill_nodes()

    def kill_remaining_processes():
        # Every process of this test inherits its FARM_HOME, including tasks whose node was killed.
        pids = find_processes_with(f"FARM_HOME={tmp_path / 'home'}")
        processes.send_signals(pids, signal.SIGKILL)
        return not pids

    wait_until(kill_remaining_processes, "the test's processes to end")
    for name in cluster.nodes:
        assert "Traceback" not in cluster.read_node_log(name), cluster.read_node_log(name)


@pytest.fixture
def one_node(cluster):
    """A farm with one node, n1, which has 2 slots."""
    cluster.start_node("n1", 2)
    return cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Like `one_node`, but shared by all tests of a module to save the node's startup time."""
    server, directory = RedisServer(), tmp_path_factory.mktemp("farm")
    with farm.Client(server.url) as client:
        cluster = Cluster(server, client, directory)
        try:
            cluster.start_node("n1", 2, env={"FARM_URL": server.url, "FARM_HOME": str(directory)})
            yield cluster
            assert client.check() == []
            assert "Traceback" not in cluster.read_node_log("n1"), cluster.read_node_log("n1")
        finally:
            cluster.kill_nodes()
            server.close()


@pytest.fixture(scope="session")
def accounts():
    """Real Unix accounts. The tests that use them need root."""
    with closing(Accounts()) as accounts:
        accounts.create_defaults()
        yield accounts


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path):
    """Keep tests away from the developer's own farm and configuration."""
    for name in [name for name in os.environ if name.startswith("FARM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FARM_SOCKET", "")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
