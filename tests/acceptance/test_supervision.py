"""Descendants that outlive a command, signals to a task's parent process, and memory accounting."""

import gzip
import os
import signal
import sys

import pytest

import farm
from tests.support.cluster import is_alive
from tests.support.waiting import wait_until
from workers import processes

IDLE_MESSAGE = "terminated 1 idle process that its command left running (sleep)"
SLOW_READER = 'import time\nfor _ in range(30): open("/dev/zero", "rb").read(1 << 16); time.sleep(0.1)'
PARENT = "its parent process, farm-runner,"
# Without its capabilities, root has no more access to a non-dumpable process than any other user.
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


@pytest.fixture
def node(cluster):
    """A farm whose node has a slot for each case of a test, since the cases mostly sleep."""
    cluster.start_node("n1", 12, mem=8 << 30, prefix=UNPRIVILEGED)
    return cluster


def wait_for_task(job):
    job.wait(60)
    [task] = job.tasks()
    return task


def submit_python(cluster, source, **options):
    header = "import ctypes, mmap, os, subprocess, threading, time\n"
    return cluster.client.submit([sys.executable, "-S", "-c", header + source], **options)


def test_working_descendants_run_to_completion(node, tmp_path):
    lines = {
        "unread-pipe": "seq 1000 | tee >(sleep 2; gzip > unread-pipe) > /dev/null",
        "drained-pipe": "seq 1000 | tee >(cat > part; sleep 2.5; gzip < part > drained-pipe) > /dev/null",
        "full-pipe": "seq 100000 | (sleep 2; head -1000 | gzip > full-pipe) &",
        "cpu": "(while ((SECONDS < 3)); do :; done; seq 1000 | gzip > cpu) &",
        "writes": "(for _ in 1 2 3 4 5 6 7; do echo >> log; sleep 0.3; done; seq 1000 | gzip > writes) &",
        "reads": f"({sys.executable} -S -c '{SLOW_READER}'; seq 1000 | gzip > reads) &",
        "session": "seq 1000 | setsid -f sh -c 'sleep 2; gzip > session'",
    }
    jobs = {name: node.client.submit(shell=line, grace="0.1s") for name, line in lines.items()}
    for name, job in jobs.items():
        task = wait_for_task(job)
        assert (name, task.state, task.message) == (name, "succeeded", None)
        assert len(gzip.decompress((tmp_path / name).read_bytes()).splitlines()) == 1000


def test_idle_descendants_are_terminated_and_recorded(node):
    self_pipe = "reader, writer = os.pipe(); os.write(writer, b'x'); os.fork() or time.sleep(600)"
    jobs = [
        node.client.submit(shell="sleep 600 | cat &"),
        node.client.submit(shell="while :; do sleep 0.2; done &"),
        submit_python(node, self_pipe),
    ]
    failed = node.client.submit(shell="sleep 600 & echo broken >&2; exit 3")
    near_limit = node.client.submit(shell="sleep 600 &", time="0.9s")
    result = node.run_cli("run", "--array", "1-3", "--shell", "if (({index} > 1)); then sleep 600 & fi")
    assert f".2 succeeded; farm {IDLE_MESSAGE}, and likewise for 1 other task\n" in result.stderr
    assert node.run_cli("wait", "last.1").stderr == ""
    for task in map(wait_for_task, jobs):
        assert (task.state, task.message.startswith("terminated")) == ("succeeded", True)
    task = wait_for_task(failed)
    assert (task.reason, task.exit_code, task.message) == ("exit", 3, f"broken; {IDLE_MESSAGE}")
    task = wait_for_task(near_limit)
    assert (task.state, task.message) == ("succeeded", IDLE_MESSAGE)


def test_interrupted_descendants_prevent_success(node):
    line = f"(while :; do echo >> log; sleep 0.1; done) & {node.execution_log.make_append_command('$$')}"
    cancelled, requeued = node.client.submit(shell=line), node.client.submit(shell=line)
    pids = node.execution_log.wait_for(2)
    timed_out = node.client.submit(shell=line, time="1.5s")
    too_large = submit_python(
        node, "os.fork() or (time.sleep(0.2), b'x' * (99 << 20), time.sleep(9))", mem="50M"
    )
    wait_until(lambda: not any(is_alive(pid) for (pid,) in pids), "the commands to exit")
    cancelled.cancel()
    assert wait_for_task(cancelled).attempts[0].state == "cancelled"
    assert wait_for_task(too_large).reason == "memory"
    task = wait_for_task(timed_out)
    assert (task.state, task.reason, task.exit_code) == ("failed", "timeout", 0)
    assert "its command had exited" in task.message
    node.nodes["n1"].send_signal(signal.SIGTERM)
    assert node.nodes["n1"].wait(30) == 0
    [task] = requeued.tasks()
    assert (task.state, task.attempts[0].message) == ("queued", "its node was stopped")


def test_descendants_of_python_call_are_supervised(node, tmp_path):
    with farm.Executor() as pool:
        working = pool.submit(os.system, "seq 3 | setsid -f sh -c 'sleep 2; cat > out'")
        idle = pool.submit(os.system, "sleep 600 &")
        assert (working.result(), idle.result()) == (0, 0)
        assert (tmp_path / "out").read_text() == "1\n2\n3\n"
    assert [task.message for task in pool.job.tasks()] == [None, IDLE_MESSAGE]


def test_signals_to_the_parent_count_towards_reruns(node):
    node.run_cli("config", "set", "reruns", "1")
    messages = {name: f"{PARENT} was killed by signal {name}" for name in ("KILL", "USR1", "ALRM")}
    messages["TERM"] = f"{PARENT} received signal TERM"
    fatal = {name: node.client.submit(shell=f"kill -{name} $PPID; exec sleep 600") for name in messages}
    harmless = node.client.submit(shell="for s in STOP TSTP INT HUP URG CHLD PIPE; do kill -$s $PPID; done")
    once = node.client.submit(shell="kill $PPID; exec sleep 600", no_rerun=True)
    for name, job in fatal.items():
        task = wait_for_task(job)
        assert [(attempt.reason, attempt.message) for attempt in task.attempts] == [
            ("lost", messages[name])
        ] * 2
    assert [attempt.state for attempt in wait_for_task(harmless).attempts] == ["succeeded"]
    assert [attempt.message for attempt in wait_for_task(once).attempts] == [messages["TERM"]]


def test_restarted_node_continues_and_cleans_up_after_an_inherited_runner(one_node, tmp_path):
    source = """
def signal_parent():
    while not os.path.exists("go"): time.sleep(0.02)
    os.kill(os.getppid(), 19)
    os.write(1, bytes(1 << 20))  # This blocks until the runner has been resumed.
    os.kill(os.getppid(), 9)
    time.sleep(600)
threading.Thread(target=signal_parent).start()
with open("execution_log", "a") as execution_log: print(os.getpid(), file=execution_log)
ctypes.CDLL(None).pthread_exit(0)
"""
    job = submit_python(one_node, source, no_rerun=True)
    [[pid]] = one_node.execution_log.wait_for(1)
    one_node.nodes["n1"].send_signal(signal.SIGUSR2)
    one_node.nodes["n1"].wait(30)
    one_node.start_node("n1", 2)
    (tmp_path / "go").touch()
    assert wait_for_task(job).reason == "lost"
    assert processes.find_live_thread(int(pid)) is None


@pytest.mark.parametrize("name", ["TERM", "KILL"])
def test_signal_from_a_node_prepare_is_bounded(one_node, name):
    line = f"{one_node.execution_log.make_append_command()}; kill -{name} $PPID; exec sleep 600"
    job = one_node.client.submit(["true"], node_prepare=line)
    assert job.wait(60).counts == {"skipped": 1}
    assert len(one_node.execution_log.read_lines()) == 4


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_call_that_signals_its_parent_fails_alone(one_node, number):
    def signal_parent(index):
        if index == 150:
            os.kill(os.getppid(), number)
            signal.pause()

    with farm.Executor(1) as pool:
        futures = [pool.submit(signal_parent, index) for index in range(300)]
        errors = {index: error for index, future in enumerate(futures) if (error := future.exception(60))}
    assert list(errors) == [150]
    assert (errors[150].task.reason, errors[150].task.attempt) == ("lost", 4)
    assert PARENT in str(errors[150])


NON_DUMPABLE = "ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n"
FILL_MEMFD = "file = ctypes.CDLL(None).memfd_create(b'data', 0); os.posix_fallocate(file, 0, 60 << 20)\n"
VFORK = """
fifo = f"fifo{os.getpid()}"
os.mkfifo(fifo)
writer = subprocess.Popen(["sh", "-c", f"sleep 2; : > {fifo}"])
data = b"x" * (60 << 20)
os.posix_spawnp("true", ["true"], os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 0, fifo, os.O_RDONLY, 0)])
writer.wait()
"""


def test_shared_memory_counts_once(node):
    sources = {
        "vfork": VFORK,
        "non-dumpable vfork": NON_DUMPABLE + VFORK,
        "fork": "data = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(1)",
        "inherited memfd": FILL_MEMFD + "os.fork(); time.sleep(1)",
        "mapped memfd": FILL_MEMFD + "view = mmap.mmap(file, 0); os.fork(); view.find(b'x'); time.sleep(1)",
    }
    jobs = {name: submit_python(node, source, mem="110M") for name, source in sources.items()}
    for name, job in jobs.items():
        task = wait_for_task(job)
        assert (name, task.state, 60 << 20 < task.max_rss_bytes < 110 << 20) == (name, "succeeded", True)


def test_memory_that_status_or_smaps_hides_is_counted(node):
    in_thread = "lambda: (time.sleep(0.3), b'x' * (60 << 20), time.sleep(600))"
    sources = {
        "main thread exited": f"threading.Thread(target={in_thread}).start()\n"
        "ctypes.CDLL(None).pthread_exit(0)",
        "non-dumpable": NON_DUMPABLE + "os.fork(); data = b'x' * (30 << 20); time.sleep(600)",
        "memfd": FILL_MEMFD + "time.sleep(600)",
        "unlinked shared memory": "file = os.open('/dev/shm', os.O_TMPFILE | os.O_RDWR)\n"
        "os.posix_fallocate(file, 0, 60 << 20); time.sleep(600)",
    }
    jobs = {name: submit_python(node, source, mem="50M") for name, source in sources.items()}
    assert {name: wait_for_task(job).reason for name, job in jobs.items()} == dict.fromkeys(jobs, "memory")
