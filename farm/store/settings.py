"""The farm-wide configuration, and information about the Redis server."""

lazy from redis import ResponseError

from farm.model.config import Config
from farm.model.records import ServerInfo
from farm.store.connection import ScriptError, StoreConnection
from farm.store.formats import FORMAT
from farm.store.packing import pack
from farm.store.schema import functions
lazy from farm.store.quotas import add_quota_settings
lazy from farm.store.schema.messages import SetConfigRequest
lazy from farm.store.schema.records import FarmSettings


def get_cached_config(connection: StoreConnection) -> tuple[int, Config]:
    """Return the configuration's revision and content as last read. Scripts reject a stale revision."""
    connection.open()
    return connection.revision, Config.from_dict(connection.config)


def write_config(connection: StoreConnection, config: Config, revision: int | None = None) -> bool:
    """Replace the configuration. If `revision` is given and stale, change nothing and return False."""
    node_groups: dict[str, list[str]] = {}
    for group, hosts in config.groups.items():
        for host in hosts:
            node_groups.setdefault(host, []).append(group)
    settings: FarmSettings = {
        "lease": round(config.lease * 1000),
        "max_reruns": config.reruns,
        "owner_limits": dict(config.owner_limits),
        "capacity": {f"resource:{name}": count for name, count in config.resources.items()},
    }
    add_quota_settings(settings, config)
    scripts = config.node_scripts
    if scripts.prolog or scripts.epilog:
        settings["task_scripts"] = {
            "prolog": scripts.prolog,
            "epilog": scripts.epilog,
            "timeout": scripts.timeout,
        }
    if scripts.health_check:
        settings["health_check"] = {
            "path": scripts.health_check,
            "timeout": scripts.timeout,
            "interval": scripts.interval,
        }
    request: SetConfigRequest = {
        "config": pack(config.to_dict()).hex(),
        "settings": settings,
        "node_groups": node_groups,
        "revision": revision,
    }
    try:
        connection.drain_work_list(functions.SET_CONFIG.call(connection, request))
    except ScriptError:
        return False
    finally:
        connection.refresh()
    return True


def read_server_info(connection: StoreConnection) -> ServerInfo:
    """Return the Redis settings that `farm doctor` checks. One that the server hides is None."""
    connection.open()
    info = connection.run_with_retries(connection.redis.info)
    try:
        appendfsync = connection.redis.config_get("appendfsync").get("appendfsync")
    except ResponseError:
        appendfsync = None
    return {
        "version": str(info.get("valkey_version", info["redis_version"])),
        "format": FORMAT,
        "identity": connection.identity,
        "appendonly": "yes" if info["aof_enabled"] else "no",
        "appendfsync": appendfsync,
        "maxmemory_policy": info["maxmemory_policy"],
        "used_memory": info["used_memory"],
    }
