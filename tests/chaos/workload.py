"""The command workload: submit arrays and pipelines, cancel some, and resume drained nodes."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import farm

ACTIVE_JOB_COUNT = 14

# Appends are atomic, so the order of the lines in the execution log is the order of the events.
TASK_SCRIPT = """
identity="$FARM_JOB $FARM_STEP $FARM_INDEX $FARM_ATTEMPT"
log_event() { echo "$1 $identity $FARM_NODE $FARM_RUNNER $EPOCHREALTIME" >> execution_log; }
log_event start
for ((tick = 0; tick < TICKS * (FARM_INDEX % 3); tick++)); do sleep 0.2; log_event tick; done
printf '%-200s\\n' "$identity"
log_event end
exit $((FARM_INDEX % 29 ? 0 : 7))
"""


@dataclass
class JobPlan:
    """The expected properties of a submitted job."""

    name: str
    size: int
    options: dict
    has_downstream_step: bool = False
    """Whether the step `down` follows the step `up`, paired by index."""
    after: int | None = None
    job: int | None = None
    """The job id, once the submission is acknowledged."""
    cancelled: range | set = range(0)
    failure_exit_code: int = 7

    def get_exit_code(self, index):
        return 0 if index % 29 else self.failure_exit_code


class Workload(threading.Thread):
    def __init__(self, testbed, seed):
        super().__init__(daemon=True)
        self.plans, self.stop_requested = [], False
        self.succeeded_count = self.cancel_count = self.refusal_count = 0
        self.progress_at = time.monotonic()
        self._testbed, self._client, self._random = testbed, testbed.client, random.Random(f"jobs {seed}")
        self._active_jobs = set()
        self._pool, self._cancel_futures = ThreadPoolExecutor(16), []
        self._script = testbed.directory / "task"
        self._script.write_text(TASK_SCRIPT)

    def run(self):
        while self._active_jobs or not self.stop_requested:
            with suppress(farm.UnreachableError):
                self._poll()
            while len(self._active_jobs) < ACTIVE_JOB_COUNT and not self.stop_requested:
                self._submit()
            time.sleep(0.2)

    def finish(self, timeout):
        self.join(timeout)
        for cancel in self._cancel_futures if not self.is_alive() else ():
            cancel.result()

    def _poll(self):
        for node in self._client.nodes():
            if node.state == "drained":
                self._client.resume(node.name)
        for status in self._client.select(*self._active_jobs).jobs() if self._active_jobs else ():
            if status.final:
                self._active_jobs.remove(status.job)
                self.succeeded_count += status.counts.get("succeeded", 0)
                self.progress_at = time.monotonic()

    def _make_plan(self):
        rng = self._random
        ticks, size = rng.choices([(0, 900), (1, 40), (25, 6)], [5, 2, 3])[0]
        options = {"env": {"TICKS": ticks, "LC_ALL": "C"}, "clean_env": True, "grace": "1s"}
        options |= rng.choice([{}, {}, {}, {"no_rerun": True}, {"spread": True}, {"max_running": 3}])
        plan = JobPlan(f"job{len(self.plans)}", rng.randint(size // 2, size), options, rng.random() < 0.3)
        if rng.random() < 0.2 and self.plans:
            plan.after = self.plans[-1].job
        if rng.random() < 0.4:
            first = rng.choice([1, rng.randint(1, plan.size)])
            plan.cancelled = range(first, plan.size + 1)
        return plan

    def _submit(self):
        plan = self._make_plan()
        has_key, delay = self._random.random() < 0.5, self._random.uniform(0, 4)
        self.plans.append(plan)
        step = {"command": ["bash", self._script], "array": f"1-{plan.size}", **plan.options}
        steps = {"up": step | ({"after_any": plan.after} if plan.after else {})}
        if plan.has_downstream_step:
            steps["down"] = step | {"after_each": "up"}
        job_options = {"name": plan.name} | ({"key": plan.name} if has_key else {})
        while plan.job is None:
            try:
                plan.job = self._client.submit_steps(steps, **job_options).id
            except farm.RefusedError as error:
                assert "nearly full" in str(error), error
                self.refusal_count += 1
                time.sleep(0.5)
            except farm.UnreachableError:
                # Without an idempotency key, a retry could create a duplicate job.
                if not has_key:
                    plan.cancelled = range(0)
                    return
        self._active_jobs.add(plan.job)
        if plan.cancelled:
            self._cancel_futures.append(self._pool.submit(self._cancel, plan, delay))

    def _cancel(self, plan, delay):
        time.sleep(delay)
        first, last = plan.cancelled[0], plan.cancelled[-1]
        selectors = [
            f"{plan.job}:{step}.{first}-{last}" for step in ("up", "down")[: 1 + plan.has_downstream_step]
        ]
        while True:
            with suppress(farm.UnreachableError, farm.UnconfirmedError):
                self._client.select(*([plan.job] if first == 1 else selectors)).cancel()
                self._testbed.append_to_log(f"cancelled {plan.job}")
                self.cancel_count += 1
                return
            time.sleep(0.2)
