"""Notification options and settings. A target is an apprise URL, or a mail address for the mail server.

URLs contain credentials, so no message in this module quotes one.
"""

import re

from farm.errors import InputError
from farm.model.values import make_unknown_name_error

EVENTS = ("end", "fail", "start")
_MAX_TARGETS, _MAX_TARGET_LENGTH = 20, 2000
_MAIL_ADDRESS = re.compile(r"[\w.+'-]+@[\w.-]*")
"""An address that ends in `@` gets the domain of the mail server's sender."""
_URL = re.compile(r"[a-z0-9]+://\S*", re.IGNORECASE)
_SETTING_KEYS = ("mail_server", "allowed")


def is_mail_address(target: str) -> bool:
    """Return True if `target` is a plain mail address."""
    return bool(_MAIL_ADDRESS.fullmatch(target))


def _list_strings(value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in values):
        raise InputError("give a string or a list of strings")
    return list(dict.fromkeys(str(each).strip() for each in values))


def parse_targets(value: object) -> list[str]:
    """Parse the values of `--notify`."""
    targets = _list_strings(value)
    if len(targets) > _MAX_TARGETS or max(map(len, targets), default=0) > _MAX_TARGET_LENGTH:
        raise InputError(f"give at most {_MAX_TARGETS} targets of at most {_MAX_TARGET_LENGTH:,} characters")
    if not all(is_mail_address(target) or _URL.fullmatch(target) for target in targets):
        raise InputError("give a mail address, or a URL such as jsons://HOST/PATH or slack://TOKEN/CHANNEL")
    return targets


def parse_events(value: object) -> list[str]:
    """Parse the value of `--notify-on`."""
    events = [event.strip() for text in _list_strings(value) for event in text.split(",")]
    for event in events:
        if event not in EVENTS:
            raise make_unknown_name_error("event", event, EVENTS)
    return sorted(set(events))


def parse_notification_setting(name: str, value: object) -> str | list[str]:
    """Parse one key of the configuration's table `notifications`."""
    if name == "mail_server":
        if not (isinstance(value, str) and re.fullmatch(r"mailtos?://\S+", value)):
            raise InputError("give a mailto or mailtos URL, such as mailtos://HOST?from=ADDRESS")
        return value
    if name != "allowed":
        raise make_unknown_name_error("key", name, _SETTING_KEYS)
    patterns = [pattern.lower() for pattern in _list_strings(value)]
    if not all(re.fullmatch(r"[a-z0-9]+://[^\s/@?]+", pattern) for pattern in patterns):
        raise InputError('write each entry as SCHEME://HOST, as in ["jsons://*.example.org", "slack://*"]')
    return patterns
