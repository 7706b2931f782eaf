"""Functions that both kinds of executor can import."""

import os
import time
from pathlib import Path

from tests.support.waiting import wait_until

STATE = None


class Gate:
    """A call that says when it has started, and returns when the test lets it."""

    def __init__(self, directory, name="gate"):
        self._started, self._opened = Path(directory, f"{name}.started"), Path(directory, f"{name}.opened")

    def __call__(self, value=None):
        self._started.write_text(f"{os.getpid()}\n")
        wait_until(self._opened.exists, "the gate to open", 100)
        return value

    def wait_until_reached(self):
        """Wait for the call to start, and return its process."""
        return int(
            wait_until(lambda: self._started.exists() and self._started.read_text(), "the call to start")
        )

    def open(self):
        self._opened.touch()


def append_line(path, word):
    with open(path, "a") as file:
        file.write(f"{word}\n")
    return word


def echo(*args, **kwargs):
    return args, kwargs


def raise_error(error):
    raise error


def set_global(value):
    global STATE
    STATE = value


def get_global():
    return STATE


def return_unpicklable():
    return (number for number in range(3))


def sleep_forever():
    time.sleep(1000)
