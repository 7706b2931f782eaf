"""The states of a range of a step's tasks, from which the map, the task table and samples are derived."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from farm.client.client import Client
from farm.model.records import StepStatus
from farm.model.sweep.axes import group_into_ranges
from farm.protocol.monitoring import MAX_TASK_RECORDS, STATE_LETTERS, ReadTaskIndices, ReadTaskStates, TaskSet

_MAX_CELLS = 2000
_SCAN_BLOCK_SIZE = 4096
# The store reads records a page at a time, so a sample is drawn from a limited number of pages. They are
# evenly spaced, because the first parameter of a large sweep is constant within a page.
_MAX_SAMPLED_PAGES = 40


class MapData(NamedTuple):
    """The input of static/map.js. Each cell holds the number of its tasks in each of `states`."""

    first_position: int
    tasks_per_cell: int
    states: list[str]
    cells: list[list[int]]
    indices: list[int] | None
    """The tasks' indices, if each cell is one task."""


@dataclass(frozen=True)
class TaskMap:
    """One of `STATE_LETTERS` for each of the `ordinals` of a step."""

    job: int
    step: StepStatus
    ordinals: range
    letters: str
    page_size: int

    @classmethod
    def read_states(cls, client: Client, job: int, step: StepStatus, ordinals: range) -> TaskMap:
        """Read the states of the tasks at `ordinals`."""
        states = client.transport.send(ReadTaskStates(job, step.name, ordinals))
        return cls(job, step, ordinals, states.letters, states.page_size)

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of tasks in each state that occurs."""
        return {
            state: self.letters.count(letter)
            for state, letter in STATE_LETTERS.items()
            if letter in self.letters
        }

    def build_map_data(self, client: Client) -> MapData:
        """Group the tasks into at most `_MAX_CELLS` cells."""
        size = max(1, -(-len(self.ordinals) // _MAX_CELLS))
        cells = [
            [self.letters.count(STATE_LETTERS[state], start, start + size) for state in self.counts]
            for start in range(0, len(self.ordinals), size)
        ]
        indices = (
            client.transport.send(ReadTaskIndices([self._build_task_set(self.ordinals)]))[0]
            if size == 1
            else None
        )
        return MapData(self.ordinals.start + 1, size, list(self.counts), cells, indices)

    def select_rows(self, state: str | None, rows: slice) -> TaskSet:
        """Return the slice `rows` of the tasks in `state`, or of all tasks if `state` is None."""
        if state is None:
            return self._build_task_set(self.ordinals[rows])
        return self._build_task_set(
            list(islice(self._find_ordinals(state, rows.start), rows.stop - rows.start))
        )

    def select_sample(self, states: Sequence[str]) -> TaskSet:
        """Return a deterministic sample of the tasks in `states`."""
        start, stop, letters = (
            self.ordinals.start,
            self.ordinals.stop,
            [STATE_LETTERS[state] for state in states],
        )
        all_pages = (
            range(max(page_start, start), min(page_start + self.page_size, stop))
            for page_start in range(start - start % self.page_size, stop, self.page_size)
        )
        pages = [
            page
            for page in all_pages
            if any(
                self.letters.find(letter, page.start - start, page.stop - start) >= 0 for letter in letters
            )
        ]
        if len(pages) > _MAX_SAMPLED_PAGES:
            pages = [
                pages[index * (len(pages) - 1) // (_MAX_SAMPLED_PAGES - 1)]
                for index in range(_MAX_SAMPLED_PAGES)
            ]
        ordinals = [ordinal for page in pages for ordinal in page if self.letters[ordinal - start] in letters]
        if len(ordinals) > MAX_TASK_RECORDS:
            # A fixed stride could select the same value of the last parameter every time.
            ordinals = sorted(random.Random(0).sample(ordinals, MAX_TASK_RECORDS))
        return self._build_task_set(ordinals)

    def _build_task_set(self, ordinals: Sequence[int]) -> TaskSet:
        return TaskSet(self.job, self.step.name, list(group_into_ranges(ordinals)))

    def _find_ordinals(self, state: str, skip_count: int) -> Iterator[int]:
        """Yield the ordinals of the tasks in `state`, except the first `skip_count`."""
        letters, letter, offset = self.letters, STATE_LETTERS[state], 0
        # Skip whole blocks with str.count, which is much faster than finding each letter.
        while (
            offset < len(letters)
            and (block_count := letters.count(letter, offset, offset + _SCAN_BLOCK_SIZE)) <= skip_count
        ):
            skip_count, offset = skip_count - block_count, offset + _SCAN_BLOCK_SIZE
        while (offset := letters.find(letter, offset) + 1) > 0:
            if (skip_count := skip_count - 1) < 0:
                yield self.ordinals[offset - 1]
