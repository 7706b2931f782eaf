"""Deliver signals through a pipe, for event loops that poll descriptors and start child processes."""

import operator
import os
import signal


def create_signal_pipe(*signals: int) -> int:
    """Return a descriptor from which the number of each of `signals` can be read as it arrives.

    The signals get a handler, because a child would inherit an ignored or blocked signal.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, operator.is_)  # A no-op handler that runs no Python code.
    return reader
