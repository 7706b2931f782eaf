"""Identify the code that an attempt runs: a digest of its programs and scripts, and the git commit."""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from hashlib import file_digest, sha256
lazy import subprocess

from farm.model.command.launch import Launch
from farm.model.command.named_paths import SOURCE_SUFFIXES, get_shell_script
from farm.store.attempts import CODE_DIGEST_BYTES

_WORD = re.compile(r"""[^\s=,:;'"`()<>|&]+""")
_MAX_HASHED_BYTES = 64 << 20
"""A larger file is identified by its size and modification time, as hashing it would delay the task."""
_GIT_TIMEOUT_SECONDS = 2


def list_code_paths(launch: Launch, script: bytes | None, programs: Iterable[str]) -> tuple[str, ...]:
    """Return the paths that may be code: the installed `programs`, and the paths in the command.

    A relative path refers to a task's directory. Words with placeholders or variables are omitted.
    """
    text = " ".join((*launch.command, launch.shell or "", get_shell_script(launch, script)))
    words = (word for word in _WORD.findall(text) if "/" in word or word.endswith(SOURCE_SUFFIXES))
    return tuple(sorted({*programs, *(word for word in words if "{" not in word and "$" not in word)}))


@lru_cache(maxsize=1024)
def _hash_file(path: str, size: int, mtime_ns: int, ctime_ns: int, inode: int) -> bytes:
    """Return the digest of a file. The arguments after `path` invalidate the cache when it changes."""
    if size <= _MAX_HASHED_BYTES:
        with suppress(PermissionError), open(path, "rb") as file:
            return file_digest(file, "sha256").digest()
    return sha256(f"{size} {mtime_ns}".encode()).digest()


def _read_digest(path: str) -> bytes | None:
    """Return the digest of an executable or a source file, or None if `path` is neither."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and (status.st_mode & 0o111 or path.endswith(SOURCE_SUFFIXES)):
            return _hash_file(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return None


def _run_rev_parse(directory: str, argument: str) -> bytes:
    """Return the output of `git rev-parse`, or b"" if git is missing or fails."""
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "-C", directory, "rev-parse", argument],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_SECONDS,
            check=True,
        ).stdout.strip()
    return b""


@lru_cache(maxsize=64)
def _find_linked_git_directory(work_tree: str, mtime_ns: int) -> bytes:
    return _run_rev_parse(work_tree, "--absolute-git-dir")


@lru_cache(maxsize=64)
def _resolve_head(work_tree: str, mtime_ns: int) -> bytes:
    return bytes.fromhex(_run_rev_parse(work_tree, "HEAD").decode())


def _read_commit(directory: str) -> bytes:
    """Return the commit of the work tree that contains `directory`, or b"".

    git takes a lock file in its directory whenever HEAD moves, so it is run again only if that was modified.
    """
    with suppress(OSError, ValueError):
        while not os.access(git_path := f"{directory}/.git", os.F_OK):
            if not directory:
                return b""
            directory = directory.rpartition("/")[0]
        status = os.stat(git_path)
        if not stat.S_ISDIR(status.st_mode):
            status = os.stat(_find_linked_git_directory(directory, status.st_mtime_ns))
        return _resolve_head(directory, status.st_mtime_ns)
    return b""


def read_code_version(launch: Launch, code_paths: Iterable[str], directory: str) -> list[int]:
    """Return the value of `AttemptRecord.code` for a task that starts now in `directory`.

    The digest depends only on the files' contents, so a copy of the same code has the same digest.
    """
    digests = {_read_digest(os.path.join(directory, path)) for path in code_paths}
    content = b"".join(sorted(filter(None, digests))) + (launch.script_digest or "").encode()
    parts = sha256(content).digest(), _read_commit(directory)
    return [int.from_bytes(part[:CODE_DIGEST_BYTES]) for part in parts if part]
