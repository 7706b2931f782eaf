"""Evaluation of `Filters` against sweeps and task pages."""

from collections.abc import Sequence

from farm.protocol.query import Filters
from farm.store import attempts
from farm.store.tasks import Page
lazy from farm.model.sweep.product import Sweep


def intersect_where_values(filters: Filters, sweep: Sweep) -> dict[str, Sequence[str]]:
    """Reduce `filters.where` to one list of values per parameter.

    Different texts can denote the same value, such as 0.1 and 1e-1, so the lists are intersected by their
    positions in `sweep`.
    """
    values: dict[str, Sequence[str]] = {name: lists[0] for name, lists in filters.where.items()}
    for name, lists in filters.where.items():
        parameter = name if name in sweep.names else name + "_"
        if len(lists) > 1 and parameter in sweep.names:
            axis = sweep.get_axis(parameter)
            positions = set.intersection(
                *(
                    {index for span in axis.find_positions({parameter: texts}) for index in span}
                    for texts in lists
                )
            )
            column = axis.names.index(parameter)
            values[name] = sorted({axis.get_row(index)[column] for index in sorted(positions)})
    return values


def matches_task(filters: Filters, page: Page, ordinal: int) -> bool:
    """Return True if a task passes `filters`, ignoring `where` and `causes`, which need its parameters."""
    state = page.get_state(ordinal)
    if filters.states and state not in filters.states:
        return False
    if not filters.need_attempts:
        return True
    if ordinal not in page.latest:
        return False
    header, record = page.latest[ordinal]
    if filters.reasons and not (state == "failed" and attempts.get_reason(record) in filters.reasons):
        return False
    return not filters.nodes or header.node in filters.nodes
