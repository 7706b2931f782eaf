"""The main program of a reusable interpreter, which executes the calls that its runner sends.

It is run by path with the job's Python, which may be of any version and may not have farm installed. It
therefore imports only the standard library and, after the version check, `farm_pickling` and the job's
cloudpickle.

Each request is a batch of calls. If a call returns a small result before the deadline and has no other
effect, its result is appended to the journal, an in-memory file, and the next call starts without waking the
runner. Any other call, and the last one, ends the batch with a reply on the socket. The runner can end a
batch by appending a marker byte to the journal: an entry that follows the marker is ignored.

The arguments are the descriptors of the socket and the journal, the submitter's Python version, the maximum
result size in bytes, and the entries of the import path.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import importlib.util
import io
import os
import pickle
import resource
import struct
import sys
import termios
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

JOURNAL_ENTRY_HEADER = struct.Struct("<ddQI")
"""The call's end time, the cumulative CPU seconds, the peak memory in KiB, and the length of its result."""
REPLY_HEADER = struct.Struct("<B?ddQII")
"""The outcome, whether the interpreter must exit, the seconds spent in the function, the cumulative CPU
seconds, the peak memory in KiB, and the lengths of the message and the result that follow.
"""
RETURNED, RAISED, LOAD_FAILED, INITIALIZER_FAILED = range(4)

_PR_SET_CHILD_SUBREAPER = 36
_MAX_JOURNALED_RESULT_BYTES = 4096
_LINE_BUFFERED = 1
_LIBC = ctypes.CDLL(None)
_C_STDOUT = ctypes.c_void_p.in_dll(_LIBC, "stdout")


class _CallError(Exception):
    """A failure to load a call or to pickle its result, as opposed to an exception from its function."""

    def __init__(self, outcome: int, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class _EnvironmentVariable:
    """An integer environment variable that is overwritten in place, because setenv leaks each old value.

    This is the only use of CPython's private `os.environ._data`.
    """

    def __init__(self, name: bytes) -> None:
        self._name, self._entry = name, ctypes.create_string_buffer(64)
        self._environ_data = os.environ._data  # type: ignore[attr-defined]
        # `environ` points into the buffer until the process exits, so it must never be freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._entry))

    def set(self, number: int) -> None:
        self._environ_data[self._name] = value = b"%d" % number
        self._entry.value = self._name + b"=" + value
        _LIBC.putenv(self._entry)


def _log_exception(error: BaseException) -> tuple[str, str]:
    """Write the traceback of `error`, without this module's frame, to stderr. Return it and its summary."""
    import traceback

    trace = error.__traceback__ and error.__traceback__.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    with contextlib.suppress(Exception):
        sys.stderr.write(text)
    lines = traceback.format_exception_only(type(error), error)
    return text, next(line for line in lines if not line.startswith(" ")).partition("\n")[0]


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _import_pickling() -> Any:
    """Import the node's `farm_pickling` by path, without putting its directory on the job's import path."""
    root = os.path.realpath(f"{os.path.realpath(__file__)}/../../..")
    spec = importlib.util.spec_from_file_location("farm_pickling", f"{root}/farm_pickling/__init__.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _CallWorker:
    def __init__(self, version: str, max_result_bytes: int) -> None:
        self.dumps: Callable[[object], bytes] | None = None
        self.seconds = 0.0
        self._version, self._max_result_bytes = version, max_result_bytes
        self._create_unpickler: Callable[[io.BytesIO], pickle.Unpickler] = pickle.Unpickler

    def execute_call(self, initializer: bytes, function: bytes, arguments: bytes) -> tuple[int, str, bytes]:
        """Execute one call and flush its output. Return the outcome, a message and the pickled result."""
        try:
            if not self.dumps:
                self._run_initializer(initializer)
            return self._invoke_call(function, arguments)
        except _CallError as error:
            return error.outcome, str(error), b""
        finally:
            for stream in (sys.stdout, sys.stderr):
                try:  # noqa: SIM105 (this runs for every call, and suppress is slower)
                    stream.flush()
                except Exception:
                    pass
            _LIBC.fflush(_C_STDOUT)

    def _run_initializer(self, initializer: bytes) -> None:
        version = ".".join(map(str, sys.version_info[:2]))
        if version != self._version:
            raise _CallError(
                LOAD_FAILED,
                f"{sys.executable} is Python {version}, and cannot load code from Python {self._version}:"
                " pass a matching interpreter= to the Executor",
            )
        try:
            pickling = _import_pickling()
        except ModuleNotFoundError as error:
            raise _CallError(LOAD_FAILED, f"{sys.executable} has no {error.name}: install it there") from None
        if initializer:
            try:
                loader = pickle.Unpickler(io.BytesIO(initializer))
                function, arguments = loader.load()
                function(*arguments)
                state = pickling.InitializerState(loader.memo.copy().values())
                self._create_unpickler = lambda file: pickling.CallUnpickler(file, state)
            except BaseException as error:
                raise _CallError(
                    INITIALIZER_FAILED, f"the initializer failed: {_log_exception(error)[1]}"
                ) from None
        self.dumps = pickling.dumps

    def _load_call(self, pickled_function: bytes, pickled_arguments: bytes) -> tuple[Any, Any, Any]:
        """Unpickle a call. Both pickles use one unpickler, so that their functions share globals."""
        description, file = "function", io.BytesIO(pickled_function)
        load = self._create_unpickler(file).load
        try:
            load()
            description = "arguments"
            # Replace the file's content, since concatenating the pickles would copy them.
            io.BytesIO.__init__(file, pickled_arguments)
            function, arguments, keywords = load()
        except BaseException as error:
            raise _CallError(
                LOAD_FAILED,
                f"{sys.executable} cannot load the call's {description}: {_log_exception(error)[1]}",
            ) from None
        return function, arguments, keywords

    def _invoke_call(self, pickled_function: bytes, pickled_arguments: bytes) -> tuple[int, str, bytes]:
        # The function is unpickled for each call, so that one call's changes to a closure or an object do not
        # affect the next.
        function, arguments, keywords = self._load_call(pickled_function, pickled_arguments)
        started_at = time.monotonic()
        try:
            value = function(*arguments, **keywords)
        except BaseException as error:
            text, summary = _log_exception(error)
            return RAISED, summary, self._dump_result("exception " + type(error).__name__, (error, text))
        finally:
            self.seconds = time.monotonic() - started_at
        return RETURNED, "", self._dump_result("result", (value, None))

    def _dump_result(self, description: str, result: tuple[object, str | None]) -> bytes:
        assert self.dumps
        try:
            pickled = self.dumps(result)
        except BaseException as error:
            raise _CallError(
                RAISED, f"the {description} cannot be pickled: {_log_exception(error)[1]}"
            ) from None
        if len(pickled) > self._max_result_bytes:
            raise _CallError(
                RAISED,
                f"the pickled {description} has {len(pickled):,} bytes, and the limit is"
                f" {self._max_result_bytes:,}: write it to a file and return the path",
            )
        return pickled


def _has_output(pipes: list[int]) -> bool:
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)) != bytes(4) for pipe in pipes)


def _serve_calls(channel: int, journal: int, call_worker: _CallWorker) -> None:
    pid, function, pipes = os.getpid(), b"", [os.dup(1), os.dup(2)]
    index, attempt = _EnvironmentVariable(b"FARM_INDEX"), _EnvironmentVariable(b"FARM_ATTEMPT")
    with open(channel, "rb") as reader:
        while True:
            initializer, new_function, calls, deadline, max_kib = pickle.load(reader)
            function, journal_size = new_function or function, 0
            for call in calls:
                index.set(call[0])
                attempt.set(call[1])
                outcome, message, result = call_worker.execute_call(initializer, function, call[2])
                if os.getpid() != pid:
                    # This is a child that the function forked, and only the parent may reply.
                    os._exit(0)
                usage, child_usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
                cpu = usage.ru_utime + usage.ru_stime + child_usage.ru_utime + child_usage.ru_stime
                now, must_exit = (
                    time.clock_gettime(time.CLOCK_BOOTTIME),
                    not call_worker.dumps or _has_children(),
                )
                needs_runner = (
                    outcome != RETURNED
                    or must_exit
                    or len(result) > _MAX_JOURNALED_RESULT_BYTES
                    or usage.ru_maxrss > max_kib
                )
                if call is calls[-1] or needs_runner or now >= deadline or _has_output(pipes):
                    break
                entry = JOURNAL_ENTRY_HEADER.pack(now, cpu, usage.ru_maxrss, len(result)) + result
                os.write(journal, entry)
                journal_size += len(entry)
                if os.lseek(journal, 0, os.SEEK_CUR) != journal_size:
                    # The runner appended its marker before this entry, so the result is sent as a reply.
                    break
            text = message[:400].encode(errors="replace")
            header = REPLY_HEADER.pack(
                outcome, must_exit, call_worker.seconds, cpu, usage.ru_maxrss, len(text), len(result)
            )
            reply = memoryview(header + text + result)
            while reply:
                reply = reply[os.write(channel, reply) :]


def main() -> None:
    """Execute calls until the runner closes the socket."""
    channel, journal, version, max_result_bytes, *path = sys.argv[1:]
    del sys.argv[1:]
    default_path = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    sys.path[:] = path + [entry for entry in default_path if entry not in path]
    for descriptor in (channel, journal):
        os.set_inheritable(int(descriptor), False)
    # As a subreaper, this process adopts every process that a call leaves running, even after a double fork,
    # so one waitid call detects them.
    _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
    # Line buffering lets `farm logs -f` show the output of a running call, and preserves it in a crash.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _LIBC.setvbuf(_C_STDOUT, None, _LINE_BUFFERED, ctypes.c_size_t(0))
    with contextlib.suppress(ConnectionError, EOFError, pickle.UnpicklingError):
        _serve_calls(int(channel), int(journal), _CallWorker(version, int(max_result_bytes)))


if __name__ == "__main__":
    main()
