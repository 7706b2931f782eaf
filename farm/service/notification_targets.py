"""Turn notification targets into apprise plugins, within the farm's allow list.

Targets are checked at submission and again at delivery. Nothing here connects to a host, and no message
quotes more of a URL than its scheme, since any other part may be a credential.
"""

import logging
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any
lazy from urllib.parse import quote

lazy import apprise

from farm.errors import InputError, PermissionDeniedError
from farm.model.config import Config
from farm.model.notifications import is_mail_address

_SHARED_PARAMETERS = ("to", "cc", "bcc", "from", "name", "format", "method", "priority")
"""The query parameters that a shared farm accepts. Others can name a file on the server or a second host."""


def _create_notifier(url: str, description: str) -> Any:
    logging.getLogger("apprise").propagate = False  # Its messages quote URLs.
    asset = apprise.AppriseAsset(app_id="farm", app_desc="farm", http_redirects=False)
    plugin = apprise.Apprise.instantiate(url, asset=asset)
    if plugin is None:
        raise InputError(f"{description} is incomplete or has an unknown scheme; see apprise's URL formats")
    return plugin


def _create_mail_plugin(address: str, server_url: str | None) -> Any:
    if not server_url:
        raise InputError("no mail server is configured; set notifications.mail_server")
    description = "the URL in notifications.mail_server"
    if address.endswith("@"):
        address += _create_notifier(server_url, description).from_addr[1].partition("@")[2]
    separator = "&" if "?" in server_url else "?"
    plugin = _create_notifier(f"{server_url}{separator}format=text&to={quote(address, safe='')}", description)
    if not plugin.targets:
        raise InputError(f"{address} is not a valid mail address")
    return plugin


def _create_allowed_plugin(url: str, scheme: str, allowed: Sequence[str]) -> Any:
    patterns = [entry.partition("://")[2] for entry in allowed if entry.startswith(f"{scheme}://")]
    remedy = f"an administrator lists them in notifications.allowed ({', '.join(allowed) or 'now empty'})"
    if not patterns:
        raise PermissionDeniedError(f"this farm does not allow the scheme {scheme}://; {remedy}")
    for parameter in filter(None, re.split("[?&;]", url.partition("?")[2])):
        if parameter.partition("=")[0] not in _SHARED_PARAMETERS:
            raise PermissionDeniedError(
                f"on a shared farm, a URL may have only the parameters {', '.join(_SHARED_PARAMETERS)}"
            )
    plugin = _create_notifier(url, f"the {scheme}:// URL")
    # The host is taken from the plugin, so that the check and the connection use the same parser.
    host = (getattr(plugin, "smtp_host", None) or plugin.host or "").lower()
    if not any(
        fnmatchcase(name, pattern) for name in (host, f"{host}:{plugin.port}") for pattern in patterns
    ):
        raise PermissionDeniedError(f"this farm does not allow the host of the {scheme}:// URL; {remedy}")
    return plugin


def create_plugin(target: str, config: Config, *, is_shared: bool) -> Any:
    """Return the apprise plugin for `target`. Raise FarmError if it is invalid or not allowed."""
    if is_mail_address(target):
        return _create_mail_plugin(target, config.notifications.get("mail_server"))
    scheme = target.partition("://")[0].lower()
    if is_shared:
        return _create_allowed_plugin(target, scheme, config.notifications.get("allowed", ()))
    return _create_notifier(target, f"the {scheme}:// URL")


def check_targets(targets: Sequence[str], config: Config, *, is_shared: bool) -> list[str]:
    """Validate `targets`, and return the mail addresses among them for which there is no mail server."""
    has_mail_server = "mail_server" in config.notifications
    undeliverable = [target for target in targets if is_mail_address(target) and not has_mail_server]
    for target in targets:
        if target not in undeliverable:
            create_plugin(target, config, is_shared=is_shared)
    return undeliverable
