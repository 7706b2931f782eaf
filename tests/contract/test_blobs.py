"""The contracts of the requests for the server and the blob store."""

import zipfile

import pytest

import farm
from farm.protocol.blobs import ExportLogs, GetBackgroundStatus, ListLostOutput
from farm.store.head import open_head_channel
from tests.contract.transports import covers
from tests.support.shipping import append_log, run_head


@covers(GetBackgroundStatus, ExportLogs, ListLostOutput)
def test_the_head_is_described_and_backed_up_and_a_removed_nodes_output_is_lost(api, client, simulate):
    status = api.transport.send(GetBackgroundStatus())
    assert (status.has_leader, status.head) == (False, None)
    with pytest.raises(farm.RefusedError, match="no blob store"):
        api.backup("none.zip", with_output=True)
    job = api.submit(["true"])
    simulate("n1").claim()
    assert list(api.transport.stream(ListLostOutput(job.query))) == []
    client.transport.connection.call_script("set_node_state", {"name": "n1", "action": "leave"})
    api.remove_node("n1")
    [loss] = api.transport.stream(ListLostOutput(job.query))
    assert loss.attempt == 1 and "is lost: node n1 was removed" in loss.message

    with run_head(client):
        status = api.transport.send(GetBackgroundStatus())
        assert status.has_leader and status.head.free_bytes > 0 and status.head.port is None
        channel = open_head_channel(client.transport.connection)
        append_log(channel, job.id, "abc", 0, b"text")
        channel.close()
        api.backup("farm.zip", with_output=True)
    with zipfile.ZipFile("farm.zip") as archive:
        snapshot, log = archive.namelist()
        assert archive.read(snapshot).startswith((b"REDIS", b"VALKEY")) and archive.read(log) == b"text"
    assert "does not answer" in api.transport.send(GetBackgroundStatus()).head.error
