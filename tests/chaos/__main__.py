"""Run a farm of several nodes under random faults, and compare the tasks' execution log with the store.

The run has private network, mount and PID namespaces, so it cannot reach other hosts or leak processes.
The seed determines the jobs and the order of the faults, but not their timing.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from tests.chaos import checker, guards
from tests.chaos.calls import SubmitterProcess
from tests.chaos.faults import FAULT_WEIGHTS, FaultInjector
from tests.chaos.testbed import Testbed
from tests.chaos.workload import Workload
from tests.support.accounts import Accounts
from tests.support.namespaces import UNSHARE

MAX_VIOLATIONS_SHOWN = 5
STALL_TIMEOUT = 180


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000, help="minimum fault count (default: 1000)")
    parser.add_argument("--tasks", type=int, default=100_000, help="minimum task count (default: 100000)")
    parser.add_argument("--nodes", type=int, default=4)
    parser.add_argument("--rate", type=float, default=3, help="fault injections per second (default: 3)")
    parser.add_argument(
        "--only", action="append", choices=FAULT_WEIGHTS, metavar="FAULT", help=", ".join(FAULT_WEIGHTS)
    )
    parser.add_argument(
        "--break", dest="guard", choices=guards.GUARDS, help="run a copy of farm without this guard"
    )
    parser.add_argument(
        "--shared", action="store_true", help="run a shared farm with two accounts (needs root)"
    )
    parser.add_argument("--owners", nargs=2, default=[None, None], help=argparse.SUPPRESS)
    parser.add_argument("--work-directory", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def run_in_namespaces(options):
    directory = Path(tempfile.mkdtemp(prefix="farm-chaos-"))
    source = guards.copy_without_guard(options.guard, directory / "source") if options.guard else Path.cwd()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(source), str(Path.cwd())])
    environment["PATH"] += ":/usr/sbin:/sbin"
    command = [sys.executable, "-P", "-m", "tests.chaos", *sys.argv[1:], "--work-directory", directory]
    # The shell is PID 1 of the namespace, and reaps orphaned processes.
    isolated = [*UNSHARE, "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", '"$@"; exit', "sh"]
    with ExitStack() as stack:
        if options.shared:
            accounts = stack.enter_context(closing(Accounts()))
            command += ["--owners", *(accounts.create_user(label).name for label in ("commands", "calls"))]
        status = subprocess.run([*isolated, *command], env=environment).returncode
    if status and not options.guard:
        print(f"The execution log, the node logs and a backup of the store are in {directory}")
    else:
        shutil.rmtree(directory)
    return status


def run_chaos(options):
    started_at = time.monotonic()
    testbed = Testbed(options.work_directory, options.nodes, *options.owners)
    workload, calls = Workload(testbed, options.seed), SubmitterProcess(testbed, options.seed)
    fault_names = options.only or (options.guard and guards.GUARDS[options.guard].faults)
    faults = FaultInjector(testbed, calls.process, options.seed, fault_names or list(FAULT_WEIGHTS))
    workload.start()
    next_progress_at = started_at + 30
    while faults.injected_counts.total() < options.faults or workload.succeeded_count < options.tasks:
        faults.inject_random_fault()
        time.sleep(1 / options.rate)
        if time.monotonic() > next_progress_at:
            next_progress_at += 30
            print(
                f"{faults.injected_counts.total()} faults, {workload.succeeded_count} tasks", file=sys.stderr
            )
        if time.monotonic() - workload.progress_at > STALL_TIMEOUT or not workload.is_alive():
            break
    workload.stop_requested = True
    calls.close()
    faults.finish()
    workload.finish(STALL_TIMEOUT)
    calls.finish(STALL_TIMEOUT)
    report = checker.check_invariants(testbed, workload, calls, faults)
    if report.violations:
        testbed.save_diagnostics()

    print(f"seed {options.seed}, {options.nodes} nodes, {time.monotonic() - started_at:.0f} s")
    print(f"{faults.injected_counts.total()} faults:", format_counts(faults.injected_counts))
    print(f"{len(workload.plans)} jobs, {workload.cancel_count} cancelled, {workload.refusal_count} refused")
    print(f"{report.started_count} tasks started, of {report.tasks.total()}:", format_counts(report.tasks))
    print(f"{report.attempts.total()} attempts:", format_counts(report.attempts))
    print(f"{report.futures.total()} futures:", format_counts(report.futures))
    for invariant in checker.INVARIANTS:
        violations = report.violations.get(invariant, [])
        print(
            f"{'FAILED' if violations else 'ok':6} {invariant}" + f" ({len(violations)})" * bool(violations)
        )
        for detail in violations[:MAX_VIOLATIONS_SHOWN]:
            print(f"         {detail}")
    return 1 if report.violations else 0


def format_counts(counter):
    return ", ".join(f"{name} {count}" for name, count in counter.most_common())


if __name__ == "__main__":
    arguments = parse_arguments()
    sys.exit(run_chaos(arguments) if arguments.work_directory else run_in_namespaces(arguments))
