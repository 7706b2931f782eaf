"""A runner's handle on its reusable interpreter. I/O is non-blocking, since the peer runs users' code."""

import ctypes
import fcntl
import os
import pickle
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from workers.clock import clock
from workers.python.call_worker import JOURNAL_ENTRY_HEADER, REPLY_HEADER

_READ_BYTES = 1 << 18
# A large value costs one poll per socket buffer. The kernel caps this size at `net.core.wmem_max`.
_SOCKET_BUFFER_BYTES = 1 << 21

type CallRequest = tuple[int, int, bytes]
"""A task index, an attempt number and the pickled arguments."""
type JournalEntry = tuple[float, float, int, bytes]
"""A call's end time, the interpreter's cumulative CPU seconds and peak KiB, and the pickled result."""


class Reply(NamedTuple):
    """The interpreter's report on a call. `cpu_seconds` and `peak_kib` cover the lifetime of the process."""

    outcome: int
    must_exit: bool
    seconds: float
    cpu_seconds: float
    peak_kib: int
    message: str
    result: bytes


def _create_memory_file() -> int:
    """Return an inheritable descriptor of an anonymous in-memory file."""
    # Pythons built for old systems, as conda's are, may have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"farm-journal", 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Interpreter:
    """One interpreter process and the state of its current call."""

    def __init__(self, spawn: Callable[[list[str]], int], extra_descriptors: list[int]) -> None:
        """Start the process with `spawn`, which takes the descriptor numbers of the socket and the journal.

        `poller` also watches `extra_descriptors`.
        """
        with ExitStack() as parent_files, ExitStack() as child_files:
            channel, child_channel = socket.socketpair()
            parent_files.enter_context(channel)
            child_files.enter_context(child_channel).set_inheritable(True)
            for end in (channel, child_channel):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
            child_journal = _create_memory_file()
            child_files.callback(os.close, child_journal)
            # The journal is reopened so that each side has its own file offset, which tells it where its
            # append was written.
            self._journal = os.open(f"/proc/self/fd/{child_journal}", os.O_RDWR | os.O_APPEND)
            parent_files.callback(os.close, self._journal)
            fcntl.fcntl(child_journal, fcntl.F_SETFL, os.O_APPEND)
            self.pid = spawn([str(child_channel.fileno()), str(child_journal)])
            self._files = parent_files.pop_all()
        self.recorded_cpu_seconds = 0.0
        """The CPU time that has already been charged to calls."""
        self.reply: Reply | None = None
        self.disconnected = False
        self.descriptor = channel.fileno()
        self.poller = select.poll()
        """The socket is registered first, so a poll that reports a reply also reports all earlier output."""
        for descriptor in (self.descriptor, *extra_descriptors):
            self.poller.register(descriptor, select.POLLIN)
        channel.setblocking(False)
        self._channel = channel
        self._function = b""
        self._unsent = memoryview(b"")
        self._received = bytearray()

    def send_calls(
        self,
        function: bytes,
        calls: list[CallRequest],
        initializer: bytes = b"",
        deadline: float = 0,
        max_kib: float = 0,
    ) -> None:
        """Start a batch. Only its first call may start after `deadline` or with memory above `max_kib`."""
        new_function = b"" if function is self._function else function
        self._function, self.reply = function, None
        self._unsent = memoryview(
            pickle.dumps((initializer, new_function, calls, deadline, max_kib), protocol=4)
        )
        self._send_pending_data()
        if self._unsent:
            self.poller.modify(self.descriptor, select.POLLIN | select.POLLOUT)

    def run_batch(
        self, function: bytes, calls: list[CallRequest], deadline: float, max_kib: float
    ) -> list[JournalEntry]:
        """Run `calls` unsupervised until `deadline` or any event, and return the entries of the finished
        ones.

        On return the next call has started, as if it had been sent alone, and no later call can start.
        """
        os.ftruncate(self._journal, 0)
        self.send_calls(function, calls, b"", deadline, max_kib)
        self.poller.poll(max(0, deadline - clock()) * 1000)
        os.write(self._journal, b".")
        journal = os.pread(self._journal, os.lseek(self._journal, 0, os.SEEK_CUR) - 1, 0)
        entries, offset = [], 0
        while (result_offset := offset + JOURNAL_ENTRY_HEADER.size) <= len(journal):
            ended_at, cpu_seconds, peak_kib, length = JOURNAL_ENTRY_HEADER.unpack_from(journal, offset)
            if (offset := result_offset + length) <= len(journal):
                entries.append((ended_at, cpu_seconds, peak_kib, journal[result_offset:offset]))
        return entries

    def handle_event(self, event: int) -> None:
        """Send or receive, according to the poll `event` of the socket."""
        if event == select.POLLOUT:
            self._send_pending_data()
            if not self._unsent:
                self.poller.modify(self.descriptor, select.POLLIN)
            return
        try:
            data = self._channel.recv(_READ_BYTES if self._received else 4096)
        except ConnectionError:
            data = b""
        self.disconnected = not data
        received = self._received
        received += data
        if len(received) < REPLY_HEADER.size:
            return
        outcome, must_exit, seconds, cpu_seconds, peak_kib, message_length, result_length = (
            REPLY_HEADER.unpack_from(received)
        )
        result_offset = REPLY_HEADER.size + message_length
        if len(received) >= result_offset + result_length:
            message = received[REPLY_HEADER.size : result_offset].decode(errors="replace")
            self.reply = Reply(
                outcome,
                must_exit,
                seconds,
                cpu_seconds,
                peak_kib,
                message,
                bytes(memoryview(received)[result_offset:]),
            )
            received.clear()

    def _send_pending_data(self) -> None:
        try:
            self._unsent = self._unsent[self._channel.send(self._unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.disconnected = True

    def close(self) -> None:
        """Close the socket, which makes the interpreter exit."""
        self._files.close()
