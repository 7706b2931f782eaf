"""The wire format of requests, responses and errors: MessagePack, validated against the declared types.

msgspec converts between records and built-in values, and validates them. The msgpack package serializes
those values, because msgspec's own encoders reject the surrogates in file names that are not UTF-8.
"""

import pkgutil
from collections.abc import Callable
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib import import_module
from types import get_original_bases
from typing import Any, get_args

import msgpack
import msgspec

import farm.protocol
from farm.errors import ERROR_TYPES, FarmError, InputError
from farm.model.sweep.indices import IndexSet
from farm.model.sweep.product import Sweep
from farm.protocol.base import Request, StreamRequest

type AnyRequest = Request[Any] | StreamRequest[Any]


def _encode_sweep(sweep: Sweep) -> tuple[dict[str, Any], list[bytes]]:
    description, chunks = sweep.to_dict()
    return description, list(chunks.values())


def _decode_sweep(value: tuple[dict[str, Any], list[bytes]]) -> Sweep:
    # The digests are computed here, because jobs share chunks by digest and a sender could forge one.
    chunks = {sha256(chunk).hexdigest(): chunk for chunk in value[1]}
    sweep = Sweep.from_dict(value[0], chunks.__getitem__)
    sweep.to_dict()  # Raises KeyError if a chunk is missing.
    return sweep


# For each class that msgspec does not support: the type that represents it, and the conversions to and
# from that type.
_CONVERSIONS: dict[type, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    range: (tuple[int, int, int], lambda span: (span.start, span.stop, span.step), lambda args: range(*args)),
    IndexSet: (
        tuple[list[range], int],
        lambda set_: (set_.ranges, set_.stride),
        lambda args: IndexSet(*args),
    ),
    Sweep: (tuple[dict[str, Any], list[bytes]], _encode_sweep, _decode_sweep),
}
_BIG_INTEGER = 1
"""The extension type of an integer over 64 bits, which a task's result can contain."""


@cache
def get_request_types() -> dict[str, type[AnyRequest]]:
    """Return every request type of the protocol by name."""
    for module in pkgutil.iter_modules(farm.protocol.__path__, "farm.protocol."):
        import_module(module.name)
    # With slots=True, dataclass replaces a class, and the original remains a subclass until it is collected.
    subclasses = [*Request.__subclasses__(), *StreamRequest.__subclasses__()]
    return {each.__name__: getattr(import_module(each.__module__), each.__name__) for each in subclasses}


def _get_response_type(request: AnyRequest) -> Any:
    return get_args(get_original_bases(type(request))[0])[0]


def _encode_custom(value: object) -> Any:
    if type(value) not in _CONVERSIONS:
        raise TypeError(f"the protocol cannot encode a {type(value).__name__}")
    return _CONVERSIONS[type(value)][1](value)


def _decode_custom(value_type: type, value: Any) -> Any:
    representation, _, decode = _CONVERSIONS[value_type]
    return decode(_convert_value(value, representation))


def _convert_value(value: Any, value_type: Any) -> Any:
    return msgspec.convert(value, value_type, builtin_types=(bytes, datetime), dec_hook=_decode_custom)


def _pack_big_integer(value: int) -> Any:
    return msgpack.ExtType(_BIG_INTEGER, hex(value).encode())


def _pack_value(value: object) -> bytes:
    builtins = msgspec.to_builtins(value, builtin_types=(bytes, datetime), enc_hook=_encode_custom)
    data: bytes = msgpack.packb(
        builtins, datetime=True, default=_pack_big_integer, unicode_errors="surrogatepass"
    )
    return data


def _unpack_value(data: bytes) -> Any:
    return msgpack.unpackb(
        data,
        timestamp=3,
        ext_hook=lambda _, digits: int(digits, 16),
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


def encode_request(request: AnyRequest) -> bytes:
    """Encode the name of the request's type and its fields."""
    return _pack_value((type(request).__name__, request))


def decode_request(data: bytes) -> AnyRequest:
    """Decode and validate a request. Raise InputError if `data` is not a valid request."""
    try:
        name, fields = _convert_value(_unpack_value(data), tuple[str, Any])
        if name not in get_request_types():
            raise ValueError(f"unknown type {name[:100]!r}")
        request: AnyRequest = _convert_value(fields, get_request_types()[name])
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise InputError(f"malformed request: {error}") from None
    return request


def encode_response(response: object) -> bytes:
    """Encode a response, or one item of a stream."""
    return _pack_value(response)


def decode_response(request: AnyRequest, data: bytes) -> Any:
    """Decode a response or stream item as the type that `request` declares."""
    return _convert_value(_unpack_value(data), _get_response_type(request))


def encode_error(error: FarmError) -> bytes:
    """Encode an error's code and message, and the ids of the jobs that were submitted before it."""
    return _pack_value((error.error_code, str(error), error.submitted))


def decode_error(data: bytes) -> FarmError:
    """Decode an error as the class that declares its code, or as FarmError if the code is unknown."""
    code, message, submitted = _convert_value(_unpack_value(data), tuple[str, str, tuple[int, ...]])
    error = ERROR_TYPES.get(code, FarmError)(message)
    error.submitted = submitted
    return error
