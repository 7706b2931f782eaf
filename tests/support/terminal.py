"""Run the installed command on a pseudo-terminal."""

import os
import pty
import re
import select
import subprocess
import termios
from contextlib import suppress

from tests.support.cluster import FARM
from tests.support.waiting import wait_until


class Terminal:
    """The command, with a pseudo-terminal as its controlling one."""

    def __init__(self, arguments, columns=120):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (24, columns))
        self._seen = b""
        self.process = subprocess.Popen(
            [
                "env",
                "--default-signal",
                "-u",
                "NO_COLOR",
                "-u",
                "COLUMNS",
                "-u",
                "LINES",
                "TERM=xterm",
                "setsid",
                "--ctty",
                FARM,
                *arguments,
            ],
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()

    def text(self):
        with suppress(OSError):  # The command has closed its side.
            while select.select([self._master], [], [], 0)[0]:
                self._seen += os.read(self._master, 65536)
        return self._seen.decode(errors="replace")

    def expect(self, text):
        wait_until(lambda: text in self.text(), f"{text!r} on the terminal")

    def press_ctrl_c(self):
        os.write(self._master, b"\x03")

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            self._master = None


def read_terminal_lines(*arguments):
    """Run a command that must succeed on an 80-column terminal, and return its lines without colors."""
    with Terminal(list(map(str, arguments)), columns=80) as terminal:
        wait_until(lambda: terminal.text() and terminal.process.poll() is not None, "the command to exit")
        assert terminal.process.returncode == 0, terminal.text()
        return re.sub(r"\x1b\[[0-9]*m", "", terminal.text()).splitlines()
