"""Python calls as farm tasks: their records, limits and failures, and the lifecycle of their interpreters."""

import asyncio
import concurrent.futures as futures
import dataclasses
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import pytest

import farm
from farm.client.executor import pending_calls
from farm.model.limits import CALL_BYTES
from tests.support import calls
from tests.support.calls import Gate
from tests.support.cluster import is_alive
from tests.support.waiting import wait_until


@pytest.fixture
def create_executor(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_URL", shared_cluster.url)
    executors = []

    def create_executor(*arguments, **options):
        executors.append(farm.Executor(*arguments, **options))
        return executors[-1]

    yield create_executor
    for pool in executors:
        pool.job.cancel()
        pool.shutdown()
    assert shared_cluster.client.check() == []
    assert list_call_keys(shared_cluster.server) == []


def list_call_keys(server):
    return server.redis.keys("farm:calls:*") + server.redis.keys("farm:call_results:*")


def get_call_error(future):
    error = future.exception()
    assert isinstance(error, farm.CallError), repr(error)
    return error


def test_each_call_is_a_task_with_its_own_record_and_output(create_executor, shared_cluster):
    def print_output(number):
        print("out", number, os.environ["FARM_INDEX"])
        if number == 299:
            raise ValueError("no\nmore")
        return os.getpid()

    with create_executor(name="talk") as pool:
        sent = [pool.submit(print_output, number) for number in range(600)]
    pids = {future.result() for future in sent if not future.exception()}
    assert len(pids) <= 2
    assert not any(map(is_alive, pids))
    status, tasks = pool.job.status(), list(pool.job.tasks())
    assert (status.name, status.state, status.counts) == ("talk", "failed", {"succeeded": 599, "failed": 1})
    assert all(
        task.node == "n1" and task.started_at <= task.ended_at and task.cpu_seconds >= 0 for task in tasks
    )
    assert (tasks[299].reason, tasks[299].message) == ("exit", "ValueError: no")
    printed = [""] * 600
    for chunk in pool.job.output():
        printed[chunk.task.ordinal] += chunk.data.decode()
    assert printed == [f"out {number} {number + 1}\n" for number in range(600)]
    assert "ValueError: no\nmore" in shared_cluster.run_cli("logs", f"{pool.job}.300", "--stderr").stdout
    assert [task.index for task in shared_cluster.client.select(f"{pool.job}.599-700").tasks()] == [599, 600]
    with pytest.raises(farm.RefusedError, match="submit them again"):
        pool.job.retry()
    with pytest.raises(farm.InputError, match="wait for them all"):
        shared_cluster.client.submit(["true"], after_each=pool.job)


def test_calls_get_the_directory_import_path_and_options(create_executor, tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("VALUE = 7")
    (tmp_path / "output.py").write_text("VALUE = 8")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    sys.path.append("")

    def read_context():
        print("seen")
        return __import__("only_here").VALUE, __import__("output").VALUE, os.getcwd(), os.environ["COLOUR"]

    with create_executor(cpus=2, env={"COLOUR": "red"}, stdout="out/{index}") as pool:
        assert pool.submit(read_context).result() == (7, 8, str(tmp_path), "red")
        assert pool.submit(lambda: (sys.executable, os.environ["FARM_CPUS"])).result() == (
            sys.executable,
            "2",
        )
    assert [(tmp_path / "out" / name).read_text() for name in "12"] == ["seen\n", ""]
    for options in ({"array": "1-3"}, {"cwd": "d{index}"}, {"cpus": 0}, {"colour": 1}):
        with pytest.raises(farm.InputError):
            create_executor(**options)


def test_a_crash_fails_one_call(create_executor):
    class UnpicklableError(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    def raise_unpicklable():
        raise UnpicklableError(1, 2)

    pool = create_executor(1)
    bad = [
        (os._exit, 3),
        (os._exit, 0),
        (signal.raise_signal, 9),
        (calls.return_unpicklable,),
        (raise_unpicklable,),
    ]
    sent = [(pool.submit(*call), pool.submit(abs, -1)) for call in [*bad, (bytes, CALL_BYTES)]]
    expected = ["exited with 3", "exited with 0", "signal 9", "be pickled", "be unpickled", "the limit is"]
    for (future, following), arguments in zip(sent, expected, strict=True):
        assert arguments in str(get_call_error(future))
        assert following.result() == 1
    assert (get_call_error(sent[2][0]).task.reason, get_call_error(sent[2][0]).task.signal) == ("signal", 9)
    assert pool.job.status().counts == {"succeeded": 6, "failed": 6}


def test_failure_in_batch_affects_only_its_call(create_executor, tmp_path):
    def call(number):
        calls.append_line(tmp_path / "ran", number)
        if number % 50 == 7:
            os.write(1, b"%d" % number)
        if number % 400 == 300:
            time.sleep(0.04)
        if number == 1111:
            os._exit(5)
        return 1 / (number % 500 - 333) and bytes(5000 * (number % 170 == 9)) + b"%d" % number

    with create_executor() as pool:
        sent = [pool.submit(call, number) for number in range(2000)]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == list(range(2000))
    bad = {number: type(future.exception()) for number, future in enumerate(sent) if future.exception()}
    assert bad == dict.fromkeys((333, 833, 1333, 1833), ZeroDivisionError) | {1111: farm.CallError}
    assert all(
        int(sent[number].result().lstrip(b"\0")) == number for number in range(2000) if number not in bad
    )
    assert [(chunk.task.ordinal, int(chunk.data)) for chunk in pool.job.output()] == [
        (number, number) for number in range(7, 2000, 50)
    ]
    assert all(task.attempts[0].seconds >= 0.04 for task in list(pool.job.tasks())[300::400])


def test_limits_end_one_call(create_executor):
    def leak_memory():
        calls.set_global([calls.get_global(), b"x" * 2**21])

    pool = create_executor(1, time="0.5s")
    assert get_call_error(pool.submit(calls.sleep_forever)).task.reason == "timeout"
    pool.job.alter(time="1h")
    assert pool.submit(abs, -1).result() == 1
    pool = create_executor(1, mem="80M")
    errors = [future.exception() for future in [pool.submit(leak_memory) for _ in range(60)]]
    assert {error and error.task.reason for error in errors} == {None, "memory"}


def test_leftover_process_is_killed_before_result(create_executor):
    def daemon():
        return int(subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True))

    pool = create_executor(1, grace="0.1s")
    assert not is_alive(pool.submit(daemon).result())
    assert pool.submit(os.system, "true").result() == 0


def test_retried_call_delivers_only_final_result(create_executor):
    def succeed_on_third_attempt():
        attempt = int(os.environ["FARM_ATTEMPT"])
        return os._exit(1) if attempt == 1 else 1 // (attempt - 2)

    pool = create_executor(retries=2)
    assert pool.submit(succeed_on_third_attempt).result() == 1
    assert [attempt.state for attempt in next(pool.job.tasks()).attempts] == ["failed", "failed", "succeeded"]


def test_load_failure_reports_cause(create_executor, tmp_path, monkeypatch):
    (tmp_path / "passing.py").write_text("def f(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    function = __import__("passing").f
    (tmp_path / "passing.py").unlink()
    error = get_call_error(create_executor().submit(function))
    del sys.modules["passing"]
    assert "on n1" in str(error)
    assert "cannot load the call's function: ModuleNotFoundError: No module named 'passing'" in str(error)
    assert error.task.reason == "launch"
    assert "/no/python: No such file" in str(
        get_call_error(create_executor(interpreter="/no/python").submit(abs, 1))
    )
    assert "has no cloudpickle" in str(
        get_call_error(create_executor(interpreter=[sys.executable, "-S"]).submit(abs, 1))
    )
    assert "initializer failed: ValueError" in str(
        get_call_error(create_executor(initializer=int, initargs="x").submit(abs, 1))
    )
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 1))
        other = create_executor()
    assert "cannot load code from Python 3.1:" in str(get_call_error(other.submit(abs, 1)))


def test_only_the_interpreter_and_the_submitter_load_pickles(create_executor, tmp_path):
    class LoadRecorder:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path)!r} + '/%d' % __import__('os').getpid(), 'w').close()",)

    pid, _ = create_executor().submit(lambda _: (os.getpid(), LoadRecorder()), LoadRecorder()).result()
    assert {int(path.name) for path in tmp_path.iterdir()} == {pid, os.getpid()}


def test_large_calls_pass_through_a_bounded_store(create_executor, shared_cluster, monkeypatch):
    monkeypatch.setattr(pending_calls, "CALLS_IN_STORE_BYTES", 2**21)
    pool, data = create_executor(hold=True), random.Random(0).randbytes(2**20)
    sent = [pool.submit(bytes, data) for _ in range(6)]
    wait_until(lambda: pool.job.status().total == 2)
    assert sent.pop().cancel()
    assert pool.job.status().counts == {"held": 2}
    pool.job.release()
    assert [future.result() for future in sent] == [data] * 5
    with pytest.raises(farm.InputError, match="the limit is"):
        pool.submit(len, bytes(CALL_BYTES)).result()
    redis, job = shared_cluster.server.redis, pool.job
    wait_until(
        lambda: not redis.exists(f"farm:calls:{job}:1") and not redis.xlen(f"farm:call_results:{job}:1")
    )


def test_successfully_cancelled_call_never_runs(create_executor, tmp_path):
    pool, sent, generator = create_executor(), [], random.Random(0)
    pool.submit(calls.get_global).result()
    for _ in range(25):
        sent += [pool.submit(calls.append_line, tmp_path / "ran", len(sent) + n) for n in range(30)]
        time.sleep(generator.random() / 300)
        for future in generator.sample(sent[-40:], 4):
            assert future.cancel() == future.cancelled()
    pool.shutdown()
    kept = [number for number, future in enumerate(sent) if not future.cancelled()]
    assert sorted(map(int, (tmp_path / "ran").read_text().split())) == kept
    assert len(kept) < len(sent)


def test_a_map_that_is_abandoned_cancels_the_rest_and_buffersize_is_lazy(create_executor):
    pool = create_executor(hold=True)
    with pytest.raises(TimeoutError):
        next(pool.map(abs, range(3000), timeout=0.05))
    pool.shutdown()
    assert pool.job.status().counts.keys() <= {"cancelled"}
    numbers = iter(range(10**9))
    results = create_executor().map(abs, numbers, buffersize=3)
    assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
    assert next(numbers) == 7
    results.close()


def test_cancelling_the_job_ends_busy_and_idle_interpreters(create_executor, tmp_path):
    pool, gate = create_executor(), Gate(tmp_path)
    running = pool.submit(gate)
    pids = [gate.wait_until_reached(), pool.submit(os.getpid).result()]
    pool.job.hold()
    waiting = pool.submit(abs, 1)
    wait_until(lambda: pool.job.status().total == 3)
    pool.job.cancel()
    assert not any(map(is_alive, pids))
    assert pool.job.status().state == "cancelled"
    assert "after it had started" in str(get_call_error(running))
    futures.wait([waiting, pool.submit(abs, 1)])
    assert waiting.cancelled()
    with pytest.raises(futures.BrokenExecutor, match="was cancelled"):
        pool.submit(abs, 1)


def test_idle_interpreter_is_reused_until_slot_is_needed(create_executor, shared_cluster):
    pool = create_executor(cpus=2)
    pid = pool.submit(os.getpid).result()
    assert [pool.submit(os.getpid).result() for _ in range(5)] == [pid] * 5
    assert shared_cluster.client.submit(["sh", "-c", f"! kill -0 {pid}"]).wait().succeeded
    pid = pool.submit(os.getpid).result()
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))
    pid = pool.submit(os.getpid).result()
    following = shared_cluster.client.submit(["sh", "-c", f"! kill -0 {pid}"], after=pool.job)
    assert not pool.job.status().final
    pool.shutdown()
    assert following.wait().succeeded


def test_listener_receives_events_of_later_calls(create_executor):
    pool, seen = create_executor(), []
    assert pool.job.status().state == "waiting"
    assert "more calls" in pool.job.why()[0]
    listener = pool.job.listen(on_task=seen.append)
    for count in (1, 300, 2):
        list(pool.map(abs, range(count)))
    pool.shutdown()
    listener.join()
    assert sorted(event.index for event in seen if event.state == "succeeded") == list(range(1, 304))


def test_calls_are_skipped_when_dependency_fails(create_executor, shared_cluster):
    first = shared_cluster.client.submit(["false"], hold=True)
    pool = create_executor(after=first)
    future = pool.submit(abs, 1)
    wait_until(lambda: pool.job.status().counts == {"waiting": 1})
    first.release()
    assert f"skipped: job {first} failed" in str(get_call_error(future))


def test_many_threads_share_an_executor(create_executor):
    pool, results = create_executor(), {}

    def work(base):
        results[base] = [pool.submit(abs, -base - n).result() for n in range(10)]

    threads = [threading.Thread(target=work, args=(base,)) for base in range(0, 80, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [value for base in sorted(results) for value in results[base]] == list(range(80))


def script(text):
    return subprocess.Popen([sys.executable, "-c", f"import farm, os, time\n{text}"], stdout=subprocess.PIPE)


def test_a_program_waits_for_its_calls_but_its_fork_does_not(create_executor, shared_cluster):
    text = """
pool = farm.Executor()
pool.submit(lambda: (time.sleep(0.1), open("ran", "w").close()))
if not os.fork():
    try:
        pool.submit(abs, 1)
    except RuntimeError as error:
        print(error)
    raise SystemExit
os.wait()
"""
    with script(text) as process:
        assert b"after a fork" in process.communicate()[0]
    assert Path("ran").exists()
    assert shared_cluster.client.job("last").status().state == "succeeded"


def test_result_does_not_modify_local_classes(create_executor):
    text = """
import enum
SCALE = 1
class Model:
    rate = 1
    def scale(self):
        return SCALE
class Kind(enum.Enum):
    ONE = 1
    scale = Model.scale
def build():
    class New(Model):
        size = 7
    return New(), Kind.ONE
with farm.Executor(hold=True) as pool:
    future = pool.submit(build)
    Model.rate = 5
    pool.job.release()
    model, kind = future.result()
    SCALE = 2
    print(model.rate, model.size, model.scale(), kind.scale(), pool.submit(Model().scale).result())
"""
    with script(text) as process:
        assert process.communicate()[0] == b"5 7 2 2 2\n"


def test_a_function_and_its_arguments_have_the_same_globals(create_executor):
    text = """
HEAT, SEEN, UNSET = 0, [], object()
class Model:
    def step(self, size=UNSET):
        SEEN.append(HEAT)
        return size is UNSET
def run(model, heat, size=UNSET):
    global HEAT
    HEAT = heat
    return model.step() and size is UNSET and SEEN
for initializer in (None, lambda: None):
    with farm.Executor(1, initializer=initializer) as pool:
        print(*pool.map(run, [Model()] * 2, [1, 2]), pool.submit(run, Model(), 3).result())
"""
    with script(text) as process:
        assert process.communicate()[0] == b"[1] [2] [3]\n" * 2


def test_instances_with_slots_round_trip(create_executor):
    @dataclasses.dataclass(slots=True)
    class Point:
        x: int = 0

    class Body(Point):
        __slots__ = ("__weakref__", "mass")

    class Pair(NamedTuple):
        body: Body
        point: Point

    def weigh(body):
        body.mass = 2
        return Pair(body, Point(3))

    body, point = create_executor().submit(weigh, Body(1)).result()
    assert (type(body), body.x, body.mass, point) == (Body, 1, 2, Point(3))


def test_calls_and_what_the_initializer_made_have_the_same_globals(create_executor):
    text = """
HEAT, MODEL, COUNT, FRESH = 1, None, None, 0
class Model:
    def heat(self):
        return HEAT
def load():
    global MODEL, COUNT
    MODEL, COUNT = Model(), 0
def run(heat):
    global HEAT, COUNT, FRESH
    HEAT, COUNT, FRESH = heat, COUNT + 1, FRESH + 1
    return MODEL.heat(), COUNT, FRESH
with farm.Executor(1, initializer=load) as pool:
    print(*pool.map(run, [5, 6]))
"""
    with script(text) as process:
        assert process.communicate()[0] == b"(5, 1, 1) (6, 2, 1)\n"


def test_generated_functions_keep_their_own_globals(create_executor):
    pool = create_executor(initializer=eval("lambda: rate", {"rate": 1}))
    assert pool.submit(eval("lambda: rate", {"rate": 2})).result() == 2


def test_calls_get_a_class_as_the_initializer_left_it(create_executor):
    class Model:
        weights = None

    def load():
        Model.weights = [1, 2]

    pool = create_executor(initializer=load)
    assert pool.submit(lambda: Model.weights).result() == [1, 2]
    assert pool.submit(getattr, Model(), "weights").result() == [1, 2]
    assert Model.weights is None


def test_calls_draw_from_their_interpreters_default_generator(create_executor):
    pool, gauss, own = create_executor(), random.gauss, random.Random(1)
    assert len({pool.submit(random.random).result() for _ in range(5)}) == 5
    assert len(set(pool.map(lambda _: gauss(), range(5)))) == 5
    assert pool.submit(lambda: random.seed(2) or gauss()).result() == random.Random(2).gauss()
    assert pool.submit(own.random).result() == own.random()


def test_ctrl_c_cancels_under_asyncio(create_executor, shared_cluster):
    text = """
import asyncio
async def main():
    with farm.Executor() as pool:
        await asyncio.wrap_future(pool.submit(lambda: (open('ran', 'w'), time.sleep(1000))))
asyncio.run(main())
"""
    with script(text) as process:
        try:
            wait_until(Path("ran").exists)
            process.send_signal(signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    assert shared_cluster.client.job("last").status().state == "cancelled"


def test_awaiting_a_cancelled_call_cancels_no_other(create_executor):
    async def main(pool):
        with pool:
            first, _ = pool.submit(abs, -1), pool.submit(abs, -2)
            assert first.cancel()
            pool.job.release()
            await asyncio.wrap_future(first)

    pool = create_executor(hold=True)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main(pool))
    assert pool.job.status().counts.get("succeeded") == 1


def test_ctrl_c_cancels(create_executor, shared_cluster):
    text = (
        "with farm.Executor() as pool:\n pool.submit(lambda: (open('ran', 'w'), time.sleep(1000))).result()"
    )
    with script(text) as process:
        wait_until(Path("ran").exists)
        process.send_signal(signal.SIGINT)
    assert shared_cluster.client.job("last").status().state == "cancelled"


def test_job_ends_after_submitter_lease_expires_and_can_resume(one_node, tmp_path):
    one_node.client.set_config("lease", "2s")
    text = """
pool = farm.Executor()
print(pool.submit(abs, -1).result(), flush=True)
future = pool.submit(time.sleep, 0.3)
while not future.running() and not future.done():
    pass
os.kill(os.getpid(), 19)
print(future.result(), pool.submit(abs, -2).result())
"""
    with script(text) as process:
        try:
            assert process.stdout.readline() == b"1\n"
            job = one_node.client.job("last")
            assert job.wait().counts == {"succeeded": 2}
            redis = one_node.server.redis
            assert all(redis.ttl(key) > 0 for key in list_call_keys(one_node.server))
        finally:
            process.send_signal(signal.SIGCONT)
        assert process.communicate()[0] == b"None 2\n"
    assert job.status().counts == {"succeeded": 3}
    assert list_call_keys(one_node.server) == []


def test_calls_survive_runner_and_store_crashes(one_node, tmp_path):
    gate = Gate(tmp_path)
    with farm.Executor() as pool:
        slow = pool.submit(gate, "slow")
        pid = gate.wait_until_reached()
        quick = [pool.submit(abs, -n) for n in range(2000)]
        quick[100].result()
        for runner in one_node.find_node_processes("n1", "runner"):
            os.kill(runner, signal.SIGKILL)
        wait_until(lambda: not is_alive(pid))
        one_node.server.kill()
        quick += [pool.submit(abs, -n) for n in range(2000, 2100)]
        one_node.server.start()
        gate.open()
    assert (slow.result(), [future.result() for future in quick]) == ("slow", list(range(2100)))
    assert pool.job.status().counts == {"succeeded": 2101}


def test_a_wiped_store_breaks_the_executor(server, client, capsys):
    with farm.Executor() as pool:
        assert "no node yet" in capsys.readouterr().err
        future = pool.submit(abs, 1)
        wait_until(lambda: pool.job.status().total)
        server.redis.flushall()
        assert isinstance(future.exception(), futures.BrokenExecutor)
