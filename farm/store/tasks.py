"""Reading tasks a page at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain
from typing import Literal

from farm.errors import NotFoundError
from farm.model.records import Attempt
from farm.model.states import VIEWS
from farm.store import attempts, nodes
from farm.store.attempts import AttemptEntry
from farm.store.connection import StoreConnection
from farm.store.schema import functions
from farm.store.scripts import PAGE_SIZE

type Records = Literal["all", "own"] | None
"""Which attempts to read with a page: all, all but those that `--skip-done` reused, or none."""


@dataclass(frozen=True)
class Page:
    """The tasks from the ordinal `first` on, as of the position `event` in the event stream."""

    job: int
    step: str
    first: int
    codes: str
    view: str
    event: str
    packed: bytes
    running: list[AttemptEntry] = field(default_factory=list)
    unknown: set[int] = field(default_factory=set)
    with_live_results: set[int] = field(default_factory=set)
    """The running tasks whose stored result is from their current attempt."""

    def get_state(self, ordinal: int) -> str:
        """Return a task's state as users see it."""
        return "unknown" if ordinal in self.unknown else VIEWS[self.view][self.codes[ordinal - self.first]]

    @cached_property
    def entries(self) -> dict[int, dict[int, AttemptEntry]]:
        """The attempts that were read, by ordinal and attempt number."""
        found: dict[int, dict[int, AttemptEntry]] = {}
        for entry in chain(attempts.unpack_entries(self.packed), self.running):
            found.setdefault(entry[1].ordinal, {})[entry[1].number] = entry
        return found

    @cached_property
    def latest(self) -> dict[int, AttemptEntry]:
        """Each task's last attempt among those that were read, by ordinal."""
        found: dict[int, AttemptEntry] = {}
        for entry in chain(attempts.unpack_entries(self.packed), self.running):
            record = entry[1]
            if record.ordinal not in found or record.number >= found[record.ordinal][1].number:
                found[record.ordinal] = entry
        return found

    def get_attempts(self, ordinal: int) -> tuple[Attempt, ...]:
        """Return a task's attempts, in order."""
        entries = self.entries.get(ordinal, {})
        return tuple(
            attempts.build_attempt(entries[number], self.job, self.step) for number in sorted(entries)
        )


def split_by_page(ranges: Iterable[range]) -> Iterator[tuple[int, list[range]]]:
    """Yield the number of each page that the ascending `ranges` overlap, and their parts within it."""
    number = -1
    parts: list[range] = []
    for span in ranges:
        start = span.start
        while start < span.stop:
            if start // PAGE_SIZE != number:
                if parts:
                    yield number, parts
                number, parts = start // PAGE_SIZE, []
            stop = min(span.stop, (number + 1) * PAGE_SIZE)
            parts.append(range(start, stop))
            start = stop
    if parts:
        yield number, parts


def flatten_ranges(parts: Sequence[range]) -> Sequence[int]:
    """Return the ordinals in `parts`, which all lie in one page."""
    return parts[0] if len(parts) == 1 else [ordinal for chunk in parts for ordinal in chunk]


def read_pages(
    connection: StoreConnection, pages: Sequence[tuple[str, int]], records: Records
) -> Iterator[Page | None]:
    """Yield the pages with the given step ids and page numbers, or None for a purged one."""
    while pages:
        reply, (codes, packed) = functions.READ_TASKS.call_with_blobs(
            connection, {"pages": pages, "records": records}
        )
        steps, silent, found = dict(reply["steps"]), dict(reply["silent"]), {}
        for (step_id, number), text, part in zip(pages, codes, packed, strict=False):
            if step := steps.get(step_id):
                padded_codes = text.decode().ljust(
                    min(PAGE_SIZE, step["total"] - number * PAGE_SIZE), step["default_code"]
                )
                found[step_id, number] = Page(
                    step["job"],
                    step["name"],
                    number * PAGE_SIZE,
                    padded_codes,
                    step["view"],
                    reply["event_position"],
                    part,
                )
        for claim in reply["claims"]:
            if claim["ordinals"]:
                page = found[claim["step"], claim["first_ordinal"] // PAGE_SIZE]
                page.running.append(attempts.build_running_entry(claim, silent=claim["node"] in silent))
                page.unknown.update(claim["ordinals"][:1] if claim["node"] in silent else ())
                page.with_live_results.update(claim["ordinals"][:1] if "has_result" in claim else ())
        yield from map(found.get, pages[: len(codes)])
        pages = pages[len(codes) :]


def read_step_pages(
    connection: StoreConnection, step_id: str, ranges: Iterable[range], records: Records = None
) -> Iterator[tuple[Page, Sequence[int]]]:
    """Yield each page that the ascending `ranges` overlap, with the selected ordinals in it."""
    for batch in batched(split_by_page(ranges), 16 if records else 400, strict=False):
        found = read_pages(connection, [(step_id, number) for number, _ in batch], records)
        for page, (_, parts) in zip(found, batch, strict=True):
            if page is None:
                raise NotFoundError(f"job {step_id.partition(':')[0]} has been purged")
            yield page, flatten_ranges(parts)


def read_results(connection: StoreConnection, step_id: str, ordinals: Sequence[int]) -> list[bytes | None]:
    """Return what each task's latest attempt wrote to FARM_RESULT."""
    return connection.execute_command("HMGET", f"farm:results:{step_id}", *ordinals) if ordinals else []


def read_hook_entries(connection: StoreConnection, job: int) -> list[AttemptEntry]:
    """Return a job's attempts of node prepare and node release, as they are stored."""
    running = [
        attempts.build_running_entry(claim, silent=node["silent"])
        for node in (
            nodes.read_node_records(connection)
            if connection.execute_command("EXISTS", f"farm:running:{job}")
            else ()
        )
        for claim in node["claims"]
        if claim["job"] == job and claim["kind"] != "task" and claim["ordinals"] and "expired" not in claim
    ]
    packed = b"".join(connection.execute_command("LRANGE", f"farm:hooks:{job}", 0, -1))
    latest = {entry[1].number: entry for entry in [*running, *attempts.unpack_entries(packed)]}
    return [latest[number] for number in sorted(latest)]


def read_hook_attempts(connection: StoreConnection, job: int) -> list[Attempt]:
    """Return a job's attempts of node prepare and node release."""
    return [attempts.build_attempt(entry, job, None) for entry in read_hook_entries(connection, job)]
