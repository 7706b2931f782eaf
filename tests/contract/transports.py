"""The recording transport and the socket server of the contract tests."""

import socketserver
import tempfile
import threading
from contextlib import contextmanager

from farm.server.sessions import serve_connection
from farm.service.access import Principal


def covers(*request_types):
    """Declare a test as the contract test of `request_types`. It fails unless it sends each of them."""

    def mark(test):
        test.covered_types = request_types
        return test

    return mark


class RecordingTransport:
    """Adds the type of each request to `sent_types`."""

    def __init__(self, inner, sent_types):
        self._inner, self._sent_types = inner, sent_types

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def send(self, request):
        self._sent_types.add(type(request))
        return self._inner.send(request)

    def stream(self, request):
        self._sent_types.add(type(request))
        return self._inner.stream(request)


@contextmanager
def serve_without_accounts(url):
    """Serve the store at `url` on a Unix socket, and yield its path. Any user name is an administrator."""

    def authenticate(_connection, uid, requested_user):
        return Principal(requested_user, uid, is_admin=True)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            serve_connection(url, self.request, authenticate)

    with (
        tempfile.TemporaryDirectory() as directory,
        socketserver.ThreadingUnixStreamServer(f"{directory}/farm.sock", Handler) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server.server_address
        finally:
            server.shutdown()
