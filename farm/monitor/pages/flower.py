"""Replacements for those of Flower's routes that would give wrong results in a farm."""

import asyncio

import prometheus_client

from farm.model.selectors import parse_id_selector
from farm.monitor.flower_adapter import FlowerHandler
from farm.monitor.pages.base import Action, AuthenticatedHandler, apply_action
from farm.monitor.queries import read_task, select_task
from farm.protocol.monitoring import ListQueues


class RevokeAction(Action):
    """Revoke and Terminate. Flower's handler broadcasts, and reports success even if no node receives it."""

    is_for_all_users = False

    def perform_action(self, row_id: str) -> str:
        if locator := self.context.flower.get_row_task(row_id):
            return apply_action(select_task(self.client, read_task(self.client, locator)), "cancel")
        return apply_action(self.client.select(parse_id_selector(row_id)), "cancel")


class BrokerPage(AuthenticatedHandler):
    """Flower's handler lists only the queues of the workers that existed when Flower started."""

    is_for_all_users = False

    async def get(self) -> None:
        self.render_broker_page(await self.run_in_thread(self.client.transport.send, ListQueues()))


class QueueLengthsHandler(AuthenticatedHandler):
    """Flower's handler opens its own Redis connection, which cannot verify `ssl_fingerprint`."""

    is_for_all_users = False

    async def get(self) -> None:
        queues = await self.run_in_thread(lambda: self.client.transport.send(ListQueues()))
        self.write(
            {"active_queues": [{"name": queue.name, "messages": queue.message_count} for queue in queues]}
        )


class MetricsHandler(FlowerHandler):
    """Needs no login, like Flower's handler, but does not block the event loop while jobs are counted."""

    async def get(self) -> None:
        self.settings["farm"].flower.purge_offline_metrics()
        self.set_header("Content-Type", prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)
        self.write(await asyncio.to_thread(prometheus_client.generate_latest))
