"""A structure in shared memory through which the processes of a node exchange their state."""

import ctypes
import mmap
import time

_CONSUMER_TIMEOUT_SECONDS = 3.0


class SharedState(ctypes.Structure):
    """The shared fields. Timestamps are on the monotonic clock."""

    consumer_seen_at: float
    """When the Celery worker was last seen consuming this node's queue."""
    worker_pid: int
    """The pid of the Celery worker."""
    last_claim_at: float
    """When a runner last held a claim."""
    stopping: bool
    """Whether a signal has told the node to requeue its tasks and stop."""
    fault: bytes
    """The reason to drain the node, or b"" if there is none."""
    fault_at: float
    skew: float
    """The offset in seconds from this machine's boot clock to the store's clock."""

    _fields_ = (
        ("consumer_seen_at", ctypes.c_double),
        ("worker_pid", ctypes.c_int),
        ("last_claim_at", ctypes.c_double),
        ("stopping", ctypes.c_bool),
        ("fault", ctypes.c_char * 256),
        ("fault_at", ctypes.c_double),
        ("skew", ctypes.c_double),
    )

    @classmethod
    def create_shared(cls) -> SharedState:
        """Return an instance in anonymous shared memory, which forked children inherit."""
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def report_fault(self, fault: str) -> None:
        """Ask the agent to drain the node, with `fault` as the reason."""
        self.fault_at, self.fault = time.monotonic(), fault.encode()

    def update_skew(self, store_time: float, sent: float, received: float) -> float:
        """Update and return `skew`, given the `store_time` in a reply and the local times of the request.

        The skew changes only as far as the round trip proves it wrong, so a delayed reply does not shift the
        timestamps of tasks.
        """
        self.skew = skew = min(max(self.skew, store_time - received), store_time - sent)
        return skew

    @property
    def consuming(self) -> bool:
        """Whether the Celery worker is consuming dispatch messages. If not, no task may start here."""
        return (
            self.consumer_seen_at > 0 and time.monotonic() - self.consumer_seen_at < _CONSUMER_TIMEOUT_SECONDS
        )
