"""Measure the duration of the store's Lua scripts with Redis's SLOWLOG."""

import time
from contextlib import contextmanager

MAX_SCRIPT_MS = 50


class ScriptTimer:
    def __init__(self, redis, connection):
        self._redis, self._connection = redis, connection
        self.slow_labels = []
        redis.config_set("slowlog-log-slower-than", 1000)
        redis.config_set("slowlog-max-len", 100_000)

    @contextmanager
    def __call__(self, label):
        self._redis.slowlog_reset()
        started_at = time.monotonic()
        yield
        self._connection.drain_work_list({"backlog": True})
        durations = sorted(entry["duration"] / 1000 for entry in self._redis.slowlog_get(100_000)) or [0]
        p90, seconds = durations[len(durations) * 9 // 10], time.monotonic() - started_at
        print(
            f"  {label:44}longest {durations[-1]:3.0f} ms, p90 {p90:3.0f} ms, {seconds:.1f} s total",
            flush=True,
        )
        self.slow_labels.extend([label] * (durations[-1] > MAX_SCRIPT_MS))
