"""Unix accounts on this host."""

import os
import pwd


def find_uid(name: str) -> int | None:
    """Return the uid of the account `name`, or None if this host has no such account."""
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError, ValueError:
        return None


def get_account_name() -> str:
    """Return the name of this process's effective uid. Unlike `getpass`, it ignores the environment."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())
