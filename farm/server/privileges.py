"""Switching a shared farm's server from root to the service account."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from farm.embedded import service_account
from farm.model.server import ServerOptions

log = logging.getLogger(__name__)


def switch_to_service_account(url: str, options: ServerOptions) -> tuple[str, ServerOptions]:
    """Drop root's privileges, and return `url` and `options` with paths that the account can use."""
    account = service_account.ensure_service_account()
    if (parts := urlsplit(url)).scheme == "unix":
        # The embedded store's socket is a symbolic link in root's directory.
        socket_path = os.path.realpath(parts.path)
        if os.stat(socket_path).st_uid != account.pw_uid:
            log.warning(
                "the server stays root, because %s does not belong to %s", socket_path, account.pw_name
            )
            return url, options
        url = url.replace(parts.path, socket_path, 1)
    if options.blob_directory:
        directory = service_account.ensure_service_directory(account) / "blobs"
        if not directory.exists() and Path(options.blob_directory).exists():
            # A copy between file systems can be interrupted, so the directory gets its name last.
            staging = directory.with_suffix(".new")
            shutil.copytree(options.blob_directory, staging, symlinks=True, dirs_exist_ok=True)
            service_account.transfer_ownership(staging, account)
            staging.rename(directory)
            shutil.rmtree(options.blob_directory)
        options = replace(options, blob_directory=str(directory))
    service_account.drop_privileges(account)
    return url, options
