"""Signing users in to a shared farm's monitor.

A user's link carries a single-use token, which is exchanged for a signed cookie. Each page then sends its
requests through the server's socket on that user's behalf, so the service's authorization applies.
"""

from functools import cache
from typing import Any

from tornado import web

from farm.client.client import Client
from farm.client.socket_transport import SocketTransport
from farm.errors import FarmError
from farm.monitor.pages.base import AuthenticatedHandler
from farm.protocol.identity import GetIdentity, RedeemLoginToken

_COOKIE_NAME = "farm_user"
_SESSION_DAYS = 0.5
_SIGN_IN_HINT = "Run `farm monitor --login`, and open the link that it prints."


def _finish_with_error(handler: web.RequestHandler, status: int, message: str) -> web.Finish:
    handler.set_status(status)
    handler.set_header("Content-Type", "text/plain; charset=utf-8")
    return web.Finish(message)


class Sessions:
    """The signed-in users of the shared farm whose server listens on `socket_path`."""

    def __init__(self, socket_path: str) -> None:
        self._socket_path = socket_path
        self.get_client = cache(self._create_client)

    def _create_client(self, user: str) -> Client:
        client = Client(owner=user)
        client.transport = SocketTransport(self._socket_path, user, retry_timeout=0)
        return client

    def authenticate(self, handler: Any) -> str:
        """Return the request's user. Only an administrator may use a handler of Flower's own pages."""
        if not (cookie := handler.get_signed_cookie(_COOKIE_NAME, max_age_days=_SESSION_DAYS)):
            raise _finish_with_error(handler, 401, f"You are not signed in. {_SIGN_IN_HINT}")
        user: str = cookie.decode()
        if not (isinstance(handler, AuthenticatedHandler) and handler.is_for_all_users):
            try:
                is_admin = self.get_client(user).transport.send(GetIdentity()).is_admin
            except FarmError as error:
                raise _finish_with_error(handler, 503, str(error)) from None
            if not is_admin:
                raise _finish_with_error(handler, 403, "Flower's pages are for administrators.")
        return user


class SignInHandler(web.RequestHandler):
    """The target of the link that `farm monitor --login` prints."""

    def initialize(self, client: Client) -> None:
        self._client = client

    def get(self) -> None:
        try:
            user = self._client.transport.send(RedeemLoginToken(self.get_argument("token", "")))
        except FarmError as error:
            raise _finish_with_error(self, 503, str(error)) from None
        if user is None:
            raise _finish_with_error(self, 401, f"This link has expired or has been used. {_SIGN_IN_HINT}")
        self.set_signed_cookie(_COOKIE_NAME, user, expires_days=None, httponly=True, samesite="Lax")
        self.redirect("/jobs")
