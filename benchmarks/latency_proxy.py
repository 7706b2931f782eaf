"""A proxy for a store's Unix socket that delays every byte, in both directions."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator


async def _forward_bytes(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            loop.call_later(seconds, writer.write, data)
    await asyncio.sleep(seconds)
    writer.close()


@contextlib.contextmanager
def start_latency_proxy(url: str, seconds: float) -> Iterator[str]:
    """Yield a URL of the store at `url` with `seconds` of latency in each direction."""
    path = url.rpartition("@")[2]

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        store_reader, store_writer = await asyncio.open_unix_connection(path)
        await asyncio.gather(
            _forward_bytes(reader, store_writer, seconds), _forward_bytes(store_reader, writer, seconds)
        )

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_unix_server(handle_connection, path + "2"))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield url + "2"
    finally:
        loop.call_soon_threadsafe(server.close)
