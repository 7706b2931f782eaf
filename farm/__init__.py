"""farm: parametric sweeps, array jobs and pipelines on Celery and Redis.

    import farm

    job = farm.Client().submit(["./sim", "{index}"], array="1-1000")
    job.wait()

Names are imported when first used, so that `import farm` costs next to nothing.
"""

lazy from farm.client.client import Client
lazy from farm.client.executor import Executor
lazy from farm.client.job import Job
lazy from farm.client.selection import Selection
lazy from farm.errors import (
    FarmError,
    InputError,
    MissingOutputError,
    NotFoundError,
    PermissionDeniedError,
    RefusedError,
    UnconfirmedError,
    UnreachableError,
    WaitTimeoutError,
)
lazy from farm.model.calls import CallError
lazy from farm.model.config import Config
lazy from farm.model.job.spec import JobSpec

__all__ = [
    "CallError",
    "Client",
    "Config",
    "Executor",
    "FarmError",
    "InputError",
    "Job",
    "JobSpec",
    "MissingOutputError",
    "NotFoundError",
    "PermissionDeniedError",
    "RefusedError",
    "Selection",
    "UnconfirmedError",
    "UnreachableError",
    "WaitTimeoutError",
]
