"""Read a step's task states as ranges, fetching only the pages that exist in the store."""

import re
from collections.abc import Iterator

from farm.model.states import VIEWS
from farm.model.sweep.axes import group_into_ranges
from farm.service.selection_reader import StepSelection
from farm.store import indexes
from farm.store.scripts import PAGE_SIZE

_REPEATED_CODE = re.compile(r"(.)\1*+")


def read_state_ranges(step_selection: StepSelection) -> Iterator[tuple[range, str, bool]]:
    """Yield (ordinals, state, is_stored) for each range of selected tasks that share a state.

    `is_stored` is False if the tasks are known to have no records. Each task is yielded once, even if its
    state changes during the read. A task on a silent node is reported as running.
    """
    step, selected = step_selection.step, list(step_selection.iter_points())
    if not step_selection.job.status.started_at and len(step.status.counts) == 1:
        yield from ((span, next(iter(step.status.counts)), False) for span in selected)
        return
    stored, unstored = selected, list[range]()
    if sum(map(len, selected)) > PAGE_SIZE:
        stored, unstored = _split_by_stored_pages(
            selected, indexes.read_page_numbers(step_selection.connection, step.id)
        )
    yield from ((span, VIEWS[step.view][step.default], False) for span in unstored)
    for page, ordinals in step_selection.with_ordinals(stored).read_pages():
        for span in [ordinals] if isinstance(ordinals, range) else group_into_ranges(ordinals):
            for match in _REPEATED_CODE.finditer(page.codes, span.start - page.first, span.stop - page.first):
                yield (
                    range(page.first + match.start(), page.first + match.end()),
                    VIEWS[page.view][match[1]],
                    True,
                )


def _split_by_stored_pages(selected: list[range], pages: list[int]) -> tuple[list[range], list[range]]:
    """Split ascending ranges into the parts that are on the ascending page numbers `pages`, and the rest."""
    stored, unstored, page_index = list[range](), list[range](), 0
    for span in selected:
        start = span.start
        while start < span.stop:
            while page_index < len(pages) and pages[page_index] < start // PAGE_SIZE:
                page_index += 1
            first = pages[page_index] * PAGE_SIZE if page_index < len(pages) else span.stop
            part = range(start, min(span.stop, first + PAGE_SIZE if first <= start else first))
            (stored if first <= start else unstored).append(part)
            start = part.stop
    return stored, unstored
