"""Python calls in the store: functions and arguments from the submitter, and results back to it.

Everything is bytes here. Only a call's submitter and its interpreter load a pickle.

A step's hash holds the initializer, and each function once under its digest. The field of a call's ordinal
holds its function's digest, followed by its arguments if they are small. Large arguments have their own
field, so that a runner can read all the calls of a claim at once without knowing their sizes.

Lua copies and hashes every byte that it receives, so large values are written with HSET before the script.
HSET cannot check the store's identity, so their field names begin with the step's token. A large result is
stored likewise, and the stream carries its field name instead. No pickle begins like a token.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from farm.errors import FarmError, NotFoundError, RefusedError
from farm.model.calls import (
    MAX_CALLS_PER_REQUEST,
    MAX_INLINE_ARGUMENT_BYTES,
    Payload,
    ResultPosition,
    get_arguments_field_name,
)
from farm.model.job.parent import ParentTask
from farm.store.schema import functions
lazy from farm.store.connection import ScriptError, StoreConnection, StoreIdentityError, disable_retries
lazy from farm.store.nesting import WaitReporter
lazy from farm.store.schema.messages import (
    AddCallsRequest,
    CallsRequest,
    CheckCallsRequest,
    RenewSubmitterRequest,
    WithdrawCallsRequest,
    WriteReply,
)

_LARGE_VALUE_BYTES = 2**15
# Below this size, passing a value through Lua is faster than a separate synced write.
_MIN_DIRECT_WRITE_BYTES = 2**19
_DIGEST_LENGTH = 32

type _Connection = StoreConnection
"""A dataclass evaluates its annotations, and the alias keeps that from importing redis-py in a launcher."""


class JobClosedError(RefusedError):
    """The job accepts no more calls. `cancelled` is False if it was skipped or reached a failure limit."""

    def __init__(self, job: int, cancelled: bool) -> None:
        super().__init__(f"job {job} " + ("was cancelled" if cancelled else f"gave up: see `farm why {job}`"))
        self.cancelled = cancelled


@dataclass(frozen=True)
class CallStep:
    """The only step of a job of calls. `token` distinguishes it from a later job with the same id."""

    connection: _Connection
    job: int
    token: str
    parent: ParentTask | None = None
    """The task in which the submitter runs, if any."""

    @cached_property
    def _wait_reporter(self) -> WaitReporter:
        return WaitReporter(self.connection, self.parent)

    @property
    def _request(self) -> CallsRequest:
        return {"step": f"{self.job}:1", "token": self.token}

    def _call_script[Request: Mapping[str, object], Reply: WriteReply](
        self, script: functions.Script[Request, Reply], request: Request, *blobs: bytes
    ) -> Reply:
        try:
            reply = script.call(self.connection, request, *blobs)
        except ScriptError as error:
            if error.code == "job_closed":
                raise JobClosedError(self.job, error.detail == "cancelled") from None
            if error.code == "store_full":
                raise RefusedError(f"the store takes no new calls: {error.detail}") from None
            raise NotFoundError(f"job {self.job} was purged, or the store was rolled back") from None
        self.connection.drain_work_list(reply)
        return reply

    @property
    def _key(self) -> str:
        return f"farm:calls:{self.job}:1"

    def add_calls(self, first: int, payloads: Sequence[Payload], shared: Mapping[str, bytes]) -> None:
        """Append calls from the ordinal `first` on. `shared` has the functions that the store lacks."""
        values = {name.encode(): content for name, content in shared.items()}
        for ordinal, (function, arguments) in enumerate(payloads, first):
            if len(arguments) <= MAX_INLINE_ARGUMENT_BYTES:
                values[b"%d" % ordinal] = function.encode() + arguments
            else:
                values[b"%d" % ordinal], values[get_arguments_field_name(ordinal).encode()] = (
                    function.encode(),
                    arguments,
                )
        names = [name for name, value in values.items() if len(value) > _LARGE_VALUE_BYTES]
        size = sum(len(values[name]) for name in names)
        large = {
            self.token + name.decode(): values.pop(name) for name in names if size > _MIN_DIRECT_WRITE_BYTES
        }
        check_request: CheckCallsRequest = {**self._request, "first_ordinal": first, "bytes": size}
        if large and self._call_script(functions.CHECK_CALLS, check_request):
            return  # This is a repeat, and the calls have been added.
        request: AddCallsRequest = {
            **self._request,
            "first_ordinal": first,
            "count": len(payloads),
            "staged_field": next(iter(large), None),
        }
        try:
            if large:
                # redis-py sends a memoryview without copying it.
                items = (argument for name, value in large.items() for argument in (name, memoryview(value)))
                self.connection.execute_command("HSET", self._key, *items)
            self._call_script(
                functions.ADD_CALLS, request, *(argument for item in values.items() for argument in item)
            )
        except NotFoundError, StoreIdentityError:
            # The step no longer exists, so nothing else would delete these values.
            if large:
                self.connection.execute_command("HDEL", self._key, *large)
            raise

    def renew_submitter(
        self, obsolete_fields: Sequence[str], read: ResultPosition, *, accepts_calls: bool, done: bool
    ) -> float:
        """Delete `obsolete_fields` and the results up to `read`, or all if `done`. Return the lease."""
        names = [*obsolete_fields, *(self.token + name for name in obsolete_fields if not name.isdigit())]
        for start in range(0, 1 if done else max(len(names), 1), MAX_CALLS_PER_REQUEST):
            request: RenewSubmitterRequest = {
                **self._request,
                "read_position": read.entry,
                "collected_bytes": read.size,
                "accepts_calls": accepts_calls,
                "done": done,
                "obsolete_fields": names[start : start + MAX_CALLS_PER_REQUEST],
            }
            reply = self._call_script(functions.RENEW_SUBMITTER, request)
        return reply["lease"] / 1000

    def withdraw_calls(self, ordinals: Sequence[int]) -> None:
        """Cancel those of the calls that have never been claimed."""
        # Runners claim in ascending order, so cancelling in descending order withdraws the most calls.
        for stop in range(len(ordinals), 0, -MAX_CALLS_PER_REQUEST):
            batch = ordinals[max(0, stop - MAX_CALLS_PER_REQUEST) : stop]
            request: WithdrawCallsRequest = {**self._request, "ordinals": batch}
            self._call_script(functions.WITHDRAW_CALLS, request)

    def read_results(
        self, after: ResultPosition, seconds: float = 0
    ) -> tuple[ResultPosition, dict[int, bytes]]:
        """Return the next position and the results after `after` by ordinal, waiting `seconds` for one."""
        self._wait_reporter.report_wait([self.job])
        block = ("BLOCK", max(1, round(seconds * 1000))) if seconds > 0 else ()
        reply = self.connection.execute_command(
            "XREAD", "COUNT", 16, *block, "STREAMS", f"farm:call_results:{self.job}:1", after.entry
        )
        token, entry, results = self.token.encode(), after.entry, dict[int, bytes]()
        for position, fields in reply[0][1] if reply else ():
            if fields.pop(b"token") != token:
                raise NotFoundError(f"job {self.job} is another job now: the store was wiped or rolled back")
            results.update(zip(map(int, fields), fields.values(), strict=True))
            entry = position.decode()
        if large_names := {ordinal: name for ordinal, name in results.items() if name.startswith(token)}:
            contents = self.connection.execute_command("HMGET", self._key, *large_names.values())
            results.update(zip(large_names, (content or b"" for content in contents), strict=True))
            # The values may be deleted even if the command fails, so the caller must not read again.
            with suppress(FarmError):
                self.connection.execute_command("HDEL", self._key, *large_names.values())
        return ResultPosition(entry, after.size + sum(map(len, results.values()))), results

    def store_large_result(self, ordinal: int, number: int, result: bytes) -> bytes:
        """Return the value to report: `result` itself, or its field name if it was written directly."""
        if len(result) > _MIN_DIRECT_WRITE_BYTES:
            with suppress(FarmError), disable_retries():
                # If the call is gone, nobody awaits the result, and HSET could create a key that leaks.
                if self.connection.execute_command("HEXISTS", self._key, ordinal):
                    name = f"{self.token}{ordinal}={number}".encode()
                    self.connection.execute_command("HSET", self._key, name, memoryview(result))
                    return name
        return result

    def read_payloads(self, ordinals: Sequence[int]) -> dict[int, Payload]:
        """Return the calls that still exist. Large arguments are left empty: see `read_arguments`."""
        stored = self.connection.execute_command("HMGET", self._key, *ordinals)
        return {
            ordinal: Payload(content[:_DIGEST_LENGTH].decode(), content[_DIGEST_LENGTH:])
            for ordinal, content in zip(ordinals, stored, strict=True)
            if content
        }

    def read_arguments(self, ordinal: int) -> bytes | None:
        """Return a call's large arguments."""
        return self.read_shared_value(get_arguments_field_name(ordinal))

    def read_shared_value(self, name: str) -> bytes | None:
        """Return a function by its digest, or the initializer."""
        values: list[bytes | None] = self.connection.execute_command(
            "HMGET", self._key, self.token + name, name
        )
        return values[0] or values[1]
