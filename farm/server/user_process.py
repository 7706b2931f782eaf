"""`python -P -m farm.server.user_process`: handle the connections of one user, each in a thread.

The listener passes the connections through standard input. The process runs as the server's account, never
as the user, because it has the store's URL.
"""

import logging
import os
import resource
import select
import signal
import socket
import threading
from contextlib import suppress

from farm.errors import RefusedError
from farm.model import limits
from farm.server.sessions import send_error, serve_connection

_IDLE_SECONDS = 600
_THREAD_STACK_BYTES = 2 * 2**20


def _set_resource_limits() -> None:
    max_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_descriptors, max_descriptors))
    with suppress(ValueError):  # The inherited limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (limits.USER_MEMORY_BYTES, limits.USER_MEMORY_BYTES))
    threading.stack_size(_THREAD_STACK_BYTES)


def main() -> None:
    """Serve connections until the listener exits, or until there has been none for `_IDLE_SECONDS`."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _set_resource_limits()
    url, channel = os.environ["FARM_URL"], socket.socket(fileno=0)
    threads: list[threading.Thread] = []
    while True:
        is_readable = select.select([channel], [], [], _IDLE_SECONDS)[0]
        threads = [thread for thread in threads if thread.is_alive()]
        if not is_readable:
            if not threads:
                return
            continue
        message, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        if not message:
            return
        for peer in (socket.socket(fileno=descriptor) for descriptor in descriptors):
            if len(threads) < limits.USER_CONNECTIONS:
                threads.append(threading.Thread(target=serve_connection, args=(url, peer), daemon=True))
                threads[-1].start()
                continue
            with peer:
                reason = f"you already have {limits.USER_CONNECTIONS} connections to this host's server"
                send_error(peer, RefusedError(f"{reason}: close some, or wait for your commands to end"))


if __name__ == "__main__":
    main()
