"""A network namespace with only loopback, since HyperQueue listens on every interface that it finds."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

ISOLATED_OPTION = "--isolated"
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_IFREQ = struct.Struct("16sH22x")


def enter_namespace() -> None:
    """Re-execute this program in a new network namespace. Return only if `unshare` is unavailable."""
    unshare = ["unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
    if shutil.which("unshare") and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0:
        os.execvp("unshare", [*unshare, *sys.orig_argv, ISOLATED_OPTION])


def configure_namespace() -> None:
    """Bring up loopback in the new namespace, and set the hostname to localhost."""
    if _list_active_interfaces():
        sys.exit(f"{ISOLATED_OPTION} is only for a new network namespace.")
    _call_ioctl(_SIOCSIFFLAGS, "lo", _IFF_UP)
    socket.sethostname("localhost")


def has_only_loopback() -> bool:
    """Return True if loopback is the only active interface, so no other host can connect."""
    return _list_active_interfaces() == ["lo"]


def _list_active_interfaces() -> list[str]:
    return [name for _, name in socket.if_nameindex() if _call_ioctl(_SIOCGIFFLAGS, name) & _IFF_UP]


def _call_ioctl(request: int, interface: str, flags: int = 0) -> int:
    with socket.socket() as handle:
        return int(_IFREQ.unpack(fcntl.ioctl(handle, request, _IFREQ.pack(interface.encode(), flags)))[1])
