"""Reading and following output, with simulated task completions and node replies."""

import pytest

import farm
from farm.model.records import LogLocation
from farm.service import output
from farm.service.watcher import Watcher
from farm.store import logs, nodes
from farm.store.logs import FRAME, NodeFiles


def test_task_that_ends_after_the_snapshot_is_printed_once(client, simulate, monkeypatch):
    job = client.submit(["true"])
    runner, read_snapshot = simulate().claim(), Watcher.read_snapshot

    def read_snapshot_then_commit(watcher):
        yield from read_snapshot(watcher)
        if runner.claim:
            runner.commit("succeeded")

    monkeypatch.setattr(Watcher, "read_snapshot", read_snapshot_then_commit)
    # A simulated node writes no log, so the mock returns a single frame.
    monkeypatch.setattr(
        NodeFiles, "read_frames", lambda *arguments: [] if arguments[-1] else [(1, b"once", 17)]
    )
    assert [chunk.data for chunk in job.output(follow=True)] == [b"once"]


def test_tasks_that_end_after_the_snapshot_are_all_printed(client, simulate, monkeypatch):
    job = client.submit(["true"], array="1-3")
    node, read_snapshot = simulate(), Watcher.read_snapshot

    def read_snapshot_then_run_tasks(watcher):
        yield from read_snapshot(watcher)
        node.run_all()

    monkeypatch.setattr(Watcher, "read_snapshot", read_snapshot_then_run_tasks)
    monkeypatch.setattr(
        NodeFiles, "read_frames", lambda *arguments: [] if arguments[-1] else [(1, b"once", 17)]
    )
    assert [chunk.task.index for chunk in job.output(follow=True)] == [1, 2, 3]


@pytest.mark.parametrize("follow", [False, True])
def test_unreachable_node_affects_only_the_output_of_its_tasks(client, simulate, monkeypatch, follow):
    job = client.submit(["true"], array="1-3", stdout="out/{index}")
    unreachable, reachable = simulate("unreachable"), simulate("reachable")
    for runner in [node.claim() for node in (unreachable, reachable, unreachable)]:
        runner.commit("succeeded")
    monkeypatch.setattr(output, "_NODE_GRACE_SECONDS", 0)
    replies = {("reachable", 0): b"+text", ("reachable", 4): b"+"}
    monkeypatch.setattr(
        NodeFiles, "_send_read_request", lambda _, node, request: replies.get((node, request["offset"]))
    )
    chunks = []
    with pytest.raises(
        farm.MissingOutputError, match=r"task 1\.1: .*/out/1 on node unreachable.*\n.* 1 more task "
    ):
        chunks.extend((chunk.task.index, chunk.data) for chunk in job.output(follow=follow))
    assert chunks == [(2, b"text")]


def test_read_is_retried_until_the_node_replies(client, simulate, monkeypatch):
    job = client.submit(["true"], stdout="out")
    simulate().run_all()
    replies = iter([None, None, b"+text", b"+"])
    monkeypatch.setattr(NodeFiles, "_send_read_request", lambda *_: next(replies))
    assert [chunk.data for chunk in job.output(follow=True)] == [b"text"]


def test_file_is_read_from_its_node_despite_a_shared_home(client, tmp_path, monkeypatch):
    (tmp_path / "logs").mkdir()
    (local_file := tmp_path / "out").write_text("local")
    monkeypatch.setattr(nodes, "read_log_location", lambda *_: ("elsewhere", str(tmp_path / "logs")))
    files, replies = NodeFiles(client.transport.connection), iter([b"+remote", b"-", None])
    monkeypatch.setattr(files, "_send_read_request", lambda *_: next(replies))
    assert [files.read_block("n1", str(local_file), 0) for _ in range(3)] == [b"remote", None, b"local"]


def test_interleaved_logs_are_read_about_once(client, tmp_path, monkeypatch):
    frames = [FRAME.pack(1, 1, ordinal, 5000) + bytes([ordinal]) * 5000 for ordinal in range(40)]
    size, read_sizes = len(frames[0]), []
    (tmp_path / "1").mkdir()
    for runner in range(128):
        (tmp_path / "1" / f"{runner}.log").write_bytes(b"".join(frames))
    monkeypatch.setattr(nodes, "read_log_location", lambda *_: ("reachable", str(tmp_path)))
    read_block = logs._read_block
    monkeypatch.setattr(
        logs,
        "_read_block",
        lambda *arguments: read_sizes.append(len(block := read_block(*arguments))) or block,
    )
    files = NodeFiles(client.transport.connection)
    for ordinal in range(40):
        for runner in range(128):
            location = LogLocation(1, str(runner), 1, ordinal * size, (ordinal + 1) * size)
            [(_, data, _)] = files.read_frames("n1", location, ordinal, location.start)
            assert data == bytes([ordinal]) * 5000
    assert sum(read_sizes) < 1.1 * 128 * 40 * size
