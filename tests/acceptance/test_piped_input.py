"""Data that exists only in the submitting process reaches the tasks."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from farm.errors import InputError
from farm.model import limits
from farm.model.job.spec import JobSpec

# Each line is followed by its expected output.
COMMANDS = {
    "echo data | farm run --stdin - -- cat": "data\n",
    "echo data | farm run --array 1-2 --stdin /dev/stdin -- cat": "data\ndata\n",
    "farm run --stdin <(echo data) -- cat /dev/stdin": "data\n",
    "echo data | farm run -- cat": "data\n",
    "echo data | timeout 60 farm run --shell cat": "data\n",
    "farm run -- cat <<< data": "data\n",
    "farm run -- paste <(echo a) <(echo b)": "a\tb\n",
    "farm run -- dd status=none if=<(echo data)": "data\n",
    "farm run --env F=<(echo data) --shell 'cat $F'": "data\n",
    "farm run <(echo 'cat $1') <(echo data)": "data\n",
    "echo 'echo data' | farm run -": "data\n",
    "farm run <(printf '#!/bin/sh\\n#SBATCH -J named -o /dev/null\\ntrue\\n'); farm status named >&2": "",
    "echo a | farm run --each - --shell 'cat; echo {line}'": "a\n",
    'seq 2 | while read n; do farm run --shell "cat; echo $n"; done': "1\n2\n",
    "sbatch -W -o 1.out -i <(echo a) <(printf '#!/bin/sh\\ncat - $1') <(echo b) >&2; cat 1.out": "a\nb\n",
    "echo data | sbatch -W -o 2.out -i /dev/stdin --wrap cat >&2; cat 2.out": "data\n",
    "qsub -sync y -cwd -o 3.out -i <(echo a) <(echo 'cat - $1') <(echo b) >&2; cat 3.out": "a\nb\n",
}

# A non-dumpable process hides its descriptors from all users but root, as sshd and init do.
PRIVATE_PARENT = """
import ctypes, os, sys
from farm.cli.stdin import should_forward_stdin
PR_SET_DUMPABLE, PR_SET_NAME = 4, 15
should_forward_stdin([])
if os.getuid() == 0:
    os.setuid(65534)
ctypes.CDLL(None).prctl(PR_SET_NAME, sys.argv[1].encode())
ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)
reader, writer = os.pipe()
os.write(writer, sys.argv[2].encode())
if os.fork():
    os.wait()
else:
    os.dup2(reader, 0)
    print(should_forward_stdin([]))
"""


def run_shell(line):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    functions = 'sbatch() { farm sbatch "$@"; }; qsub() { farm qsub "$@"; }'
    return subprocess.run(
        ["bash", "-ec", f"{functions}; {line}"],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


@contextmanager
def open_pipe(content):
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    try:
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def test_piped_input_reaches_tasks(cluster):
    cluster.start_node()
    results = {line: run_shell(line) for line in COMMANDS}
    assert {
        line: result.stderr if result.returncode else result.stdout for line, result in results.items()
    } == COMMANDS


@pytest.mark.parametrize("wrapper", [[], ["timeout", "60"], ["sh", "-c", '"$@"; true', "sh"]])
def test_submit_does_not_wait_for_unused_pipe_of_caller(client, wrapper):
    command = [*wrapper, sys.executable, "-m", "farm", "submit", "--", "true"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.wait(30) == 0
        assert client.job(int(process.stdout.read())).status().total == 1


def test_input_from_calling_program_reaches_task(cluster):
    cluster.start_node()
    content = b"larger than the pipe's buffer\n" * 10_000
    command = [sys.executable, "-m", "farm", "run", "--", "cat"]
    assert subprocess.run(command, input=content, capture_output=True, timeout=60).stdout == content


def test_subshell_passes_input_unless_a_loop_shares_it(cluster):
    cluster.start_node()
    expected = {
        "copy() { farm run -- cat; true; }; echo data | copy": "data\n",
        "echo data | tee >(farm run -- cat | cat) > /dev/null": "data\n",
        'seq 2 | while read n; do (farm run --shell "cat; echo $n"; true); done': "1\n2\n",
    }
    assert {line: run_shell(line).stdout for line in expected} == expected


def test_input_from_socket_reaches_task(cluster):
    cluster.start_node()
    command = [sys.executable, "-m", "farm", "run", "--", "cat"]
    writer, reader = socket.socketpair()
    with writer, reader:
        assert subprocess.check_output(command, stdin=reader, timeout=60) == b""
        writer.sendall(b"data")
        writer.shutdown(socket.SHUT_WR)
        assert subprocess.check_output(command, stdin=reader, timeout=60) == b"data"


@pytest.mark.parametrize(
    ("parent_name", "content", "expected"),
    [("sshd", "data", True), ("sshd", "", False), ("sudo", "data", False), ("bash", "data", False)],
)
def test_input_from_parent_that_cannot_be_inspected(parent_name, content, expected):
    arguments = [sys.executable, "-c", PRIVATE_PARENT, parent_name, content]
    assert subprocess.check_output(arguments, text=True, timeout=60) == f"{expected}\n"


def test_slow_producer_reaches_task(cluster):
    cluster.start_node()
    # Each producer writes only after farm has reported that it is waiting.
    producer = "until grep -qs waiting N.err || ((SECONDS > 30)); do sleep 0.05; done; echo data"
    consumer = "exec farm run -- cat 2> N.err"
    lines = [
        f"({producer}) | {consumer}",
        f"({producer}) | tee >({consumer}) > /dev/null",
        f"({producer}) | cat > >({consumer})",
    ]
    numbered = [line.replace("N.err", f"{index}.err") for index, line in enumerate(lines)]
    assert run_shell(" & ".join([*numbered, "wait"])).stdout == "data\n" * len(lines)


def test_steps_share_one_pipe(cluster, client, tmp_path):
    cluster.start_node()
    content = bytes(range(256))
    with open_pipe(content) as path:
        steps = {"a": {"shell": "cat > a", "stdin": path}, "b": {"command": ["cp", path, "b"]}}
        job = client.submit_spec(JobSpec.of_steps(steps))
    job.wait()
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == content


def test_skip_done_compares_piped_content(cluster, client, tmp_path):
    cluster.start_node()
    for content in (b"old\n", b"old\n", b"new\n"):
        with open_pipe(content) as path:
            client.submit(shell="cat >> log", stdin=path, name="copy", skip_done=True).wait()
    assert (tmp_path / "log").read_text() == "old\nnew\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("echo a | farm run --each - --stdin - -- cat", "standard input is given twice"),
        ("farm run -- tee >(cat)", "is an output of the submitting process"),
        ("farm run --shell 'cat '<(echo a)", "exists only in the submitting process"),
        ("farm run --grid f=<(echo a) -- cat {f}", "exists only in the submitting process"),
        ("farm run -- sh -c 'cat '<(echo a)", "exists only in the submitting process"),
        ("qsub -b y cat <(echo a)", "exists only in the submitting process"),
        ("true | farm run -", "is empty"),
    ],
)
def test_unusable_descriptor_is_refused(client, line, message):
    result = run_shell(line)
    assert result.returncode and message in result.stderr


def test_input_over_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "INPUT_BYTES", 3)
    with open_pipe(b"data") as path, pytest.raises(InputError, match="is over"):
        JobSpec.single(["cat"], stdin=path)
