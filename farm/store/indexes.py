"""Index reads that let a listing skip pages and jobs."""

from datetime import datetime

from farm.store.connection import StoreConnection


def read_page_numbers(connection: StoreConnection, step_id: str) -> list[int]:
    """Return the numbers of a step's existing pages, in order. Other tasks have the default code."""
    return sorted(map(int, connection.execute_command("HKEYS", f"farm:pages:{step_id}")))


def find_jobs_ended_since(connection: StoreConnection, timestamp: datetime) -> list[int] | None:
    """Return a superset of the jobs that ended after `timestamp`, or None if the stream is too short."""
    start = max(0, int(timestamp.timestamp() * 1000) - 1000)
    entries = connection.execute_command("XRANGE", "farm:job_completions", start, "+")
    # This check comes second, because the stream may be trimmed between the two commands.
    if not connection.execute_command("XRANGE", "farm:job_completions", "-", f"{start}-0", "COUNT", 1):
        return None
    return [int(fields[b"job"]) for _, fields in entries]


def list_ended_jobs(connection: StoreConnection) -> list[int]:
    """Return the jobs in the capped stream of completions, most recently ended first. Ids may repeat."""
    entries = connection.execute_command("XREVRANGE", "farm:job_completions", "+", "-")
    return [int(fields[b"job"]) for _, fields in entries]
