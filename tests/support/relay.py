import select
import socket
import threading
from contextlib import suppress


class Relay:
    """A proxy for the store's Unix socket, which simulates a network partition without privileges."""

    def __init__(self, target):
        self._target, self._connected, self._closed = target, True, False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{target}.relay")
        self._listener.listen()
        self.url = f"unix://{target}.relay"
        self._peers = {}
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def disconnect(self):
        self._connected = False

    def reconnect(self):
        self._connected = True

    def close(self):
        self._closed = True
        self._thread.join()
        for connection in (self._listener, *self._peers):
            connection.close()

    def _serve(self):
        while not self._closed:
            for connection in select.select([self._listener, *self._peers], [], [], 0.05)[0]:
                if connection is self._listener:
                    downstream, upstream = connection.accept()[0], socket.socket(socket.AF_UNIX)
                    upstream.connect(self._target)
                    self._peers |= {downstream: upstream, upstream: downstream}
                elif connection in self._peers and not self._forward(connection):
                    self._peers.pop(self._peers[connection]).close()
                    self._peers.pop(connection).close()

    def _forward(self, connection):
        with suppress(OSError):
            if (data := connection.recv(65536)) and self._connected:
                self._peers[connection].sendall(data)
                return True
        return False
