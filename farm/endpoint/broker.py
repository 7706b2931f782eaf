"""The store as Celery's broker. Only nodes and the monitor import this, as Celery is slow to load."""

from typing import Any

from celery import Celery
from kombu.transport.redis import Channel

from farm.endpoint.address import CELERY_PREFIX, StoreAddress
from farm.endpoint.redis_internals import TLSConnection


def create_celery_app(address: StoreAddress) -> Any:
    """Create a Celery app on the farm's Redis, whose worker reconnects without limit."""
    # kombu has no setting for the connection class, and its default does not accept `ssl_fingerprint`.
    Channel.connection_class_ssl = TLSConnection  # type: ignore[assignment]
    app = Celery("farm", set_as_current=True, fixups=[])
    app.conf.update(
        broker_url=address.broker_url,
        broker_use_ssl=address.tls or None,
        broker_transport_options={
            "global_keyprefix": CELERY_PREFIX,
            # A lost dispatch message is replaced, so kombu need not write two more records for each.
            "ack_emulation": False,
            "priority_steps": [0],
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "socket_keepalive": "path" not in address.options,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        accept_content=["json"],
        task_ignore_result=True,
        worker_prefetch_multiplier=0,
        worker_disable_rate_limits=True,
        worker_hijack_root_logger=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app
