"""Helpers for tests that drive the embedded farm through the installed command."""

import socket
import subprocess

import redis

from farm.embedded import settings
from tests.support.cluster import FARM


def run_farm(*arguments, exit_code=0, **options):
    result = subprocess.run([FARM, *arguments], capture_output=True, text=True, timeout=100, **options)
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def connect_redis():
    return redis.Redis.from_url(settings.get_embedded_url(), decode_responses=True)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
