"""Hard limits, on a kernel with cgroup v2 that User-mode Linux boots from this host's file system."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.manual import ROOT
from tests.support.tools import require_tool

INIT_SCRIPT = """#!/bin/sh
export PATH={path} TMPDIR=/run FARM_HOME=/run/home FARM_SOCKET= HOME=/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /run
mkdir -p /dev/shm
mount -t tmpfs tmpfs /dev/shm
cd {root} && {python} -m tests.support.cgroup_guest 2>&1
cat /run/n1.log
echo o > /proc/sysrq-trigger
sleep 60
"""


@pytest.mark.timeout(300)
def test_kernel_enforces_limits_in_the_nodes_own_subtree(tmp_path):
    kernel, init = require_tool(shutil.which("linux.uml"), "user-mode-linux"), tmp_path / "init"
    values = {"path": os.environ["PATH"], "root": str(ROOT), "python": sys.executable}
    init.write_text(INIT_SCRIPT.format(**{name: shlex.quote(value) for name, value in values.items()}))
    init.chmod(0o755)
    options = "mem=1G root=/dev/root rootfstype=hostfs rootflags=/ ro quiet con=null con0=null,fd:1"
    # The kernel signals its whole process group when it powers off.
    output = subprocess.run(
        [kernel, *options.split(), f"init={init}", f"uml_dir={tmp_path}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=280,
    ).stdout
    results = dict(json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT "))
    assert results == {
        # Root creates a subtree of its own, but does not take tasks out of a cgroup that has a limit.
        "session": ["/sys/fs/cgroup/farm-probe", ""],
        "allocation": ["None", ""],
        "limits": "cgroup",
        "files": [str(30 * 2**20), "20", "8192"],
        "memory": "memory",
        "frozen": True,
        "thawed": True,
        "survivors": [],
        "remaining": ["node"],
    }, output
