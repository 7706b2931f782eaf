"""Handlers of `farm.protocol.nesting`."""

from farm.protocol.nesting import ReportWait
from farm.service.dispatch import Access, Principal, handles
from farm.store.connection import StoreConnection
from farm.store.nesting import WaitReporter


@handles(ReportWait, Access.ANYONE)
def report_wait(connection: StoreConnection, principal: Principal, request: ReportWait) -> None:
    WaitReporter(connection, request.parent).report_wait()
