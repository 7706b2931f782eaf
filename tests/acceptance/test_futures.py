"""What `concurrent.futures` documents. Every test also runs on the standard executor, as a reference."""

import asyncio
import concurrent.futures as futures
import multiprocessing
import os
import queue
import sys
from contextlib import ExitStack

import pytest

import farm
from tests.support import calls
from tests.support.calls import Gate
from tests.support.waiting import wait_until


@pytest.fixture(params=["ProcessPoolExecutor", "farm"])
def create_executor(request, shared_cluster):
    def create_executor(workers=2, **options):
        if request.param == "farm":
            return stack.enter_context(farm.Executor(workers, client=shared_cluster.client, **options))
        context = multiprocessing.get_context("spawn")
        return stack.enter_context(futures.ProcessPoolExecutor(workers, context, **options))

    with ExitStack() as stack:
        yield create_executor


@pytest.fixture
def gate(tmp_path, create_executor):
    gate = Gate(tmp_path)
    yield gate
    gate.open()


def test_submit_passes_any_arguments_to_another_process(create_executor):
    pool = create_executor()
    assert isinstance(pool, futures.Executor)
    future = pool.submit(calls.echo, 1, [2], fn="a", self="b")
    assert isinstance(future, futures.Future)
    assert future.result() == ((1, [2]), {"fn": "a", "self": "b"})
    assert future.exception() is None
    assert (future.done(), future.running(), future.cancel(), future.cancelled()) == (
        True,
        False,
        False,
        False,
    )
    assert pool.submit(os.getpid).result() != os.getpid()


def test_exception_has_remote_traceback(create_executor):
    pool = create_executor()
    future = pool.submit(calls.raise_error, KeyError("k"))
    with pytest.raises(KeyError, match="k") as caught:
        future.result()
    assert future.exception() is caught.value
    assert "in raise_error\n    raise error" in str(caught.value.__cause__)
    assert pool.submit(sys.exit, 3).exception().code == 3


def test_what_cannot_be_pickled_fails_only_its_call(create_executor):
    pool = create_executor()
    assert "pickle" in str(pool.submit(calls.return_unpicklable).exception())
    assert "pickle" in str(pool.submit(calls.echo, calls.return_unpicklable()).exception())
    assert pool.submit(abs, -1).result() == 1


def test_a_call_has_its_own_copy_of_the_function(create_executor):
    pool, stack = create_executor(1), [1, 2, 3]
    assert [pool.submit(stack.pop).result() for _ in range(3)] == [3, 3, 3]


def test_map_keeps_order_and_raises_in_place(create_executor):
    pool = create_executor()
    assert list(pool.map(pow, range(300), [2] * 299, chunksize=7)) == [n * n for n in range(299)]
    assert list(pool.map(abs, [])) == []
    results = pool.map(divmod, [1, 1, 1], [1, 0, 1])
    assert next(results) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        next(results)
    with pytest.raises(ValueError, match="chunksize"):
        pool.map(abs, [1], chunksize=0)


def test_map_submits_before_it_is_iterated(create_executor, tmp_path):
    with create_executor() as pool:
        pool.map(calls.append_line, [tmp_path / "ran"] * 5, "abcde")
    assert sorted((tmp_path / "ran").read_text().split()) == list("abcde")


def test_timeouts(create_executor, gate):
    pool = create_executor()
    future = pool.submit(gate, 1)
    for waiting in (future.result, future.exception):
        with pytest.raises(TimeoutError):
            waiting(0.01)
    with pytest.raises(TimeoutError):
        next(pool.map(gate, [1], timeout=0.01))
    with pytest.raises(TimeoutError):
        next(futures.as_completed([future], timeout=0.01))
    assert futures.wait([future], timeout=0.01).not_done == {future}
    gate.open()
    assert future.result() == 1


def test_cancel_stops_only_what_has_not_started(create_executor, gate, tmp_path):
    pool, called = create_executor(1), []
    running = pool.submit(gate, "done")
    waiting = [pool.submit(calls.append_line, tmp_path / "ran", n) for n in range(8)]
    gate.wait_until_reached()
    assert (running.running(), running.cancel(), running.done()) == (True, False, False)
    last = waiting.pop()
    last.add_done_callback(called.append)
    assert (last.running(), last.cancel(), last.cancel(), last.cancelled()) == (False, True, True, True)
    assert called == [last]
    with pytest.raises(futures.CancelledError):
        last.result()
    gate.open()
    assert not futures.wait([running, *waiting, last]).not_done
    pool.shutdown()
    assert (running.result(), (tmp_path / "ran").read_text().split()) == ("done", list("0123456"))


def test_wait_as_completed_and_callbacks(create_executor, gate):
    pool, called = create_executor(), queue.Queue()
    slow = pool.submit(gate)
    slow.add_done_callback(called.put)
    gate.wait_until_reached()
    quick = pool.submit(abs, -1)
    assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
    bad = pool.submit(calls.raise_error, ValueError())
    assert futures.wait([slow, bad], return_when=futures.FIRST_EXCEPTION) == ({bad}, {slow})
    order = futures.as_completed([slow, quick])
    assert next(order) is quick
    gate.open()
    assert list(order) == [slow]
    assert called.get(timeout=30) is slow


def test_asyncio(create_executor, gate):
    pool = create_executor()

    async def main():
        loop = asyncio.get_running_loop()
        assert await asyncio.gather(*(loop.run_in_executor(pool, pow, n, 2) for n in range(3))) == [0, 1, 4]
        with pytest.raises(KeyError):
            await asyncio.wrap_future(pool.submit(calls.raise_error, KeyError()))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(loop.run_in_executor(pool, gate), 0.01)

    asyncio.run(main())


def test_shutdown_without_waiting_lets_calls_finish(create_executor, gate):
    pool = create_executor()
    future = pool.submit(gate, 1)
    pool.shutdown(wait=False)
    for refused in (pool.submit, pool.map):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused(abs, [1])
    assert not future.done()
    gate.open()
    assert future.result() == 1
    pool.shutdown()


def test_shutdown_can_cancel_what_has_not_started(create_executor, gate, tmp_path):
    pool = create_executor(1)
    running = pool.submit(gate, 1)
    waiting = [pool.submit(calls.append_line, tmp_path / "ran", n) for n in range(20)]
    gate.wait_until_reached()
    pool.shutdown(wait=False, cancel_futures=True)
    wait_until(waiting[-1].cancelled)
    gate.open()
    assert running.result() == 1
    wait_until(lambda: all(future.done() for future in waiting))
    ran = (tmp_path / "ran").read_text().split() if (tmp_path / "ran").exists() else []
    assert ran == [str(future.result()) for future in waiting if not future.cancelled()]


def test_initializer_and_bad_arguments(create_executor):
    assert (
        create_executor(initializer=calls.set_global, initargs=("ready",)).submit(calls.get_global).result()
        == "ready"
    )
    with pytest.raises(ValueError, match="max_workers"):
        create_executor(0)
    with pytest.raises(TypeError, match="initializer"):
        create_executor(initializer=1)
