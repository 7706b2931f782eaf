"""Quotas and fair share in the store's units, and each owner's current use."""

from farm.model.config import Config
from farm.model.limits import GPU_UNITS
from farm.model.quotas import QUOTA_RESOURCES, QuotaStatus, get_quota
from farm.store.connection import StoreConnection
from farm.store.packing import unpack
lazy from farm.store.schema.records import FarmSettings


def add_quota_settings(settings: FarmSettings, config: Config) -> None:
    """Add the quotas and the fair-share settings of `config`, if it has any, to `settings`."""
    quotas = {
        owner: {
            name: round(limit * GPU_UNITS) if name == "gpus" else limit
            for name, limit in get_quota(config.quotas, owner).get_limits().items()
            if name in QUOTA_RESOURCES
        }
        for owner in config.quotas
    }
    if limited := {owner: limits for owner, limits in quotas.items() if limits}:
        settings["quotas"] = limited
    if fair_share := config.fair_share:
        settings["fair_share"] = {
            "half_life": round(fair_share.half_life * 1000),
            "shares": fair_share.shares,
        }


def read_quota_status(connection: StoreConnection, owner: str) -> QuotaStatus:
    """Return the quota of `owner` and the resources that count against it now."""
    connection.refresh()
    packed = connection.execute_command("HGET", "farm:owners", owner.encode(errors="surrogateescape"))
    record = unpack(packed) if packed else {}
    preemptible_cpus = record.get("preemptible_cpus", 0)
    return QuotaStatus(
        owner=owner,
        quota=get_quota(Config.from_dict(connection.config).quotas, owner),
        cpus=record.get("cpus", 0) - preemptible_cpus,
        gpus=record.get("gpus", 0) / GPU_UNITS,
        mem=record.get("mem", 0),
        preemptible_cpus=preemptible_cpus,
    )
