"""Handlers of `farm.protocol.results`."""

from collections.abc import Iterator

from farm.model.result_values import Row
from farm.protocol.results import GetResultLayout, ListResultColumns, ListResultRows, ResultLayout
from farm.service.dispatch import Access, Principal, handles
from farm.service.result_reader import ResultReader
from farm.service.selection_reader import read_selected_steps
from farm.store.connection import StoreConnection


@handles(GetResultLayout, Access.OWNER)
def get_result_layout(
    connection: StoreConnection, principal: Principal, request: GetResultLayout
) -> ResultLayout:
    selections = list(read_selected_steps(connection, request.query))
    selectors: dict[int, dict[str, str]] = {}
    for selection in selections:
        selectors.setdefault(selection.job.status.job, {})[selection.step.status.name] = (
            selection.step.selector
        )
    return ResultLayout(ResultReader(selections).parameters, selectors)


@handles(ListResultColumns, Access.OWNER)
def list_result_columns(
    connection: StoreConnection, principal: Principal, request: ListResultColumns
) -> Iterator[str]:
    return ResultReader(read_selected_steps(connection, request.query)).iter_value_columns()


@handles(ListResultRows, Access.OWNER)
def list_result_rows(
    connection: StoreConnection, principal: Principal, request: ListResultRows
) -> Iterator[Row]:
    return ResultReader(read_selected_steps(connection, request.query)).iter_rows()
