"""In the agent: resolve the accounts that this node's runners rejected, until they can be used again."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from farm.errors import FarmError
from workers.accounts import AccountError, resolve_account
from workers.node import Node

_CHECK_INTERVAL_SECONDS = 3


class AccountChecker:
    """Checks run in a thread, since a directory service that does not respond must not delay heartbeats."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._accepted: list[str] = []
        self._thread: threading.Thread | None = None

    def check_accounts(self, keys: Sequence[str]) -> None:
        """Start checking the accounts `keys`, each UID:NAME, unless a check is running."""
        if keys and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._resolve_accounts, args=(keys,), daemon=True)
            self._thread.start()

    def take_accepted(self) -> list[str]:
        """Return the keys of the accounts that have been resolved since the last call."""
        accepted, self._accepted = self._accepted, []
        return accepted

    def _resolve_accounts(self, keys: Sequence[str]) -> None:
        time.sleep(_CHECK_INTERVAL_SECONDS)
        with closing(self._node.connect()) as connection:
            for key in keys:
                uid, _, name = key.partition(":")
                with suppress(AccountError, FarmError):
                    resolve_account(connection, name, int(uid))
                    self._accepted.append(key)
