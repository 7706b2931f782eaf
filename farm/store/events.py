"""The stream of state changes."""

from dataclasses import dataclass
from datetime import datetime

from farm.store.connection import StoreConnection
from farm.store.packing import to_datetime, unpack
from farm.store.schema import functions
lazy from farm.store.schema.records import EventRecord

type StreamPosition = tuple[int, int]
MAX_ENTRIES_PER_READ = 1000


@dataclass(frozen=True)
class EventEntry:
    """What one script changed."""

    position: StreamPosition
    node: str | None
    codes: list[tuple[str, int, str]]
    """A step's id, an ordinal, and the codes of the tasks from that ordinal on."""
    views: list[tuple[str, str]]
    jobs: list[tuple[int, str]]
    totals: list[tuple[str, int]]
    """The steps of calls that have grown, with their new task counts."""

    @property
    def at(self) -> datetime:
        """The time of the change, on the store's clock."""
        return to_datetime(self.position[0])


def parse_position(stream_id: str) -> StreamPosition:
    """Convert a stream id to a tuple that sorts in stream order."""
    milliseconds, _, count = stream_id.partition("-")
    return int(milliseconds), int(count)


def read_last_position(connection: StoreConnection) -> StreamPosition:
    """Return the position of the stream's last entry."""
    return parse_position(functions.READ_JOBS.call(connection, {"jobs": []})["event_position"])


def read_events(
    connection: StoreConnection, after: StreamPosition, seconds: float
) -> list[EventEntry] | None:
    """Return the entries after `after`, waiting `seconds` for one. Return None if some were trimmed."""
    stream_id = "{}-{}".format(*after)
    reply = connection.execute_command(
        "XREAD",
        "COUNT",
        MAX_ENTRIES_PER_READ,
        "BLOCK",
        max(1, round(seconds * 1000)),
        "STREAMS",
        "farm:events",
        stream_id,
    )
    if not reply:
        return []
    # Trimming removes the oldest entries, so none is missing while the last entry that was read exists.
    if after != (0, 0) and not connection.execute_command("XRANGE", "farm:events", stream_id, stream_id):
        return None
    if after == (0, 0) and connection.execute_command("XLEN", "farm:events") >= 10_000:
        return None
    entries = []
    for entry_id, fields in reply[0][1]:
        record: EventRecord = unpack(fields[b"e"])
        entries.append(
            EventEntry(
                position=parse_position(entry_id.decode()),
                node=record.get("node"),
                codes=record.get("codes", []),
                views=record.get("views", []),
                jobs=record.get("jobs", []),
                totals=record.get("totals", []),
            )
        )
    return entries
