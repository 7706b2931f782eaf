"""Supervise a running task: enforce limits, apply the store's decisions and suspend it on lease expiry."""

import math
import signal
from collections.abc import Callable
from typing import NamedTuple

from farm.model.job.scheduling import SchedulingOptions
from farm.model.units import format_duration, format_size
from workers import processes
from workers.cgroups import TaskCgroup
from workers.clock import clock
from workers.runner.cpu_time import measure_cpu_seconds
from workers.runner.lease import Lease, SignalFlags
from workers.runner.leftovers import LeftoverMonitor
from workers.runner.memory_limit import MemoryMonitor
from workers.runner.progress import ProgressSampler

_KILL_RETRY_SECONDS = 0.05
# Moving a process to a cgroup takes milliseconds, so a task without --mem moves only after this long.
_CGROUP_DELAY_SECONDS = 0.1
_REQUEUE_MESSAGES = {"user_requeued": "it was requeued on request", "preempted": "it was preempted"}

type WatchdogFactory = Callable[[RunningTask], Watchdog]


class WatchdogReport(NamedTuple):
    """What a watchdog has decided and measured. The fields are those of `Watchdog`."""

    outcome: str | None
    message: str | None
    idle_message: str | None
    peak_kib: int


def get_node_stop_outcome(scheduling: SchedulingOptions) -> tuple[str, str]:
    """Return the outcome and message of an attempt that was interrupted because its node was stopped."""
    return "requeued" if scheduling.rerun else "lost", "its node was stopped"


class RunningTask:
    """A task whose command has been spawned. Short tasks finish before their watchdog is created."""

    __slots__ = (
        "_create_watchdog",
        "cpu",
        "lease",
        "max_rss_kib",
        "ordinal",
        "pid",
        "scheduling",
        "started",
        "watchdog",
    )

    def __init__(
        self,
        pid: int,
        scheduling: SchedulingOptions,
        lease: Lease,
        ordinal: int,
        started: float,
        create_watchdog: WatchdogFactory,
    ) -> None:
        self.pid, self.scheduling, self.lease = pid, scheduling, lease
        self.ordinal, self.started, self._create_watchdog = ordinal, started, create_watchdog
        self.cpu, self.max_rss_kib = 0.0, 0
        self.watchdog: Watchdog | None = None

    def get_watchdog(self) -> Watchdog:
        """Return the task's watchdog, creating it on the first call."""
        self.watchdog = self.watchdog or self._create_watchdog(self)
        return self.watchdog


class Watchdog:
    """Decide when to signal a task's processes, and which outcome the attempt then has."""

    def __init__(self, task: RunningTask) -> None:
        scheduling = task.scheduling
        self.outcome: str | None = None
        """Why farm ended the task. `terminated` means that the runner received SIGTERM."""
        self.message: str | None = None
        self.idle_message: str | None = None
        """Names the idle processes that were terminated after the command had exited."""
        self._scheduling, self._lease, self._ordinal = scheduling, task.lease, task.ordinal
        self.memory = MemoryMonitor(scheduling.mem)
        self._task, self._started = task, task.started
        self._suspended_at: float | None = None
        self._cgroup: TaskCgroup | None = None
        self._cgroup_at = math.inf
        if task.lease.cgroup_path:
            self._cgroup_at = task.started + (0 if scheduling.mem else _CGROUP_DELAY_SECONDS)
        self._set_time_limit(scheduling.time or math.inf)
        self._term_at = self._kill_at = math.inf
        self._exited = self._output_failed = False
        self._leftovers: LeftoverMonitor | None = None
        self._signals_sent = 0
        self._sampler = ProgressSampler(task.started)

    def _set_time_limit(self, seconds: float) -> None:
        warn_signal = self._scheduling.warn_signal
        warn_at = seconds - warn_signal[1] if warn_signal else 0
        # A warning signal at time 0 would kill the program before it has installed its handler.
        self._time_limit, self._warn_at = seconds, warn_at if warn_at > 0 else math.inf

    def record_command_exit(self, now: float) -> None:
        """Record that the command has exited. Its descendants may continue until they are idle."""
        if not self._exited:
            self._exited = True
            self._leftovers = None if self.outcome else LeftoverMonitor(now)

    def record_output_failure(self, now: float) -> None:
        """Record that the task's output cannot be written, so that the next poll terminates the task."""
        self._output_failed = True

    def get_report(self) -> WatchdogReport:
        """Return what has been decided and measured so far."""
        if self._cgroup and self._scheduling.mem and self._cgroup.has_exceeded_memory():
            self.memory.peak_kib = max(self.memory.peak_kib, self._scheduling.mem // 1024)
            self._kill_for_memory(clock())
        return WatchdogReport(self.outcome, self.message, self.idle_message, self.memory.peak_kib)

    def terminate_at(self, deadline: float) -> None:
        """Terminate all remaining processes at `deadline`, whether or not they are idle."""
        self._exited, self._term_at = True, deadline

    def terminate(
        self, now: float, outcome: str, message: str | None = None, *, graceful: bool = True
    ) -> None:
        """Start terminating the task with `outcome`, unless an outcome is already set.

        With `graceful`, SIGKILL follows the stop signal after the grace period; otherwise it is sent at once.
        Callers repeat the call for as long as its cause persists.
        """
        if graceful and self._leftovers and not self._leftovers.has_seen_work:
            return  # If the descendants prove idle, the command's outcome stands.
        if self.outcome is None and self.idle_message is None:
            if self._leftovers and message:
                message += "; its command had exited, but not all of its descendants"
            self.outcome, self.message, self._leftovers = outcome, message, None
        if not graceful:
            self._kill_at = now
        elif self._kill_at == math.inf:
            self._term_at = now

    def poll(self, now: float, signals: SignalFlags) -> float:
        """Run the checks and send the signals that are due. Return the latest time for the next call."""
        lease, terminating = self._lease, signals.terminating
        if now >= self._cgroup_at and lease.cgroup_path:
            self._cgroup_at = math.inf
            self._cgroup = TaskCgroup(lease.cgroup_path, lease.claim.cpus, self._scheduling.mem)
        if self._output_failed:
            self.terminate(now, "output")
        due = lease.poll(self._ordinal, now)
        decision = "terminated" if terminating and lease.decision == "continue" else lease.decision
        if decision == "lost":
            self.terminate(now, "lost", "the store had already recorded this attempt as lost", graceful=False)
        elif decision in _REQUEUE_MESSAGES:
            self.terminate(now, "requeued", _REQUEUE_MESSAGES[decision], graceful=now < lease.expires_at)
        elif decision != "continue":
            outcome, message = (
                get_node_stop_outcome(self._scheduling) if decision == "requeued" else (decision, None)
            )
            # After lease expiry the task may be running elsewhere, so it must not resume to handle SIGTERM.
            self.terminate(now, outcome, message, graceful=now < lease.expires_at)
        for request in lease.requested_signals[self._signals_sent :]:
            self._signals_sent += 1
            if request["ordinal"] == self._ordinal:
                self._send_signal(request["number"], request.get("only"))
        if now >= lease.expires_at:
            self._suspend_task(now)
        else:
            self._resume_task(now)
            due = min(due, lease.expires_at, self._check_leftovers(now), self._enforce_limits(now))
        if now >= self._term_at and self._kill_at == math.inf and self._suspended_at is None:
            stop_signal = signal.SIGTERM if self._exited else self._scheduling.stop_signal or signal.SIGTERM
            processes.send_signals(processes.list_descendants(), stop_signal, signal.SIGCONT)
            self._kill_at = now + self._scheduling.grace
        if now >= self._kill_at:
            if self._cgroup:
                self._cgroup.kill()
            processes.send_signals(processes.list_descendants(), signal.SIGKILL)
            return min(due, now + _KILL_RETRY_SECONDS)
        return min(due, self._cgroup_at, self._kill_at, self._term_at if self._term_at > now else math.inf)

    def report_progress(self, now: float, reaped_cpu_seconds: float, result: bytes | None) -> None:
        """Sample the task's usage, and pass it to the lease with the current content of FARM_RESULT."""
        self._lease.set_progress(*self._sampler.sample(now, reaped_cpu_seconds, self.memory.peak_kib, result))

    def _check_leftovers(self, now: float) -> float:
        """Terminate the command's descendants once all of them are idle. Return when to check again."""
        leftovers = self._leftovers
        if leftovers and now >= leftovers.next_sample_at and (message := leftovers.detect_idle(now)):
            self.idle_message, self._leftovers, self._term_at = message, None, now
        return self._leftovers.next_sample_at if self._leftovers else math.inf

    def _send_signal(self, number: int, only: str | None) -> None:
        if only != "command":
            processes.send_signals(
                processes.find_descendants_by_name(only) if only else processes.list_descendants(), number
            )
        elif not self._exited and self._task.pid > 0:
            processes.send_signals([self._task.pid], number)

    def _suspend_task(self, now: float) -> None:
        if self._suspended_at is None:
            self._suspended_at = now
            processes.freeze_descendants()
            if self._cgroup:
                self._cgroup.set_frozen(True)

    def _resume_task(self, now: float) -> None:
        if self._suspended_at is not None:
            # Time spent suspended does not count against --time.
            self._started += now - self._suspended_at
            self._suspended_at = None
            if self._cgroup:
                self._cgroup.set_frozen(False)
            self._leftovers = self._leftovers and LeftoverMonitor(now)
            processes.send_signals(processes.list_descendants(), signal.SIGCONT)

    def check_memory(self, now: float) -> None:
        """Sample the task's memory, and kill the task if it exceeds --mem."""
        if self.memory.sample(now - self._started):
            self._kill_for_memory(now)

    def _kill_for_memory(self, now: float) -> None:
        self.terminate(
            now, "memory", f"it used more than --mem {format_size(self._scheduling.mem)}", graceful=False
        )

    def _enforce_limits(self, now: float) -> float:
        scheduling, elapsed = self._scheduling, now - self._started
        if self._lease.time_limit > self._time_limit:
            self._set_time_limit(self._lease.time_limit)
        if elapsed >= self.memory.next_sample_at:
            self.check_memory(now)
            if scheduling.cpu_time and self._task.cpu + measure_cpu_seconds() > scheduling.cpu_time:
                message = f"it used more than {format_duration(scheduling.cpu_time)} of CPU time"
                self.terminate(now, "timeout", message)
        if scheduling.warn_signal and elapsed >= self._warn_at:
            self._warn_at = math.inf
            self._send_signal(scheduling.warn_signal[0], scheduling.warn_only)
        limit = self._time_limit
        if elapsed >= limit:
            option = "--time" if self._lease.claim.kind == "task" else "--hook-time"
            self.terminate(now, "timeout", f"it ran longer than {option} {format_duration(limit)}")
            limit = math.inf
        return self._started + min(self.memory.next_sample_at, self._warn_at, limit)
