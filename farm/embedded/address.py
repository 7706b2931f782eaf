"""The address of `farm up --listen`."""

import re
import socket
from typing import NamedTuple

from farm.errors import InputError, RefusedError

_ADDRESS_PATTERN = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9][A-Za-z0-9_.-]*)):([0-9]{1,5})")


class ListenAddress(NamedTuple):
    """A TCP address to listen on."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> ListenAddress:
        """Parse HOST:PORT. An IPv6 host must be in brackets."""
        match = _ADDRESS_PATTERN.fullmatch(text)
        if not match or not 0 < int(match[3]) < 65536:
            raise InputError(
                f"--listen needs HOST:PORT with a port from 1 to 65535, not {text!r}. "
                "For every interface, use 0.0.0.0:6390."
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def covers(self, other: ListenAddress) -> bool:
        """Return True if this is the wildcard address for the port and IP version of `other`."""
        return self == ("::" if ":" in other.host else "0.0.0.0", other.port)

    def to_public(self) -> ListenAddress:
        """Return the address that other machines connect to: a wildcard host becomes the hostname."""
        return self._replace(host=socket.gethostname()) if self.host in ("0.0.0.0", "::") else self

    def create_server(self) -> socket.socket:
        """Return a socket that listens on this address."""
        try:
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server(self, family=family, backlog=1024)
        except OSError:
            raise RefusedError(
                f"cannot listen on {self}. Choose a free port on an address of this machine."
            ) from None
