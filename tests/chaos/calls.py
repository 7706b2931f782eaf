"""The workload of Python calls, and the comparison of its futures with the store's records."""

import json
import os
import signal
import subprocess
import sys

from tests.chaos.workload import JobPlan


class SubmitterProcess:
    """The subprocess that runs `tests.chaos.submitter`."""

    def __init__(self, testbed, seed):
        self._report, self.log = testbed.directory / "futures", testbed.directory / "submitter.log"
        with open(self._report, "w") as report, open(self.log, "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-X", "faulthandler", "-m", "tests.chaos.submitter", str(seed)]
                + ([testbed.call_owner] if testbed.call_owner else []),
                env=os.environ | {"FARM_URL": testbed.client.url},
                stdin=subprocess.PIPE,
                stdout=report,
                stderr=log,
                # A stopped process in our process group could get SIGHUP when the calling shell exits.
                start_new_session=True,
            )

    def close(self):
        self.process.stdin.close()

    def finish(self, timeout):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            # On SIGABRT, faulthandler logs the stack of every thread.
            self.process.send_signal(signal.SIGABRT)
            self.process.wait()

    def read_executor_reports(self):
        """Yield each executor's plan and future outcomes, which are None if it never shut down."""
        latest = {entry["job"]: entry for entry in map(json.loads, self._report.read_text().splitlines())}
        for job, entry in latest.items():
            outcomes = entry.get("outcomes")
            plan = JobPlan("calls", 0, entry.get("options", {}), job=job, failure_exit_code=1)
            plan.cancelled = {
                index for index, outcome_kind, _ in outcomes or () if outcome_kind == "cancelled"
            }
            yield plan, outcomes


def outcome_matches_record(outcome_kind, detail, task):
    """Return True if a future's outcome agrees with the record `task`, or with its absence."""
    if task is None:
        return outcome_kind == "cancelled" or (outcome_kind == "refused" and "nearly full" in detail)
    if outcome_kind == "returned":
        return (task.state, task.attempt) == ("succeeded", detail)
    if outcome_kind == "raised":
        return (task.state, task.reason, task.attempt) == ("failed", "exit", detail)
    if outcome_kind == "cancelled":
        return task.state == "cancelled" and not task.attempts
    return outcome_kind == "lost" and (task.state, task.reason) == ("failed", "lost")
