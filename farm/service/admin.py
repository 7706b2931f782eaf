"""Handlers of `farm.protocol.admin`."""

from collections.abc import Iterator

from farm.model.records import ServerInfo
from farm.protocol.admin import CheckStore, GetServerInfo, ReadBackup
from farm.service.dispatch import Access, Principal, handles
from farm.store import invariants, settings
from farm.store.backup import stream_snapshot
from farm.store.connection import StoreConnection
lazy from farm.service.audit import record_action


@handles(CheckStore, Access.ADMIN)
def check_store(connection: StoreConnection, principal: Principal, request: CheckStore) -> list[str]:
    return invariants.check_invariants(connection)


@handles(GetServerInfo, Access.ANYONE)
def get_server_info(connection: StoreConnection, principal: Principal, request: GetServerInfo) -> ServerInfo:
    return settings.read_server_info(connection)


@handles(ReadBackup, Access.ADMIN)
def read_backup(connection: StoreConnection, principal: Principal, request: ReadBackup) -> Iterator[bytes]:
    record_action(connection, principal, "backup")
    return stream_snapshot(connection)
