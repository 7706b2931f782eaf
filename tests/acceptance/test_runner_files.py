"""Test the files in a runner's directory: their removal, and their recovery after an upgrade."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.cluster import is_alive
from tests.support.waiting import wait_until
from workers import processes

SECRET = "0f1e2d3c4b5a"


def find_secret_copies(cluster):
    command = ["grep", "-rlsF", SECRET, cluster.directory / "nodes/n1/runners"]
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def test_private_script_copy_is_removed_after_job(one_node):
    # Without the script's directory, the runner keeps the copy in its own.
    Path("code").mkdir()
    Path("code/job.sh").write_text(f'# {SECRET}\necho "$0"\n')
    job = one_node.client.submit(script="code/job.sh", hold=True)
    Path("code/job.sh").unlink()
    Path("code").rmdir()
    job.release()
    assert job.wait(60).succeeded
    assert b"/runners/" in b"".join(chunk.data for chunk in job.output())
    assert find_secret_copies(one_node) == []


def test_piped_input_is_removed_after_job(one_node):
    result = one_node.run_cli("run", "--array", "1-3", "--stdin", "-", "--", "wc", "-c", input=SECRET)
    assert result.stdout.split() == [str(len(SECRET))] * 3
    wait_until(lambda: not find_secret_copies(one_node), "the input to be removed")
    assert one_node.find_node_processes("n1", "runner")


def test_node_directory_of_version_0_1_is_recovered(one_node):
    line = one_node.execution_log.make_append_command("$FARM_RESULT")
    job = one_node.client.submit(shell=f"echo output; {line}; until [ -e go ]; do sleep 0.02; done; exit 7")
    [[result_path]] = one_node.execution_log.wait_for(1)
    runner_directory = Path(result_path).parent
    one_node.server.kill()
    Path("go").touch()
    wait_until(lambda: b"exit" in (runner_directory / "spool").read_bytes(), "the spooled report")
    pids = processes.list_process_trees([one_node.nodes["n1"].pid])
    one_node.kill_nodes()
    wait_until(lambda: not any(map(is_alive, pids)), "the node's processes to exit")

    # Version 0.1 has the same spool format, but other names for the directory and the task variable.
    legacy_directory = runner_directory.parent.rename(runner_directory.parent.with_name("shepherds"))
    environment = os.environ | {"FARM_SHEPHERD": runner_directory.name}
    with subprocess.Popen(["sleep", "600"], env=environment, start_new_session=True) as orphan:
        try:
            one_node.server.start()
            one_node.start_node("n1")
            assert orphan.wait(30) == -signal.SIGKILL
        finally:
            orphan.kill()
    [task] = job.tasks()
    assert [(attempt.reason, attempt.exit_code) for attempt in task.attempts] == [("exit", 7)]
    assert b"".join(chunk.data for chunk in job.output()) == b"output\n"
    assert not (legacy_directory / runner_directory.name).exists()


def test_node_imports_no_psutil():
    source = "import sys, workers.supervisor; sys.exit('psutil' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", source], check=True)
