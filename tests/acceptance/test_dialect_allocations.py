"""What other schedulers' resource options give a job on a real node."""

import resource
import sys
from pathlib import Path

import pytest

from tests.support.dialects import make_command_caller


@pytest.fixture
def run_job(cluster, capfd, tmp_path, monkeypatch):
    """Return a function that runs `body` as a job, and returns the words of its output."""
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster.start_node("n1", 4, gpus=["4", "5"])
    call = make_command_caller(capfd)

    def run(command, body, code=0):
        Path("job.sh").write_text(f"#!/bin/bash\n{body}\n")
        (output := Path("out")).unlink(missing_ok=True)
        name, *options = command.split()
        call(name, "-o", output.absolute(), *options, "job.sh", code=code)
        return output.read_text().split() if output.exists() else None

    return run


def test_pbs_processes_threads_and_cpu_time(run_job, cluster):
    body = "wc -l <$PBS_NODEFILE; echo $NCPUS $OMP_NUM_THREADS"
    for request, expected in {
        "select=1:ncpus=4": "1 4 4",
        "select=1:ncpus=4:mpiprocs=2": "2 2 2",
        "select=1:ncpus=4:mpiprocs=4:ompthreads=3": "4 3 3",
    }.items():
        assert run_job(f"qsub -W block=true -l {request}", body) == expected.split()
    # No single process reaches the limit.
    body = f"while :; do {sys.executable} -Sc 'sum(range(10**6))'; done"
    run_job("qsub -W block=true -l cput=1", body, code=1)
    (task,) = cluster.client.job(4).tasks()
    assert task.reason == "timeout" and "CPU time" in task.attempts[0].message


def test_grid_engine_slot_range_and_free_memory(run_job):
    assert run_job("qsub -sync y -pe smp 2-8 -l h_vmem=64M", "echo $NSLOTS $((FARM_MEM >> 20))") == [
        "4",
        "256",
    ]
    body = (
        f"{sys.executable} -Sc 'import time; data = b\"x\" * 2**26; time.sleep(0.3); print(len(data) >> 20)'"
    )
    assert run_job("qsub -sync y -l mem_free=10M", body) == ["64"]


def test_slurm_gpus(run_job):
    body = "echo $SLURM_CPUS_ON_NODE $SLURM_JOB_GPUS $((FARM_MEM >> 20)) $SLURM_CPUS_PER_TASK"
    assert run_job("sbatch -W --exclusive -c 2 --mem-per-cpu=64M", body) == ["4", "4,5", "256", "2"]
    show = "sh -c 'echo $SLURM_PROCID=$CUDA_VISIBLE_DEVICES'"
    body = f"srun {show} | sort; srun --gpu-bind=none {show} | sort"
    assert run_job("sbatch -W --gpus=2 --gpus-per-task=1", body) == ["0=4", "1=5", "0=4,5", "1=4,5"]
    # Each step waits for the other, so the two must hold different GPUs at the same time.
    step = "srun -n1 -G1 sh -c 'echo $CUDA_VISIBLE_DEVICES; touch $0; until [ -e $1 ]; do sleep 0.05; done'"
    body = f"({step} a b & {step} b a; wait) | sort; srun -G3 true 2>/dev/null || echo refused"
    assert run_job("sbatch -W -n2 --gpus=2", body) == ["4", "5", "refused"]


def test_slurm_paths_variables_and_limits(run_job, cluster, monkeypatch):
    run_job("sbatch -W -a 12,23 -o %b-%r.out", "echo $SLURM_ARRAY_TASK_ID")
    assert [Path(name).read_text() for name in ("2-0.out", "3-0.out")] == ["12\n", "23\n"]
    monkeypatch.setenv("SLURM_HINT", "kept")
    monkeypatch.setenv("OTHER", "dropped")
    assert run_job("sbatch -W --export=NONE", "echo $SLURM_HINT $OTHER") == ["kept"]
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, hard))
    try:
        assert run_job("sbatch -W --propagate=NOFILE", "ulimit -Sn") == ["777"]
        assert run_job("sbatch -W --propagate=STACK", "ulimit -Sn") != ["777"]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
