"""Handlers of `farm.protocol.config`."""

from dataclasses import replace

from farm.model.config import Config
from farm.protocol.config import ApplyConfig, GetConfig
from farm.service.dispatch import Access, Principal, handles
from farm.store import settings
from farm.store.connection import StoreConnection
lazy from farm.service.audit import record_action


@handles(GetConfig, Access.ANYONE)
def get_config(connection: StoreConnection, principal: Principal, request: GetConfig) -> tuple[int, Config]:
    connection.refresh()
    revision, config = settings.get_cached_config(connection)
    if not principal.is_admin:
        public = {name: value for name, value in config.notifications.items() if name != "mail_server"}
        config = replace(config, notifications=public)
    return revision, config


@handles(ApplyConfig, Access.ADMIN)
def apply_config(connection: StoreConnection, principal: Principal, request: ApplyConfig) -> bool:
    connection.refresh()
    _, previous = settings.get_cached_config(connection)
    if not settings.write_config(connection, request.config, request.expected_revision):
        return False
    changes = request.config.describe_changes(
        previous, include_added=True, secret_keys={"notifications.mail_server"}
    )
    record_action(connection, principal, "configure", "; ".join(changes))
    return True
