"""Content that is stored once under its digest: specifications, scripts, environments and tables."""

from farm.errors import NotFoundError
from farm.store.schema import functions
lazy from farm.store.connection import StoreConnection

_CHUNK_BYTES = 1 << 20


def stage_blob(connection: StoreConnection, digest: str, content: bytes) -> None:
    """Send a blob before the script that uses it, in chunks that do not block other clients."""
    for offset in range(0, max(len(content), 1), _CHUNK_BYTES):
        functions.STAGE_BLOB.call(
            connection, {"digest": digest, "offset": offset}, content[offset : offset + _CHUNK_BYTES]
        )


def fetch_blob(connection: StoreConnection, digest: str) -> bytes:
    """Return a blob, or raise NotFoundError if it has been purged."""
    content: bytes | None = connection.execute_command("GET", f"farm:blob:{digest}")
    if content is None:
        raise NotFoundError("the job has been purged")
    return content
