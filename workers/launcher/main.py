"""The launcher process. It starts as root with a fixed environment, and reads no job before it drops that.

Its tasks can signal it but not trace it, so they can stop it from reporting but cannot forge a report.
"""

import os
import shutil
import socket
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from farm.store.attempts import AttemptRecord
from workers import processes
from workers.accounts import drop_privileges
from workers.claim_executor import ClaimExecutor
from workers.launcher.process import LauncherSettings
from workers.launcher.proxies import LeaseProxy, NodeProxy, RunnerChannel, WatchdogProxy
from workers.script_copy import remove_script


def main() -> None:
    """Execute the claims that the runner sends on stdin, until it closes that socket."""
    channel = RunnerChannel(socket.socket(fileno=os.dup(0)))
    with open(os.devnull) as null_device:
        os.dup2(null_device.fileno(), 0)
    settings: LauncherSettings = channel.receive()
    processes.set_process_name("farm-launcher")
    drop_privileges(settings.account)
    processes.forbid_tracing()
    processes.die_with_parent(settings.parent_pid)
    processes.become_subreaper()
    try:
        _execute_claims(channel, settings)
    finally:
        if _is_own_directory(settings.directory):
            remove_script(settings.directory)
            shutil.rmtree(settings.directory, ignore_errors=True)


def _is_own_directory(path: Path) -> bool:
    with suppress(OSError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
    return False


def _execute_claims(channel: RunnerChannel, settings: LauncherSettings) -> None:
    node: Any = NodeProxy(channel)
    create_watchdog: Any = partial(WatchdogProxy, channel)
    executor = ClaimExecutor(
        settings.site,
        settings.directory,
        connection=node,
        signals=node,
        shared_state=node,
        log=node,
        create_watchdog=create_watchdog,
    )

    def record_attempt(record: AttemptRecord, result: bytes | None, ends_batch: bool) -> None:
        channel.notify("record_attempt", record, result, ends_batch)

    fault = None
    while True:
        node.recalled = False
        lease_fields, fault = channel.call("get_claim", fault, executor.amortized_at), None
        if lease_fields is None:
            executor.release()
            continue
        try:
            # A cleaner of old temporary files may have deleted it, and another user may have taken its name.
            if not _is_own_directory(settings.directory):
                settings.directory.mkdir(0o700)
        except OSError as error:
            fault = f"cannot create {settings.directory}: {error.strerror}"
            continue
        lease: Any = LeaseProxy(channel, *lease_fields)
        fault = executor.execute(lease, record_attempt)
