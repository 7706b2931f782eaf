"""A reverse proxy that terminates TLS on loopback, and replaces the Host header as nginx does by default."""

import http.client
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from farm.embedded.certificate import ensure_certificate


@contextmanager
def run_tls_proxy(upstream_address):
    """Yield the https URL of a proxy for the HTTP server at `upstream_address`, which is HOST:PORT."""

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            # The browser closes the connections that it no longer needs, also during the handshake.
            with suppress(OSError):
                super().handle()

        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {**self.headers, "Host": upstream_address, "Connection": "close"}
            with closing(http.client.HTTPConnection(upstream_address, timeout=60)) as upstream:
                upstream.request(self.command, self.path, body, headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_POST = forward_request

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ensure_certificate())
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
