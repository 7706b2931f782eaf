"""Handlers of `farm.protocol.blobs`."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress

from farm.endpoint.channel import Channel
from farm.endpoint.head import HeadAddress, call_head, receive_reply
from farm.errors import FarmError, RefusedError, UnreachableError
from farm.protocol.blobs import (
    BackgroundStatus,
    ExportLogs,
    GetBackgroundStatus,
    HeadStatus,
    ListLostOutput,
    LogBlock,
    LostOutput,
)
from farm.service.dispatch import Access, Principal, handles
from farm.service.output_loss import LossDetector
from farm.service.selection_reader import read_selected_steps
from farm.store import head, leadership, nodes
from farm.store.connection import StoreConnection
from farm.store.logs import NodeFiles


def _read_head_status(connection: StoreConnection, address: HeadAddress) -> HeadStatus:
    location = address.hostname, address.directory, address.port
    if not address.is_routable():
        return HeadStatus(*location)
    try:
        with closing(head.connect_to_published_head(connection, address)) as channel:
            return HeadStatus(*location, call_head(channel, {"operation": "get_free_bytes"})[0]["free_bytes"])
    except FarmError as error:
        return HeadStatus(*location, error=str(error))


@handles(GetBackgroundStatus, Access.ANYONE)
def get_background_status(
    connection: StoreConnection, principal: Principal, request: GetBackgroundStatus
) -> BackgroundStatus:
    has_leader, address = leadership.has_leader(connection), head.read_head_address(connection)
    errors = head.read_shipping_errors(connection)
    names = {node.name for node in nodes.read_nodes(connection)} if errors else set()
    return BackgroundStatus(
        has_leader,
        None if address is None else _read_head_status(connection, address),
        {name: error for name, error in errors.items() if name in names},
    )


def _wait_for_head(connection: StoreConnection) -> Channel | None:
    deadline = time.monotonic() + head.START_SECONDS
    while time.monotonic() < deadline:
        with suppress(UnreachableError):
            return head.open_head_channel(connection)
        time.sleep(0.1)
    return head.open_head_channel(connection)


@handles(ExportLogs)
def export_logs(connection: StoreConnection, principal: Principal, request: ExportLogs) -> Iterator[LogBlock]:
    if (channel := _wait_for_head(connection)) is None:
        raise RefusedError("this farm has no blob store, so its output is on the nodes: see `farm doctor`")
    with closing(channel):
        header, data = call_head(channel, {"operation": "export_logs"})
        while "name" in header:
            yield LogBlock(f"{connection.identity}/logs/{header['name']}", data)
            header, data = receive_reply(channel)


@handles(ListLostOutput, Access.ANYONE)
def list_lost_output(
    connection: StoreConnection, principal: Principal, request: ListLostOutput
) -> Iterator[LostOutput]:
    with closing(NodeFiles(connection)) as files:
        detector = LossDetector(connection, files)
        for selection in read_selected_steps(connection, request.query):
            for task in selection.read_tasks():
                for attempt in task.attempts:
                    if message := detector.describe_loss(attempt):
                        yield LostOutput(task.job, task.step, task.ordinal, attempt.number, message)
