"""The Python API: `Client`, `Selection`, `Job` and `Executor`."""
