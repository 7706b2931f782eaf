"""Test the environment in which a task runs, and the record and output that it leaves."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cluster import FARM, is_alive
from tests.support.waiting import wait_until


def read_output(selection, stream="stdout", **options):
    return b"".join(chunk.data for chunk in selection.output((stream,), **options)).decode()


def wait_for_tasks(job):
    job.wait(60)
    return list(job.tasks())


def test_every_task_of_an_array_runs_once_and_has_a_record(one_node):
    job = one_node.client.submit(
        shell=one_node.execution_log.make_append_command("{index}") + "; echo out {index}", array="1-600"
    )
    tasks = wait_for_tasks(job)
    assert sorted(map(int, one_node.execution_log.read_lines())) == list(range(1, 601))
    assert read_output(job) == "".join(f"out {index}\n" for index in range(1, 601))
    for task in tasks:
        assert (task.state, task.exit_code, task.node, task.attempt) == ("succeeded", 0, "n1", 1)
        assert task.submitted_at <= task.started_at < task.ended_at


def test_each_outcome_is_recorded_with_reason_and_message(one_node):
    lines = ["true", "echo oops >&2; exit 7", "kill -SEGV $$", "sleep 100"]
    jobs = [one_node.client.submit(shell=line, time="0.5s" if "sleep" in line else None) for line in lines]
    jobs.append(one_node.client.submit(["/no/such/program"]))
    assert [
        (task.state, task.reason, task.exit_code, task.signal, task.message)
        for job in jobs
        for task in wait_for_tasks(job)
    ] == [
        ("succeeded", None, 0, None, None),
        ("failed", "exit", 7, None, "oops"),
        ("failed", "signal", None, signal.SIGSEGV, None),
        ("failed", "timeout", None, signal.SIGTERM, "it ran longer than --time 500ms"),
        ("failed", "launch", None, None, "/no/such/program: No such file or directory"),
    ]


def test_task_inherits_context_from_submitter_and_not_from_node(cluster, monkeypatch, tmp_path):
    cluster.start_node(
        env={"OF_THE_NODE": "x"}, prefix=["bash", "-c", 'trap "" HUP QUIT; exec "$@" 7<&0', "-"]
    )
    monkeypatch.setenv("OF_THE_USER", "a b")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = os.umask(0o027)
    line = "pwd; umask; echo $OF_THE_USER:$OF_THE_NODE:$MINE:$FARM_PARAM_p:$FARM_CPUS:$OMP_NUM_THREADS"
    job = cluster.client.submit(shell=line, grid={"p": ["v"]}, env={"MINE": "{p}!"}, cpus=2)
    os.umask(before)
    bare = cluster.client.submit(["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"])
    descriptors = cluster.client.submit(["ls", "/proc/self/fd"])
    clean = cluster.client.submit(["env"], clean_env=True)
    cluster.client.select(job, bare, descriptors, clean).wait(60)
    assert read_output(job).splitlines() == [str(tmp_path), "0027", "a b::v!:v:2:2"]
    # Signals 32 and 33 are reserved by the C library.
    assert [int(line.split()[1], 16) & (2**31 - 1) for line in read_output(bare).splitlines()] == [0, 0]
    assert read_output(descriptors).split() == ["0", "1", "2", "3"]
    assert "OF_THE_" not in read_output(clean) and "FARM_NODE=n1" in read_output(clean)


def test_program_is_found_on_submitters_path(one_node, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mine").write_text("#!/bin/sh\necho found\n")
    (tmp_path / "bin/mine").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    job = one_node.client.submit(["mine"])
    job.wait(60)
    assert read_output(job) == "found\n"


def test_script_is_copied_at_submission(one_node, tmp_path):
    (tmp_path / "job.sh").write_text("echo first $1\n")
    job = one_node.client.submit(["{index}"], script="job.sh", array="4", hold=True)
    (tmp_path / "job.sh").write_text("echo second\n")
    job.release()
    job.wait(60)
    assert read_output(job) == "first 4\n"


def test_output_is_kept_byte_for_byte_and_by_stream(one_node, tmp_path):
    data = os.urandom(3_000_000)
    (tmp_path / "in").write_bytes(data)
    job = one_node.client.submit(shell="cat; echo warn > /dev/stderr", stdin="in")
    job.wait(60)
    assert b"".join(chunk.data for chunk in job.output()) == data
    assert read_output(job, "stderr") == "warn\n"


def test_per_task_output_files_are_truncated_and_earlier_attempts_stay_readable(one_node, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/1.txt").write_text("stale\n")
    line = "echo try $FARM_ATTEMPT; echo e{index} >&2; [ $FARM_ATTEMPT = 2 ]"
    job = one_node.client.submit(
        shell=line, array="1-2", stdout="out/{index}.txt", stderr="a/b/err", retries=1
    )
    assert job.wait(60).succeeded
    first = one_node.client.select(f"{job.id}.1")
    assert (tmp_path / "out/1.txt").read_text() == read_output(first) == "try 2\n"
    assert read_output(first, attempt=1) == "try 1\n"
    assert sorted((tmp_path / "a/b/err").read_text().split()) == ["e1", "e1", "e2", "e2"]
    assert read_output(first, "stderr") == "e1\n"


def test_output_that_cannot_be_written_fails_the_task(one_node):
    [task] = wait_for_tasks(one_node.client.submit(["echo", "hi"], stdout="/dev/full"))
    assert (task.state, task.reason) == ("failed", "lost")
    assert "No space left" in task.message
    assert one_node.get_node("n1").state == "up"


def test_following_shows_a_running_tasks_output_once(one_node, tmp_path):
    job = one_node.client.submit(shell="echo one; until [ -e go ]; do sleep 0.02; done; echo two")
    chunks = job.output(follow=True)
    assert next(chunks).data == b"one\n"
    (tmp_path / "go").touch()
    assert [chunk.data for chunk in chunks] == [b"two\n"]


def test_following_never_mixes_tasks(one_node):
    job = one_node.client.submit(shell="for n in 1 2 3; do echo {index}; sleep 0.5; done", array="1-3")
    lines = read_output(job, follow=True).split()
    assert sorted(lines[::3]) == ["1", "2", "3"]
    assert lines[::3] == lines[1::3] == lines[2::3]


def test_output_is_fetched_from_node_without_shared_file_system(cluster, tmp_path):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    private = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "-"]
    if os.system("unshare -rm true 2>/dev/null"):
        pytest.skip("needs mount namespaces")
    cluster.start_node(home=str(hidden), prefix=private)
    job = cluster.client.submit(shell="seq 400000; echo mine >&2", stderr=str(hidden / "err"))
    assert read_output(job, follow=True) == "".join(f"{n}\n" for n in range(1, 400001))
    assert read_output(job, "stderr") == "mine\n"
    assert not list(hidden.iterdir())
    cluster.client.stop_node("n1")
    cluster.nodes["n1"].wait(30)
    assert "on node n1" in cluster.run_cli("logs", job.id, check=3).stderr


def test_run_command_survives_loss_of_node_that_holds_its_output(cluster, tmp_path):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    if os.system("unshare -rm true 2>/dev/null"):
        pytest.skip("needs mount namespaces")
    private = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "-"]
    cluster.client.set_config("lease", "2s")
    cluster.start_node(home=str(hidden), prefix=private)
    line = "echo $FARM_NODE; [ $FARM_NODE = n2 ] || sleep 600"
    with subprocess.Popen([FARM, "run", "--shell", line], stdout=subprocess.PIPE, text=True) as run:
        try:
            assert run.stdout.readline() == "n1\n"
            cluster.kill_nodes()
            cluster.start_node("n2")
            assert (run.communicate(timeout=60)[0], run.returncode) == ("n2\n", 0)
        finally:
            run.kill()


def test_logs_label_tasks_with_same_index_and_report_deleted_file(one_node, tmp_path):
    one_node.run_cli(
        "run", "--array", "1-2", "--grid", "x=a,b", "-o", "out/{index}{x}", "--", "printf", "{x}"
    )
    (tmp_path / "out/1b").unlink()
    result = one_node.run_cli("logs", "1", "--label", check=3)
    assert result.stdout == "1.1 x=a\ta\n1.2 x=a\ta\n1.2 x=b\tb\n"
    assert "out/1b on node n1 has been moved or deleted" in result.stderr
    assert "unknown parameter 'typo'" in one_node.run_cli("cancel", "--where", "typo=1", check=2).stderr


def test_cpu_and_memory_usage_exclude_the_runner(one_node):
    python = [sys.executable, "-S", "-c"]
    allocating_source = "import time; x = b'x' * (200 << 20)\nwhile time.process_time() < 0.3: pass"
    [big] = wait_for_tasks(one_node.client.submit([*python, allocating_source]))
    [small] = wait_for_tasks(one_node.client.submit(["sleep", "0.3"]))
    pair = "import os, time; os.fork(); x = b'x' * (100 << 20); time.sleep(2.5)"
    [both] = wait_for_tasks(one_node.client.submit([*python, pair]))
    assert 200 << 20 < big.max_rss_bytes < 230 << 20
    assert big.cpu_seconds >= 0.29
    assert small.max_rss_bytes < 5 << 20
    assert small.cpu_seconds < 0.1
    assert 200 << 20 < both.max_rss_bytes < 240 << 20


def test_memory_limit_applies_to_process_tree(one_node):
    command = f"{sys.executable} -S -c \"import time; x = b'x' * (60 << 20); time.sleep(100)\""
    [task] = wait_for_tasks(one_node.client.submit(shell=f"setsid {command} & {command}", mem="100M"))
    assert (task.state, task.reason) == ("failed", "memory")


def test_task_ends_only_after_all_its_processes_exit(one_node):
    log_pid = one_node.execution_log.make_append_command("$!")
    line = (
        f"sleep 100 & {log_pid}; (trap '' TERM; exec sleep 100) & {log_pid}; (setsid sleep 100 & {log_pid})"
    )
    [task] = wait_for_tasks(one_node.client.submit(shell=line, grace="0.2s"))
    assert task.state == "succeeded"
    assert [is_alive(pid) for pid in one_node.execution_log.read_lines()] == [False] * 3


def test_slow_task_releases_rest_of_its_batch(one_node, tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(1, 401):
        (tmp_path / f"in/{index}").touch()
    (tmp_path / "in/200").unlink()
    os.mkfifo(tmp_path / "in/200")
    job = one_node.client.submit(["cat", "in/{index}"], array="1-400")
    wait_until(lambda: job.status().counts == {"running": 1, "succeeded": 399}, "all but the slow task")
    assert [task.index for task in job.filter(state="running").tasks()] == [200]
    (tmp_path / "in/200").write_text("late")
    assert job.wait(60).succeeded
    assert read_output(job) == "late"


def test_max_running_limits_concurrency(cluster):
    cluster.start_node(slots=4)
    log_command = cluster.execution_log.make_append_command
    job = cluster.client.submit(
        shell=f"{log_command('1')}; sleep 0.05; {log_command('-1')}", array="1-12", max_running=2
    )
    assert job.wait(60).succeeded
    steps = list(map(int, cluster.execution_log.read_lines()))
    assert max(sum(steps[:end]) for end in range(len(steps))) == 2


def test_fifo_is_rejected_as_output_file(one_node, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    [task] = wait_for_tasks(one_node.client.submit(["true"], stdout="fifo"))
    assert task.reason == "launch"
    assert "a FIFO cannot be an output file" in task.message


def test_exit_code_255_is_distinguished_from_exec_failure(one_node, tmp_path):
    (tmp_path / "data").touch()
    jobs = [one_node.client.submit(command) for command in (["./data"], ["sh", "-c", "exit 255"], ["absent"])]
    assert [(task.reason, task.exit_code, task.message) for job in jobs for task in wait_for_tasks(job)] == [
        ("launch", None, "./data: Permission denied"),
        ("exit", 255, None),
        ("launch", None, "absent: No such file or directory"),
    ]


def test_cancel_returns_only_after_node_prepare_has_exited(one_node):
    line = f"trap '' TERM; {one_node.execution_log.make_append_command('$$')}; sleep 0.5"
    job = one_node.client.submit(["true"], node_prepare=line)
    [(pid,)] = one_node.execution_log.wait_for(1)
    job.cancel()
    assert not is_alive(pid)


@pytest.mark.parametrize("misuse", ["mkdir -p $FARM_RESULT/inner", "ln -s $PWD/mine $FARM_RESULT"])
def test_result_path_is_cleared_between_tasks(cluster, tmp_path, misuse):
    cluster.start_node(slots=1)
    line = f"if [ $FARM_INDEX = 1 ]; then {misuse}; else echo 1 > $FARM_RESULT; fi"
    assert cluster.client.submit(shell=line, array="1-2").wait(60).succeeded
    assert not (tmp_path / "mine").exists()


def test_batch_stops_at_max_failures(cluster):
    cluster.start_node(slots=1)
    line = cluster.execution_log.make_append_command("{index}") + "; [ {index} -le 100 ]"
    job = cluster.client.submit(shell=line, array="1-1000", max_failures=1)
    assert job.wait(60).counts == {"succeeded": 100, "failed": 1, "skipped": 899}
    assert len(cluster.execution_log.read_lines()) == 101


@pytest.mark.parametrize("name", ["FARM_INDEX", "FARM_CPUS", "PWD"])
def test_env_option_overrides_variable_that_farm_sets(one_node, name):
    job = one_node.client.submit(["printenv", name], env={name: "9"})
    assert job.wait(30).succeeded
    assert read_output(job) == "9\n"
