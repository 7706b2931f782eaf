"""Python calls on 2 slots: a map of 50,000, separate submits, and 1 MB arguments"""

import contextlib
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from benchmarks.bench import Bench, Stopwatch, require
from benchmarks.farms import require_task_state, start_farm
from benchmarks.peers.celery_calls import start_celery
from benchmarks.peers.dask import start_dask
from farm import Executor

SLOTS = 2
MapFunction = Callable[[Any, Sequence[Any]], list[Any]]


def _call_with_map(pool: Any, function: Any, arguments: Sequence[Any]) -> list[Any]:
    return list(pool.map(function, arguments))


def _call_with_submit(pool: Any, function: Any, arguments: Sequence[Any]) -> list[Any]:
    futures = [pool.submit(function, argument) for argument in arguments]
    return [future.result() for future in futures]


def _measure_rate(map_function: MapFunction, function: Any, arguments: Sequence[Any]) -> float:
    with Stopwatch() as stopwatch:
        results = map_function(function, arguments)
    require(results == list(map(function, arguments)), "every call gives the right result")
    return len(arguments) / stopwatch.seconds


def run_case(bench: Bench) -> None:
    def square(number: int) -> int:
        return number * number

    map_arguments, submit_arguments = (
        range(bench.choose_size(50_000, 500)),
        range(bench.choose_size(10_000, 200)),
    )
    large_arguments = [os.urandom(1_000_000) for _ in range(bench.choose_size(200, 10))]
    # The slower peers get fewer calls, and only farm's start and shutdown are timed. Celery and the standard
    # pool cannot send a local function, so they run a built-in one.
    peer_arguments = range(bench.choose_size(3_000, 50))
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(start_farm(bench, SLOTS)).client
        dask = stack.enter_context(start_dask(bench, SLOTS))
        celery = stack.enter_context(start_celery(bench, SLOTS))
        process_pool = stack.enter_context(ProcessPoolExecutor(SLOTS, multiprocessing.get_context("spawn")))
        for warm_up in (celery, partial(_call_with_map, process_pool)):
            warm_up(abs, range(20))

        def measure_farm_rate(call_method: Any, function: Any, arguments: Sequence[Any]) -> float:
            with Stopwatch() as stopwatch, Executor(client=client) as pool:
                results = call_method(pool, function, arguments)
            require(results == list(map(function, arguments)), "every call gives the right result")
            require_task_state(pool.job, "succeeded", len(arguments))
            return len(arguments) / stopwatch.seconds

        def map_on_dask(function: Any, arguments: Sequence[Any]) -> list[Any]:
            return list(dask.gather(dask.map(function, arguments, pure=False)))

        def submit_to_dask(function: Any, arguments: Sequence[Any]) -> list[Any]:
            return list(dask.gather([dask.submit(function, argument, pure=False) for argument in arguments]))

        trials = {
            "map: farm": partial(measure_farm_rate, _call_with_map, square, map_arguments),
            "map: Dask": partial(_measure_rate, map_on_dask, square, peer_arguments),
            "map: ProcessPoolExecutor": partial(
                _measure_rate, partial(_call_with_map, process_pool), abs, submit_arguments
            ),
            "submit: farm": partial(measure_farm_rate, _call_with_submit, square, submit_arguments),
            "submit: Dask": partial(_measure_rate, submit_to_dask, square, peer_arguments),
            "submit: Celery": partial(_measure_rate, celery, abs, peer_arguments),
            "submit: ProcessPoolExecutor": partial(
                _measure_rate, partial(_call_with_submit, process_pool), abs, submit_arguments
            ),
            "1 MB: farm": partial(measure_farm_rate, _call_with_submit, len, large_arguments),
            "1 MB: Dask": partial(_measure_rate, submit_to_dask, len, large_arguments),
            "1 MB: Celery": partial(_measure_rate, celery, len, large_arguments),
            "1 MB: ProcessPoolExecutor": partial(
                _measure_rate, partial(_call_with_submit, process_pool), len, large_arguments
            ),
        }
        rates = bench.measure_medians(dict(trials), "calls/s", rounds=3)
    bench.check_at_least("map: farm / Dask", rates["map: farm"] / rates["map: Dask"], 20)
    bench.check_at_least("submit: farm / Dask", rates["submit: farm"] / rates["submit: Dask"], 3)
    bench.report_value("1 MB: farm / Dask", rates["1 MB: farm"] / rates["1 MB: Dask"], "x")
