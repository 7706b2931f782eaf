"""Small file systems for tests of a full disk."""

import os
import subprocess
from pathlib import Path

import pytest

UNSHARE = ["unshare", *(["--map-root-user"] if os.geteuid() else [])]


def fill_disk(directory):
    """Fill the file system of `directory`. Return the file whose deletion frees the space."""
    filler = Path(directory, f"filler-{os.urandom(4).hex()}")
    with open(filler, "wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError:
            return filler


class SmallDisk:
    """A tmpfs at `path` in a private mount namespace.

    Commands that start with `command_prefix` see it at `path`, and other processes at `external_path`.
    """

    def __init__(self, path, size):
        if subprocess.run([*UNSHARE, "--mount", "true"], capture_output=True).returncode:
            pytest.skip("mount namespaces are not available")
        path.mkdir()
        script = f'mount -t tmpfs -o size={size},mode=700 small "$0" && echo && exec cat'
        self._namespace_process = subprocess.Popen(
            [*UNSHARE, "--mount", "sh", "-c", script, path],
            cwd=path.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace_process.stdout.readline()
        user_flags = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.command_prefix = [
            "nsenter",
            "--target",
            str(self._namespace_process.pid),
            "--mount",
            "--wd",
            *user_flags,
        ]
        self.path, self.external_path = path, Path(f"/proc/{self._namespace_process.pid}/root{path}")

    def close(self):
        self._namespace_process.communicate()
