"""The base classes of all requests.

A request is a frozen dataclass. Its fields and its response hold only data that `farm.protocol.codec`
can encode. The handler of a request in `farm.protocol.NAME` is in `farm.service.NAME`.
"""


class Request[Response]:
    """A request that has one response."""

    __slots__ = ()


class StreamRequest[Item]:
    """A request whose response is a sequence of items, produced as the client consumes them."""

    __slots__ = ()
