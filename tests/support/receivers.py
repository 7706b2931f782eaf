"""A webhook and an SMTP server on loopback, which record what they receive."""

import email
import email.policy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import StreamRequestHandler, ThreadingTCPServer


class WebhookHandler(BaseHTTPRequestHandler):
    """Respond with the server's `status`. Accepted payloads go to `messages`, and others to `rejected`."""

    def do_POST(self):
        payload, status = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.status
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()
        (self.server.messages if status == 200 else self.server.rejected).append(
            payload | {"path": self.path}
        )

    def log_message(self, *_):
        pass


class SmtpHandler(StreamRequestHandler):
    """Record each mail as a pair of its envelope recipients and its parsed message."""

    def handle(self):
        recipients = []
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            command = line[:4].upper()
            if command == b"RCPT":
                recipients.append(line.decode().partition("<")[2].partition(">")[0])
            elif command == b"DATA":
                self.wfile.write(b"354 continue\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                message = email.message_from_bytes(data, policy=email.policy.default)
                self.server.messages.append((recipients, message))
            self.wfile.write(b"221 closing\r\n" if command == b"QUIT" else b"250 ok\r\n")


@contextmanager
def run_receiver(handler):
    with ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        server.messages, server.rejected, server.status = [], [], 200
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
