"""The operations that the head serves, and the deletion of purged jobs' logs."""

from collections.abc import Callable
from compression import zstd
from contextlib import suppress

from farm.endpoint.channel import MAX_PAYLOAD_BYTES, Channel, Header
from farm.errors import InputError
from farm.server.blob_store import BlobStore
from farm.store import head, jobs
from farm.store.connection import StoreConnection

_BLOCK_BYTES = 1 << 20

type Operation = Callable[[Channel, Header, bytes], None]
"""Handles a request's header and payload, and sends the reply on the channel."""


class BlobOperations:
    """Serves `blobs` to nodes and clients."""

    def __init__(self, connection: StoreConnection, blobs: BlobStore) -> None:
        self._connection, self._blobs = connection, blobs
        self._purge_count: int | None = None
        self.by_name: dict[str, Operation] = {
            "append_logs": self._append_logs,
            "read_log": self._read_log,
            "export_logs": self._export_logs,
            "delete_purged_logs": self._handle_purge,
            "get_free_bytes": self._get_free_bytes,
        }

    def _append_logs(self, channel: Channel, request: Header, payload: bytes) -> None:
        """Store a batch. `chunks` has the job, runner, offset and length of each part of the zstd payload."""
        decompressor = zstd.ZstdDecompressor()
        try:
            data = decompressor.decompress(payload, MAX_PAYLOAD_BYTES)
        except zstd.ZstdError as error:
            raise InputError(f"the batch is corrupt: {error}") from None
        # The checksum is verified at the end of the frame.
        if not decompressor.eof or len(data) != sum(length for *_, length in request["chunks"]):
            raise InputError("the batch is corrupt: its payload does not have the declared length")
        sizes, start = [], 0
        for job, runner, offset, length in request["chunks"]:
            sizes.append(self._blobs.append(job, runner, offset, data[start : start + length]))
            start += length
        channel.send({"sizes": sizes})

    def _read_log(self, channel: Channel, request: Header, payload: bytes) -> None:
        length = min(request["length"], _BLOCK_BYTES)
        block = self._blobs.read(
            request["node"], request["job"], request["runner"], request["offset"], length
        )
        channel.send({"exists": block is not None}, block or b"")

    def _export_logs(self, channel: Channel, request: Header, payload: bytes) -> None:
        """Send every log in blocks, each with the log's `name`, and then a message without a name."""
        for path in self._blobs.iter_logs():
            with suppress(FileNotFoundError), open(path, "rb") as file:
                while block := file.read(_BLOCK_BYTES):
                    channel.send({"name": f"{path.parent.name}/{path.name}"}, block)
        channel.send({})

    def _handle_purge(self, channel: Channel, request: Header, payload: bytes) -> None:
        self._delete_purged(self._blobs.list_jobs())
        channel.send({})

    def _get_free_bytes(self, channel: Channel, request: Header, payload: bytes) -> None:
        channel.send({"free_bytes": self._blobs.get_free_bytes()})

    def collect_garbage(self) -> None:
        """Delete the logs of jobs that were purged while the head was down, or before their logs arrived."""
        purge_count = head.read_purge_count(self._connection)
        new_jobs = self._blobs.pop_new_jobs()
        if purge_count:
            self._delete_purged(new_jobs if purge_count == self._purge_count else self._blobs.list_jobs())
        self._purge_count = purge_count

    def _delete_purged(self, job_ids: list[int]) -> None:
        if job_ids:
            self._blobs.delete_jobs(set(jobs.find_purged_jobs(self._connection, job_ids)))
