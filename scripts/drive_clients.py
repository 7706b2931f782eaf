"""The workloads of scripts/check-clients. What a client reports is checked against what farm recorded."""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path

CLIENT_SCRIPTS = Path(__file__).resolve().parent / "clients"
SNAKEFILE = """
rule all:
    input: "a.txt", "b.txt"
    output: "all.txt"
    shell: "cat {input} > {output}"
rule part:
    output: "{name,[ab]}.txt"
    shell: "echo {wildcards.name} $FARM_JOB > {output}"
rule slow:
    output: "slow.txt"
    shell: "touch started; sleep 600; touch {output}"
"""


def query_farm(*arguments):
    listing = subprocess.run([os.environ["FARM"], *arguments, "--json"], capture_output=True, check=True)
    return [json.loads(line) for line in listing.stdout.splitlines()]


def wait_until(condition, description, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.5)


def wait_for_state(job, state):
    wait_until(lambda: query_farm("status", str(job))[0]["state"] == state, f"job {job} to be {state}")


def check_dask(kind):
    import dask_jobqueue
    from distributed import Client

    scheduler = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    # dask passes no resources to Grid Engine unless it is told to.
    extra = {"resource_spec": "mem_free=1G"} if kind == "SGECluster" else {}
    cluster = getattr(dask_jobqueue, kind)(
        cores=1,
        memory="1GB",
        log_directory=os.path.abspath("logs"),
        scheduler_options=scheduler,
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
        **extra,
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2, timeout=180)
        assert sum(client.gather(client.map(lambda n: n * n, range(100)))) == 328_350
        jobs = client.run(lambda: os.environ["FARM_JOB"]).values()
        assert sorted(jobs) == sorted(worker.job_id for worker in cluster.workers.values())
        # Dask stops running workers itself. Only a queued worker makes it call qdel or scancel.
        blocker = submit_job("--cpus", "2", "--", "sleep", "600")
        wait_for_state(blocker, "running")
        cluster.scale(jobs=3)
        wait_until(
            lambda: sum(bool(worker.job_id) for worker in cluster.workers.values()) == 3, "a third job"
        )
        (waiting,) = {worker.job_id for worker in cluster.workers.values()} - set(jobs)
        cluster.scale(jobs=2)
        wait_for_state(waiting, "cancelled")
    subprocess.run([os.environ["FARM"], "cancel", blocker], capture_output=True, check=True)
    wait_until(
        lambda: all(query_farm("status", job)[0]["state"] != "running" for job in jobs), "the workers to end"
    )


def submit_job(*arguments):
    return subprocess.check_output([os.environ["FARM"], "submit", *arguments], text=True).strip()


def create_executor(**parameters):
    import submitit

    executor = submitit.AutoExecutor(folder="logs")
    assert executor.cluster == "slurm"
    executor.update_parameters(**parameters)
    return executor


def check_submitit_single():
    job = create_executor().submit(pow, 2, 10)
    assert job.result() == 1024
    wait_for_state(job.job_id, "succeeded")
    assert job.get_info(mode="force")["State"] == "COMPLETED"


def check_submitit_array():
    jobs = create_executor(slurm_array_parallelism=2).map_array(pow, range(5), [2] * 5)
    assert [job.result() for job in jobs] == [0, 1, 4, 9, 16]
    wait_for_state(jobs[0].job_id.partition("_")[0], "succeeded")


def check_submitit_requeue():
    import submitit

    class Resumable(submitit.helpers.Checkpointable):
        runs = 0

        def __call__(self):
            self.runs += 1
            time.sleep(600 * (self.runs == 1))
            return self.runs, os.environ["SLURM_RESTART_COUNT"]

    # The warning comes 20 seconds into the job.
    job = create_executor(timeout_min=2, slurm_signal_delay_s=100).submit(Resumable())
    assert job.result() == (2, "1")
    wait_for_state(job.job_id, "succeeded")
    assert query_farm("tasks", job.job_id)[0]["attempt"] == 2


def check_submitit_cancel():
    job = create_executor().submit(lambda: (Path("started").touch(), time.sleep(600)))
    wait_until(Path("started").exists, "the function to start")
    job.cancel()
    wait_for_state(job.job_id, "cancelled")
    assert job.get_info(mode="force")["State"] == "CANCELLED"


def check_snakemake(*options):
    Path("Snakefile").write_text(SNAKEFILE)
    command = ["snakemake", "--jobs", "2", "--seconds-between-status-checks", "1", *options]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    jobs_by_rule = dict(line.split() for line in Path("all.txt").read_text().splitlines())
    assert list(jobs_by_rule) == ["a", "b"]
    for job in jobs_by_rule.values():
        wait_for_state(job, "succeeded")
    log = Path("slow.log")
    with (
        log.open("w") as log_file,
        subprocess.Popen(["snakemake", "slow.txt", *command[1:]], stderr=log_file) as slow_process,
    ):
        try:
            wait_until(Path("started").exists, "the slow rule to start")
            # A job can start before Snakemake has its id, and would then not be cancelled.
            wait_until(
                lambda: "jobid " in log.read_text().lower().partition("submitted")[2], "its id to be known"
            )
        finally:
            slow_process.send_signal(signal.SIGINT)
    wait_for_state("last", "cancelled")


def check_snakemake_generic(submit, cancel):
    options = ["--cluster-generic-submit-cmd", submit, "--cluster-generic-cancel-cmd", cancel]
    check_snakemake("--executor", "cluster-generic", *options)


def check_parsl(provider_name):
    import parsl
    from parsl.launchers import SimpleLauncher

    provider = getattr(import_module("parsl.providers"), provider_name)(
        init_blocks=1,
        max_blocks=1,
        launcher=SimpleLauncher(),
        worker_init=f"export PATH={os.environ['PATH']}",
    )
    executor = parsl.HighThroughputExecutor(
        provider=provider, address="127.0.0.1", max_workers_per_node=1, encrypted=False
    )
    with parsl.load(parsl.Config(executors=[executor], strategy_period=1)):
        job = parsl.python_app(lambda: __import__("os").environ["FARM_JOB"])().result(timeout=180)
        (block,) = provider.resources
        assert provider.status([block])[0].state.name == "RUNNING"
    wait_for_state(job, "cancelled")
    # Parsl treats a job that it has cancelled specially, so the final state is checked with another job.
    finished = provider.submit("true", 1)
    wait_until(lambda: provider.status([finished])[0].state.name == "COMPLETED", "Parsl to see the job end")
    wait_for_state("last", "succeeded")


def check_batchtools(scheduler):
    command = ["Rscript", CLIENT_SCRIPTS / "batchtools.R", scheduler]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    first, second = Path("jobs.txt").read_text().split()
    for job, state in ((first, "succeeded"), (second, "succeeded"), ("last", "cancelled")):
        wait_for_state(job, state)


def check_toil(batch_system):
    command = [sys.executable, CLIENT_SCRIPTS / "toil_workflow.py", "--batchSystem", batch_system]
    command += ["--statePollingWait", "1", "--retryCount", "0", "--batchLogsDir", Path.cwd()]
    process = subprocess.run([*command, "file:finished"], capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    wait_for_state(process.stdout.strip(), "succeeded")
    job_file = Path("job.txt")
    job_file.unlink()
    with subprocess.Popen([*command, "--seconds", "600", "file:slow"], stderr=subprocess.DEVNULL) as leader:
        try:
            wait_until(lambda: job_file.exists() and job_file.read_text(), "the slow job to start")
        finally:
            leader.send_signal(signal.SIGINT)
    wait_for_state(job_file.read_text(), "cancelled")


CHECKS = {
    "dask-sge": partial(check_dask, "SGECluster"),
    "dask-pbs": partial(check_dask, "PBSCluster"),
    "dask-slurm": partial(check_dask, "SLURMCluster"),
    "submitit-single": check_submitit_single,
    "submitit-array": check_submitit_array,
    "submitit-requeue": check_submitit_requeue,
    "submitit-cancel": check_submitit_cancel,
    "snakemake-generic-qsub": partial(check_snakemake_generic, "qsub -terse -cwd -V", "qdel"),
    "snakemake-generic-sbatch": partial(check_snakemake_generic, "sbatch --parsable", "scancel"),
    "snakemake-slurm": partial(
        check_snakemake,
        *("--executor", "slurm", "--slurm-init-seconds-before-status-checks", "2"),
        *("--default-resources", "slurm_account=lab", "runtime=10"),
    ),
    "parsl-sge": partial(check_parsl, "GridEngineProvider"),
    "parsl-torque": partial(check_parsl, "TorqueProvider"),
    "parsl-pbspro": partial(check_parsl, "PBSProProvider"),
    "parsl-slurm": partial(check_parsl, "SlurmProvider"),
    "batchtools-sge": partial(check_batchtools, "SGE"),
    "batchtools-torque": partial(check_batchtools, "TORQUE"),
    "batchtools-slurm": partial(check_batchtools, "Slurm"),
    "toil-sge": partial(check_toil, "grid_engine"),
    "toil-torque": partial(check_toil, "torque"),
    "toil-slurm": partial(check_toil, "slurm"),
}


def main(prefixes):
    # A background process ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    failure_count = 0
    for name, check in CHECKS.items():
        if prefixes and not name.startswith(tuple(prefixes)):
            continue
        directory = Path(os.environ["WORK"], name)
        directory.mkdir()
        os.chdir(directory)
        try:
            check()
            print(f"{name}: passed", flush=True)
        except Exception:
            traceback.print_exc()
            print(f"{name}: FAILED", flush=True)
            failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
