"""The lease on a claim: its batch window, its renewal and the store's decision about the running task."""

import os
import signal
import threading
lazy from pathlib import Path

from farm.errors import UnreachableError
from farm.store.attempts import Report
from farm.store.claims import Claim, Claimant, TaskProgress
from farm.wakeup import create_signal_pipe
from workers.clock import clock
from workers.runner.idleness import IdleDetector
lazy from farm.store.connection import StoreIdentityError
lazy from farm.store.schema.records import TaskSignal
lazy from workers.node import Node
lazy from workers.state_directory import is_directory_deleted

_MIN_WINDOW_SECONDS, _MAX_WINDOW_SECONDS, _ROUND_TRIPS_PER_WINDOW = 0.025, 0.1, 8
_RETRY_SECONDS = 0.25


def compute_batch_window(round_trip: float) -> float:
    """Return the seconds within which a batch's tasks may start, given a commit's `round_trip` time."""
    return min(max(_MIN_WINDOW_SECONDS, _ROUND_TRIPS_PER_WINDOW * round_trip), _MAX_WINDOW_SECONDS)


def get_offset(timestamp: float, claimed_at: float) -> int:
    """Return the microseconds from `claimed_at` to `timestamp`."""
    return int((timestamp - claimed_at) * 1e6)


class SignalFlags:
    """Signal flags: SIGURG recalls the claim and SIGTERM ends the runner. SIGCHLD only interrupts a poll."""

    def __init__(self) -> None:
        self.recalled = self.terminating = False
        self.descriptor = create_signal_pipe(signal.SIGCHLD, signal.SIGURG, signal.SIGTERM)
        signal.signal(signal.SIGURG, lambda *_: setattr(self, "recalled", True))
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminating", True))


class Lease:
    """The period for which this runner certainly holds a claim, measured from when it sent the request."""

    def __init__(
        self, claimant: Claimant, claim: Claim, sent: float, window: float, signals: SignalFlags, node: Node
    ) -> None:
        self.claim = claim
        self.reports: list[Report] = []
        self.first_duration = 0
        """The duration in microseconds of the first reported task that started, or 0."""
        self.task_duration: int | None = None
        self.decision = "continue"
        self.requested_signals: list[TaskSignal] = []
        self.time_limit = 0.0
        """The running task's time limit if it has been extended, or 0."""
        self.received = clock()
        self.claimed_at = claim.claimed_at / 1e6 - node.shared_state.update_skew(
            claim.replied_at / 1e6, sent, self.received
        )
        self._claimant, self._signals, self._node = claimant, signals, node
        self._renewal: threading.Thread | None = None
        self._batched = len(claim.ordinals) > 1
        self._batch_ended = False
        self._idle_detector: IdleDetector | None = None
        self._idle = False
        self._progress: TaskProgress | None = None
        self._is_progress_due = False
        self._extend_expiry(sent, claim.lease)
        self.batch_deadline = min(self.received + window, self.expires_at)
        """The time after which no task of the claim may start, except the first."""

    def _extend_expiry(self, sent: float, seconds: float) -> None:
        self.expires_at = sent + seconds - min(5, seconds / 4)
        self._renew_at = sent + seconds / 4

    @property
    def cgroup_path(self) -> Path | None:
        """The cgroup for the claim's tasks, or None if the node has no cgroups."""
        return self._node.cgroup and self._node.cgroup / self._claimant.runner

    def get_offset(self, timestamp: float) -> int:
        """Convert `timestamp` to microseconds since the claim, so that node clocks need not agree."""
        return get_offset(timestamp, self.claimed_at)

    def may_start(self, ordinal: int) -> bool:
        """Return True if the task `ordinal` may start. Otherwise the commit releases the remaining tasks."""
        if self._batch_ended or self._signals.recalled or self._signals.terminating:
            return False
        return clock() < (self.expires_at if ordinal == self.claim.ordinals[0] else self.batch_deadline)

    def confirm(self, ordinal: int) -> bool:
        """Return True if the lease is still valid. If it has expired, the task may be running elsewhere."""
        if (now := clock()) < self.expires_at:
            return True
        self.poll(ordinal, now)
        self.close()
        return self.decision == "continue" and clock() < self.expires_at

    def end_batch(self) -> None:
        """Start no further task of this claim. The commit releases them."""
        self._batch_ended = True

    def set_progress(self, progress: TaskProgress, is_due: bool) -> None:
        """Send the running task's `progress` with each renewal. With `is_due`, the next poll renews."""
        self._progress = progress
        self._is_progress_due |= is_due

    def poll(self, current: int, now: float) -> float:
        """Renew the lease if that is due or the claim was recalled, and return the time of the next poll.

        `current` is the ordinal of the running task. Renewal runs in a thread, so that an unresponsive store
        delays neither output capture nor limits.
        """
        if self._renewal or self.decision == "lost":
            return now + 1
        due = min(self._renew_at, self._get_batch_timeout(current)) if self._batched else self._renew_at
        was_idle = self._idle
        if detector := self._idle_detector:
            self._idle = detector.is_idle(now)
        if now < due and not (self._signals.recalled or self._is_progress_due) and self._idle == was_idle:
            return min(due, detector.due_at) if detector else due
        task_duration = int((now - self.received) * 1e6) if self._batched else None
        self._signals.recalled, self._batched, self._batch_ended = False, False, True
        self._is_progress_due = False
        self._renewal = threading.Thread(
            target=self._renew_lease, args=(current, list(self.reports), task_duration)
        )
        self._renewal.start()
        return now + 1

    def keep_alive(self) -> bool:
        """Renew the lease, if that is due, while a node script runs. Return False if no task may start."""
        if self._signals.recalled or clock() >= self._renew_at:
            self._signals.recalled = False
            self._renew_lease(self.claim.ordinals[0], [], None)
            self._batch_ended = self._batch_ended or self.decision != "continue"
        return not self._batch_ended

    def _get_batch_timeout(self, current: int) -> float:
        """Return when a slow task triggers a renewal, which commits finished tasks and releases the rest."""
        return self.batch_deadline + (self.first_duration / 1e6 if current == self.claim.ordinals[-1] else 0)

    def _renew_lease(self, current: int, reports: list[Report], task_duration: int | None) -> None:
        sent = clock()
        try:
            # The supervisor detects this sooner, but a runner can outlive its supervisor.
            if is_directory_deleted(self._node):
                self.decision = "lost"
                return
            reply = self._claimant.renew_lease(
                self.claim.serial, current, reports, task_duration, idle=self._idle, progress=self._progress
            )
            self.decision, self.requested_signals = reply.decision, reply.signals
            self.time_limit = reply.time_limit
            # A lost task may be running on another node. Extending the lease would resume its processes.
            if self.decision != "lost":
                self._extend_expiry(sent, reply.lease)
            self._track_wait(reply.wait_remaining)
        except UnreachableError:
            self._renew_at = clock() + _RETRY_SECONDS
        except StoreIdentityError:
            self.decision = "lost"
        finally:
            self._renewal = None
            os.kill(os.getpid(), signal.SIGCHLD)

    def _track_wait(self, wait_left: float) -> None:
        """Monitor a waiting task's CPU use, and renew after `wait_left` seconds to reclaim lent slots."""
        if wait_left:
            self._idle_detector = self._idle_detector or IdleDetector()
            self._renew_at = min(self._renew_at, clock() + wait_left)
        else:
            self._idle_detector, self._idle = None, False

    def close(self) -> None:
        """Compute the mean task duration, and join a pending renewal so that it precedes the commit."""
        if self.first_duration:
            self.task_duration = int((clock() - self.received) * 1e6) // len(self.reports)
        if renewal := self._renewal:
            renewal.join()
