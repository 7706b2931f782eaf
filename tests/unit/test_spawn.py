import mmap
import os
import resource
import sys

from workers.runner import spawn

PAGE_COUNT = 2000


def test_command_gets_its_streams_environment_umask_and_process_group(tmp_path):
    (tmp_path / "in").write_text("read\n")
    line = 'cat; umask; echo "$A" >&2; [ "$(cut -d" " -f5 /proc/$$/stat)" = $$ ]'
    with open(tmp_path / "in") as stdin, open(tmp_path / "out", "w") as out:
        stdio = stdin.fileno(), out.fileno(), out.fileno()
        pid = spawn.Spawner().prepare(["sh", "-c", line], [b"A=b=c"], b"/nowhere:/bin", stdio, 0o027)()
    assert os.waitpid(pid, 0)[1] == 0
    assert (tmp_path / "out").read_text() == "read\n0027\nb=c\n"


def count_copy_on_write_faults(start_process):
    """Return the page faults of the parent afterwards. fork write-protects its pages and vfork does not."""
    with mmap.mmap(-1, PAGE_COUNT * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE] = b"a" * PAGE_COUNT
        assert os.waitpid(start_process(), 0)[1] == 0
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        memory[:: mmap.PAGESIZE] = b"b" * PAGE_COUNT
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def prepare_true():
    return spawn.Spawner().prepare(["true"], [], b"/usr/bin:/bin", (-1, 1, 2), 0o022)


def test_command_starts_with_vfork():
    assert count_copy_on_write_faults(prepare_true()) < PAGE_COUNT / 10


def test_fault_count_detects_fork():
    start = prepare_true()
    # A preexec_fn, which is the last argument, makes fork_exec use fork.
    assert count_copy_on_write_faults(lambda: start.func(*start.args[:-1], int)) >= PAGE_COUNT


def test_starting_a_prepared_command_runs_no_python_code():
    start, calls = prepare_true(), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_qualname))
    try:
        pid = start()
    finally:
        sys.setprofile(None)
    assert os.waitpid(pid, 0)[1] == 0
    assert calls == []
