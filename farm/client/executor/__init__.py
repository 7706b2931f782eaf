"""Python calls as farm tasks, behind the interface of `concurrent.futures`."""

from farm.client.executor.pool import Executor as Executor
