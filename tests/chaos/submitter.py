"""Use executors until stdin is closed, and print the outcomes of each executor's futures as JSON.

This is a separate process so that a fault can suspend it.
Calls write to the execution log as commands do.
"""

import json
import os
import random
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, wait
from contextlib import suppress

import farm

EXECUTOR_COUNT = 2
# Payload sizes and their weights. They cover the four transfer paths of arguments and the three of results.
SIZE_WEIGHTS = {10: 300, 6000: 6, 50_000: 3, 700_000: 2}


def make_payload(seed, result_size):
    return random.Random(seed).randbytes(result_size)


def run_call(key, data, result_size, tick_count):
    names = ("JOB", "STEP", "INDEX", "ATTEMPT", "NODE", "RUNNER")
    identity = [os.environ[f"FARM_{name}"] for name in names]

    def log_event(event):
        with open("execution_log", "a") as execution_log:
            execution_log.write(f"{event} {' '.join(identity)} {time.time()}\n")

    log_event("start")
    for _ in range(tick_count):
        time.sleep(0.2)
        log_event("tick")
    result = int(identity[3]), key, data == make_payload(key, len(data)), make_payload(-key - 1, result_size)
    log_event("end")
    if int(identity[2]) % 29 == 0:
        raise ArithmeticError(*result)
    return result


def describe_outcome(future, key, result_size):
    """Return the task index or 0, the kind of outcome, and the attempt number or the error message."""
    index = future.ordinal + 1
    if future.cancelled():
        return index, "cancelled", None
    error = future.exception()
    if isinstance(error, farm.CallError):
        return index, error.task.reason if error.task else "wrong", str(error)
    if isinstance(error, BrokenExecutor):
        return index, "refused", str(error)
    if error and not isinstance(error, ArithmeticError):
        return index, "wrong", repr(error)
    attempt, *rest = error.args if error else future.result()
    if rest != [key, True, make_payload(-key - 1, result_size)]:
        return index, "wrong", f"call {key} got {repr(rest)[:80]}"
    return index, "raised" if error else "returned", attempt


def run_executor(client, rng):
    options = rng.choice([{}, {}, {"no_rerun": True}, {"max_running": 2}])
    options["priority"] = rng.choice([0, 1, 1])
    call_count, tick_count = rng.choice([(300, 0), (300, 0), (12, 6)])
    calls = {}
    with farm.Executor(client=client, grace="1s", **options) as pool:
        print(json.dumps({"job": pool.job.id}) + "\n", end="", flush=True)
        with suppress(BrokenExecutor):
            for key in range(call_count):
                argument_size, result_size = rng.choices(list(SIZE_WEIGHTS), SIZE_WEIGHTS.values(), k=2)
                if key == 0:
                    argument_size = result_size = max(SIZE_WEIGHTS)
                future = pool.submit(
                    run_call, key, make_payload(key, argument_size), result_size, rng.randint(0, tick_count)
                )
                calls[future] = key, result_size
                # Waiting lets the interpreters become idle, which exercises their wakeup.
                if rng.random() < 0.005:
                    wait(calls)
        for future in rng.sample(list(calls), len(calls) // 50):
            future.cancel()
    outcomes = [describe_outcome(future, *parameters) for future, parameters in calls.items()]
    print(
        json.dumps({"job": pool.job.id, "options": options, "outcomes": outcomes}) + "\n", end="", flush=True
    )


def main(seed, owner=None):
    if owner:
        # That user may be unable to follow symbolic links to the installation.
        sys.executable, sys.path = os.path.realpath(sys.executable), list(map(os.path.realpath, sys.path))
    client, stop_requested = farm.Client(owner=owner), threading.Event()

    def run_executors(number):
        rng, has_completed = random.Random(f"calls {seed} {number}"), False
        while not (has_completed and stop_requested.is_set()):
            try:
                run_executor(client, rng)
                has_completed = True
            except (farm.RefusedError, farm.UnreachableError) as error:
                assert isinstance(error, farm.UnreachableError) or "nearly full" in str(error), error
            time.sleep(0.5)

    with ThreadPoolExecutor(EXECUTOR_COUNT) as threads:
        results = threads.map(run_executors, range(EXECUTOR_COUNT))
        sys.stdin.read()
        stop_requested.set()
        list(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
