import os
import shutil
import subprocess

import pytest


def require_tool(found, name):
    """Return `found` if it is true. Otherwise skip the test, or fail it in CI, which has every tool."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def find_compose_command():
    """Return the command that runs Docker Compose, as a plugin or as a program of its own."""
    if shutil.which("docker") and not subprocess.run(["docker", "compose"], capture_output=True).returncode:
        return ["docker", "compose"]
    return [require_tool(shutil.which("docker-compose"), "Docker Compose")]
