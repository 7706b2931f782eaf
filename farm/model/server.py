"""The options of a server process."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ServerOptions:
    """What a server does besides running the background loop."""

    blob_directory: str | None = None
    """The directory of the blob store, which only the head's server has."""
    listen: str | None = None
    """The address at which other machines reach the blob store, or None for no TCP port."""
    port: int = 0
    """The port at `listen`. 0 selects a free one."""
